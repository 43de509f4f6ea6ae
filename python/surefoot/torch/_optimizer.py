"""The base of every step-based optimizer: PyTorch's protocol around one native call.

Whatever must outlive the process is in `param_groups` and `state`, as tensors and plain values.
Both are read anew on every step, since schedulers and wrappers rewrite them.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from surefoot import _native
from surefoot._checks import require, require_callable
from surefoot._guard import Guard
from surefoot.torch import _checkpoint
from surefoot.torch._average import Averaging
from surefoot.torch._backward import BackwardStep
from surefoot.torch._base import USUAL, plain_guard
from surefoot.torch._deepspeed import under_deepspeed
from surefoot.torch._distributed import assignment_of
from surefoot.torch._engine import NativeGroup, writing_state
from surefoot.torch._hooks import profile_hook_step
from surefoot.torch._load import adopt, with_all_ranks
from surefoot.torch._marks import ALGORITHM
from surefoot.torch._plain import make_plain
from surefoot.torch._ranks import Ranks, has_begun
from surefoot.torch._report import GradNorms, OwnNames, Report
from surefoot.torch._signals import deferred_signals
from surefoot.torch._template import is_for_distributed_checkpoint

if TYPE_CHECKING:
    from surefoot._native import _Action

_Result = TypeVar("_Result")


class Optimizer(Averaging):
    """What all of Surefoot's step-based optimizers share, these keywords among it.

    Args:
        guard: Clips gradients and skips steps that are not finite. It covers all groups.
        rounding: How `bfloat16` and `float16` weights are made from their `float32` updates:
            `"stochastic"`, `"split"` with a byte of remainder, through a `"master"` copy, or to
            `"nearest"`.
        state_dtype: `torch.bfloat16` halves the memory of moments, and `"8bit"` quarters it. By
            default they are `float32`, or `float64` for such weights.
        seed: Of stochastic rounding and random probes. Replicas must share it.
        process_group: The ranks that step together, with one verdict. Replicas among them share
            out the work of matrix methods. `DTensor` parameters and ZeRO need none.
        partitioned: Says that those ranks hold other parameters, as pipeline stages do.
        cautious_weight_decay: Decays an element only where the step shrinks it too. The method's
            decay must be decoupled, as AdamW's is.
        average: Keeps a running average of the weights with this decay rate, for `averaged`.
        maximize: Climbs the gradient instead of descending it.
        foreach, fused: Accepted, with no effect.
        capturable, differentiable: Must be false. `torch.optim` offers them.
    """

    profile_hook_step = staticmethod(profile_hook_step)

    def __init__(
        self,
        params: ParamsT,
        options: dict[str, Any],
        *,
        guard: Guard | None = None,
        rounding: Literal["stochastic", "split", "master", "nearest"] = "stochastic",
        state_dtype: torch.dtype | Literal["8bit"] | None = None,
        seed: int = 0,
        process_group: torch.distributed.ProcessGroup | None = None,
        partitioned: bool = False,
        cautious_weight_decay: bool = False,
        average: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._start()
        self._ranks = Ranks.find(process_group, partitioned)
        defaults = options | {
            "cautious_weight_decay": cautious_weight_decay,
            "average": average,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
            "differentiable": differentiable,
            "guard": plain_guard(guard),
            "rounding": rounding,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        self._admit(defaults)
        self._method.check_start(self._options(defaults))
        # The namesake in `torch.optim` is a base only for `isinstance`, so it is passed over.
        torch.optim.Optimizer.__init__(self, params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        self._ranks.check_copyable()
        self._settle()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)
        if "_engine" not in vars(self):
            self._start()
        for group in (self.defaults, *self.param_groups):
            self._drop_usual(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may have its own value of any option but `guard`."""
        with self._lock:
            self._settle()
            super().add_param_group(param_group)
            group = self.param_groups.pop()
            self._admit(group)
            self._method.check(self._options(group), for_step=True)
            first = self.param_groups[0] if self.param_groups else self.defaults
            if (guard := group.get("guard")) != first.get("guard"):
                raise ValueError("a guard covers all groups, so give it to the optimizer")
            self._check_flattened(group, is_guarded=guard is not None)
            if guard is not None:
                saved = first.get("guard_counters")
                group["guard_counters"] = _native.guard_counters(guard, saved)
            self.param_groups.append(group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Result]) -> _Result: ...
    def step(self, closure: Callable[[], _Result] | None = None) -> _Result | None:
        """Updates all parameters that have gradients, unless the step is skipped or refused.

        Gradients are left as they are.

        Args:
            closure: Computes the gradients, and returns the loss for this to return.
        """
        loss = warning = None
        if closure is not None:
            require_callable("closure", closure)
            if not self._joined:
                warning = self._settle_quietly()
                self._last_outcome = (_native.Outcome(), "")
            with torch.enable_grad():
                loss = closure()
        with self._lock:
            warning = None if self._joined else warning or self._settle_quietly()
            if not self.state and is_for_distributed_checkpoint():
                self._add_placeholders(lambda param: param.grad is not None)
            elif not self._joined:
                # The engine fills it in with the step, so it is true wherever Ctrl-C strikes.
                self._last_outcome = (outcome := _native.Outcome(), "")
                try:
                    if self._backward_step is None:
                        self._run("step", outcome)
                    else:
                        self._backward_step.finish(outcome)
                finally:
                    self._conclude_step(outcome)
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        return loss

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Has the block's backward pass update each parameter and free its gradient, as soon as
        that is complete. Then call `step` as usual, which updates the rest and makes the report.

        The result is that of an ordinary step. Earlier backward passes, outside the block,
        accumulate. If the block raises, the error has a note of the parameters that have moved.
        Clipping after the block, and a step's pre-hooks, come too late to have any effect.
        Signals wait for the end of the block, so that no handler sees half of a step.

        It refuses whatever needs all gradients first: a guard that clips or skips, K-FAC,
        Prodigy, `GradScaler`, reentrant checkpointing and `torch.distributed`.
        """
        with self._lock:
            if self._backward_step is not None:
                raise RuntimeError("the last in_backward() has yet to be followed by step()")
            self._settle()
            self._backward_step = step = BackwardStep(self, self._native_groups)
        with step.watching(), deferred_signals():
            yield

    @property
    def last_step(self) -> Report:
        """The report of the latest step. Reading it waits for a GPU."""
        with self._lock:
            self._settle()
        return Report() if self._last_outcome is None else self._report(*self._last_outcome)

    @property
    def guard(self) -> Guard | None:
        """The guard, which can be replaced between steps.

        The new one takes over the counters, and the current scale if its `loss_scale` is the same.
        """
        guarded = self._guarded_groups()
        return Guard(**guarded[0]["guard"]) if guarded else None

    @guard.setter
    def guard(self, guard: Guard | None) -> None:
        options = plain_guard(guard)
        with self._lock, deferred_signals():
            self._settle()
            old = next(iter(self._guarded_groups()), {})
            counters: dict[str, float] = {}
            if options is not None:
                for group in self.param_groups:
                    self._check_flattened(group, is_guarded=True)
                counters = _native.guard_counters(
                    options, old.get("guard_counters"), old.get("guard")
                )
            if self._scaled and counters.get("loss_scale", 1.0) != self.loss_scale:
                raise ValueError("the loss scale cannot change between scale(loss) and step()")
            self.defaults["guard"] = options
            for group in self.param_groups:
                group["guard"] = options
                if options is None:
                    group.pop("guard_counters", None)
                else:
                    group["guard_counters"] = counters.copy()
            for group in (self.defaults, *self.param_groups):
                self._drop_usual(group)
            self._ranks.share_guard(self)

    @property
    def loss_scale(self) -> float:
        """What `scale` multiplies the next loss by: 1, unless the guard has a loss scale."""
        guarded = self._guarded_groups()
        if guarded and guarded[0]["guard"]["loss_scale"] == "dynamic":
            with self._lock:
                self._settle()
        return float(guarded[0]["guard_counters"]["loss_scale"]) if guarded else 1.0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the guard's loss scale, which the step takes out again."""
        require("loss", loss, torch.Tensor, "a tensor")
        self._scaled = True
        scale = self.loss_scale
        return loss if scale == 1 else loss * scale

    def state_dict(self) -> StateDict:
        """As PyTorch's. Where ranks share out matrices, all of them must call it."""
        with self._lock:
            self._settle()
            if self._engine.interrupted:
                raise RuntimeError(
                    "an earlier failure left the state half written; load a checkpoint, into a new "
                    "optimizer if that takes a template"
                )
            if is_distributed := is_for_distributed_checkpoint():
                self._add_placeholders(lambda param: param.requires_grad)
            self._prepare_to_save()
            assignment = assignment_of(self)

            def complete(_: torch.optim.Optimizer, saved: StateDict) -> None:
                for group in saved["param_groups"]:
                    make_plain(group, self.defaults.keys() | USUAL.keys())
                    if not is_distributed:
                        group |= USUAL | {ALGORITHM: self._algorithm} | group
                if assignment is not None and assignment.has_owners:
                    from surefoot.torch._distributed.state import export_owned

                    saved["state"].update(export_owned(self, assignment))

            with self.register_state_dict_post_hook(complete, prepend=True):
                return super().state_dict()

    def _allocate(self, is_wanted: Callable[[torch.Tensor], bool]) -> list[dict[str, Any]]:
        """Gives state to the wanted parameters that have none, and returns their entries."""
        params = [param for group in self.param_groups for param in group["params"]]
        missing = [it if is_wanted(it) and not self.state.get(it) else None for it in params]
        if wanted := {it for it in missing if it is not None}:
            self._run("allocate", _native.Outcome(), missing)
        return [self.state[it] for it in wanted if it in self.state]

    def _add_placeholders(self, is_wanted: Callable[[torch.Tensor], bool]) -> None:
        """Distributed checkpoint needs state for parameters that have not yet had a gradient.

        Some state starts from the rate, so a step count of -0 has their first step fill it anew.
        """
        for entry in self._allocate(is_wanted):
            if torch.is_tensor(step := entry.get("step")):
                step.neg_()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes over a copy of saved state, from Surefoot or from `torch.optim`, or raises.

        Named parameters are matched by name. Options that were not saved stay as they are. So do
        the guard, which carries on from the saved counters, `rounding="split"`, and a `state_dtype`
        that you gave, to which the state is converted.

        Where ranks agree on their steps, all of them must call it, and all raise if one does.
        """
        state: dict[torch.Tensor, Any] = {}

        # The base class would cast state to the parameters' dtypes, and share its memory with the
        # source. So it is given the groups alone, after the user's hooks and before their others.
        def withhold(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            groups, entries = adopt(self, saved, agree)
            state.update(entries)
            return {"param_groups": groups, "state": {}}

        def install(_: torch.optim.Optimizer) -> None:
            with writing_state(self._engine):
                self.state.update(state)
                self._follow_loaded_state()

        with (
            self._lock,
            deferred_signals(),
            with_all_ranks(self) as agree,
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            self._settle_before_load()
            require("state_dict", state_dict, Mapping, "a dict")
            super().load_state_dict(state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that Rust and candle can load too. It replaces the file in one step.

        The optimizer must have been built from `named_parameters()`. The file also holds the
        floating-point tensors and plain values that you have added to a parameter's state.
        """
        with self._lock:
            self._settle()
            self._prepare_to_save()
            _checkpoint.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continues from a checkpoint of any front, matched by name. A refusal changes nothing.

        The file supplies the options, and replaces all of the state, even what you have added. The
        guard stays as it is, and carries on from the saved counters. Build a scheduler before this
        call. With a `process_group`, all ranks must make it.
        """
        with self._lock, deferred_signals():
            self._settle_before_load()
            _checkpoint.load(self, path)

    def _settle_before_load(self) -> None:
        # A device's failure is what a load mends.
        with suppress(RuntimeError):
            self._settle_quietly()

    def _native_groups(
        self, prefix: str = "", grads: Sequence[torch.Tensor | None] | None = None
    ) -> list[NativeGroup]:
        groups, first = [], 0
        for group in self.param_groups:
            end = first + len(group["params"])
            own = None if grads is None else grads[first:end]
            options = self._options(group)
            if self._ranks.model_names and "param_names" not in group:
                options = options | {"param_names": self._ranks.names(group, first)}
            groups.append(NativeGroup(self._method, options, self.state, first, prefix, own))
            first = end
        return groups

    @under_deepspeed
    def _run(
        self,
        action: _Action,
        outcome: _native.Outcome,
        grads: Sequence[torch.Tensor | None] | None = None,
        factor: float = 1.0,
    ) -> None:
        with self._lock:
            if action != "step":
                self._settle()
            groups, guarded = self._native_groups("", grads), self._guarded_groups()
            if guarded and self._outer_max_norm < math.inf:
                guarded = [_limited(guarded[0], self._outer_max_norm), *guarded]
            reads_gradients = action in ("step", "hessian_from_gradient")
            lacks_scale = reads_gradients and self._lacks_scale()
            run(self._engine, outcome, {"": self}, action, groups, guarded, lacks_scale, factor)

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        super()._conclude_step(outcome)
        # A wrapper may take one step in several calls.
        if self._listeners and outcome.is_judged and outcome not in self._earlier_outcomes:
            for listener in self._listeners:
                listener._after_step(self)
        self._update_monitoring()

    def _update_monitoring(self) -> None:
        self._engine.is_monitoring = any(it._wants_norms() for it in self._listeners)

    def _own_names(self, prefix: str) -> OwnNames:
        return OwnNames(prefix, "param_names" in self.param_groups[0])

    def _report(self, outcome: _native.Outcome, prefix: str = "") -> Report:
        own = self._own_names(prefix)
        nonfinite = [name for it in (*self._earlier_outcomes, outcome) for name in it.nonfinite]
        return Report(
            outcome.grad_norm,
            outcome.clip,
            outcome.skipped,
            own.select(nonfinite),
            outcome.fallbacks,
            skip_reason=outcome.skip_reason,
            spikes=own.select(outcome.spikes),
            grad_norms=None if outcome.grad_norm is None else GradNorms(outcome, own),
        )


def _limited(group: dict[str, Any], max_norm: float) -> dict[str, Any]:
    """A copy of a group, whose guard clips at no more than this."""
    own = group["guard"]["max_norm"]
    return group | {
        "guard": group["guard"] | {"max_norm": min(max_norm, math.inf if own is None else own)}
    }


def run(
    engine: _native.Engine,
    outcome: _native.Outcome,
    optimizers: dict[str, Optimizer],
    action: _Action,
    groups: list[NativeGroup],
    guarded: list[dict[str, Any]],
    lacks_scale: bool,
    factor: float = 1.0,
) -> None:
    """`Engine.run`, with the other ranks if need be. `optimizers` is keyed by their prefixes."""
    assignments = {}
    if has_begun():
        assignments = {
            prefix: assignment
            for prefix, it in optimizers.items()
            if (assignment := assignment_of(it))
        }
    if assignments and not all(assignment.is_local for assignment in assignments.values()):
        from surefoot.torch._distributed.step import DistributedStep

        with deferred_signals():
            DistributedStep(engine, assignments, action, guarded).run(
                outcome, groups, lacks_scale, factor
            )
    else:
        engine.run(outcome, action, groups, guarded, lacks_scale, factor)
    if not outcome.is_queued and (warning := outcome.warning) is not None:
        warnings.warn(warning, RuntimeWarning, stacklevel=1)
