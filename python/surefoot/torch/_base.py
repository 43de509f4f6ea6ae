"""What loading, distributed steps and DeepSpeed need of an optimizer."""

from __future__ import annotations

import math
import threading
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from surefoot import _native
from surefoot._checks import require
from surefoot._guard import Guard
from surefoot.torch._cuda import refuse_capture
from surefoot.torch._marks import ALGORITHM
from surefoot.torch._plain import make_plain
from surefoot.torch._ranks import Ranks
from surefoot.torch._saved import SavedEntry

if TYPE_CHECKING:
    from surefoot._native import _Action

# The keywords that every class puts into its groups, with the values that they have if left out.
USUAL: dict[str, Any] = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
    "guard": None,
    "rounding": "stochastic",
    "state_dtype": None,
    "seed": 0,
}
# Groups leave these options out at their defaults, as the first release's checkpoints do.
_OMITTED_DEFAULTS: dict[str, Any] = {
    "average": None,
    "cautious_weight_decay": False,
    "ns_half": True,
    "splits": None,
}


class Base(torch.optim.Optimizer):
    """The members of `Optimizer` that its helpers use, and those that a subclass overrides."""

    # The name in the Rust registry, which also says which keys of a group are options.
    _algorithm: ClassVar[str]
    # Whether a state dict of `torch.optim` can be loaded.
    _takes_torch_state: ClassVar[bool] = True
    # The arguments of its namesake in `torch.optim`, if its groups are to be just like that one's.
    _torch_arguments: ClassVar[frozenset[str] | None] = None

    # What this class adds to `_OMITTED_DEFAULTS`.
    _own_omitted_defaults: ClassVar[dict[str, Any]] = {}
    # Whether each parameter's step depends on a sum over all the others.
    _shares_estimate: ClassVar[bool] = False

    # What came of the latest step, and what it put before this optimizer's names.
    _last_outcome: tuple[_native.Outcome, str] | None = None

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """Each parameter's state. Its counters depend on the last step's verdict, so this may wait
        for a GPU."""
        if self._last_outcome is not None and self._last_outcome[0].is_queued:
            with self._lock:
                self._settle()
        try:
            # Under its own name, which is where PyTorch's `__setstate__` puts it.
            state: defaultdict[torch.Tensor, Any] = self.__dict__["state"]
        except KeyError:
            raise AttributeError("state") from None
        return state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        self.__dict__["state"] = state

    def _start(self) -> None:
        """Makes what is neither pickled nor saved."""
        self._method = _native.Method(self._algorithm)
        self._engine = _native.Engine()
        self._lock = threading.RLock()
        self._ranks = Ranks()
        # Where its parameters live in a distributed job, once `assignment_of` has worked that out.
        self._assignment: Any = None
        # The rank that has the state of each parameter, where only one has.
        self._owners: dict[torch.Tensor, int] = {}
        # Whether `scale` has been called since the last step.
        self._scaled = False
        # Whether `step_together` is doing this optimizer's work.
        self._joined = False
        # The `BackwardStep` that has begun, until `step` ends it.
        self._backward_step: Any = None
        self._last_outcome = None
        # What came of its earlier parts, if a wrapper took it in several calls.
        self._earlier_outcomes: list[_native.Outcome] = []
        # A framework's limit on the norm, which holds where it is below the guard's own.
        self._outer_max_norm = math.inf
        # Each `StepListener`.
        self._listeners: list[Any] = []

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        """The group as the algorithm is to see it. Override this to derive options from others."""
        return group

    def _admit(self, group: dict[str, Any]) -> None:
        """Validates a group, and turns its options into plain values."""
        for unsupported in ("capturable", "differentiable"):
            if group.get(unsupported):
                raise ValueError(f"{unsupported}=True is not supported: use torch.optim for that")
        self._method.check(self._options(group))
        group |= USUAL | group | {ALGORITHM: self._algorithm}
        group["seed"] = int(group["seed"])
        if group["state_dtype"] is not None:
            group["state_dtype"] = str(group["state_dtype"]).removeprefix("torch.")
        if not isinstance(group["guard"], dict):
            group["guard"] = plain_guard(group["guard"])
        make_plain(group, getattr(self, "defaults", group).keys() | USUAL.keys())
        self._drop_usual(group)

    def _omitted_defaults(self) -> dict[str, Any]:
        return _OMITTED_DEFAULTS | self._own_omitted_defaults

    def _name_parameters(self, model: torch.nn.Module) -> None:
        """Not by `param_names`, which every group that is added later would then need too."""
        names: dict[torch.Tensor, str] = {param: name for name, param in model.named_parameters()}
        self._ranks, self._assignment = replace(self._ranks, model_names=names), None

    def _drop_usual(self, group: dict[str, Any]) -> None:
        """Leaves a group the keys of its namesake's, and those of the features that it uses.

        Programs build optimizers from `defaults`, and distributed checkpoint fails on any key that
        its files lack.
        """
        for key, usual in self._omitted_defaults().items():
            if type(group.get(key)) is type(usual) and group.get(key) == usual:
                group.pop(key, None)
        if self._torch_arguments is not None:
            group.pop(ALGORITHM, None)
            for key in USUAL.keys() - self._torch_arguments:
                if key in group and group[key] == USUAL[key]:
                    del group[key]

    def _slot_specs(self, entry: SavedEntry) -> list[_native.SlotSpec]:
        """The slots that a step would need of an entry. This may refuse it, too."""
        return _native.slots(self._method, entry.options, entry.name, entry.param, entry.values)

    def _prepare_to_save(self) -> None:
        """Override this to complete the state, or to refuse what could not be resumed."""

    def _follow_loaded_state(self) -> None:
        """Renews whatever was worked out from the old groups and state."""
        self._assignment = self._backward_step = None

    def _guarded_groups(self) -> list[dict[str, Any]]:
        groups = self.param_groups
        return groups if groups and groups[0].get("guard") is not None else []

    def _needs_all_gradients(self) -> bool:
        """Whether no parameter can move until the gradients of all have been seen."""
        return self._shares_estimate or bool(self._guarded_groups())

    def _run(self, action: _Action, outcome: _native.Outcome) -> None:
        raise NotImplementedError

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        """Called after every step, even one that has raised."""
        if outcome.is_judged:
            self._scaled = False

    def _settle(self) -> None:
        """Takes in a GPU's verdict on the last step, which has counted as applied until now. Call
        this before using a counter."""
        if warning := self._settle_quietly():
            warnings.warn(warning, RuntimeWarning, stacklevel=1)

    def _settle_quietly(self) -> str | None:
        """Leaves any warning to a caller that has work to do first, since a warning can raise."""
        if self._last_outcome is None or not self._last_outcome[0].is_queued:
            return None
        # A wait would fail in a capture, and look like a failure of the device.
        refuse_capture()
        return self._last_outcome[0].settle()

    def _lacks_scale(self) -> bool:
        """Whether the gradients should have come from a scaled loss, and did not."""
        return not self._scaled and has_loss_scale(self._guarded_groups())

    def _needs_shapes(self, group: dict[str, Any]) -> bool:
        """Whether a group's update depends on the shapes. The defaults count too, since
        `Muon.for_model` puts a model that is already flat wholly in AdamW's group."""
        # A scheduler's bad rate is for the step to refuse.
        options = (self._options(it | {"lr": 0.0}) for it in (group, self.defaults))
        return any(self._method.sharding(it, [(2,) * 8])[0][0] != "elementwise" for it in options)

    def _check_flattened(self, group: dict[str, Any], is_guarded: bool) -> None:
        method = type(self).__name__
        reader = method if self._shares_estimate else "a guard" if is_guarded else None
        self._ranks.check_flattened(method, group, self._needs_shapes(group), reader)


def has_loss_scale(guarded: list[dict[str, Any]]) -> bool:
    return bool(guarded) and guarded[0]["guard"]["loss_scale"] is not None


def plain_guard(guard: Guard | dict[str, Any] | None) -> dict[str, Any] | None:
    """A guard as a checkpoint can hold it."""
    if isinstance(guard, dict):
        guard = Guard(**guard)
    require("guard", guard, Guard | None, "a surefoot.Guard or None")
    if guard is None:
        return None
    # The distributed checkpoints of the first release lack that key.
    return {key: it for key, it in vars(guard).items() if key != "spike" or it is not None}
