"""L-BFGS for PyTorch: the parameters as one flat tensor, and the loop that calls the closure."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from math import inf, isfinite
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._prims_common import compute_required_storage_length
from torch.optim.optimizer import ParamsT, StateDict

from surefoot._checks import count, number, require, require_callable
from surefoot._native.lbfgs import Options, Stepper
from surefoot.torch._job import flattener
from surefoot.torch._load import check_outline
from surefoot.torch._plain import make_plain
from surefoot.torch._signals import Handling, deferred_signals, intercepted_signals
from surefoot.torch._untraced import untraced

__all__ = ["LBFGS", "LBFGSReport"]

_Loss = TypeVar("_Loss", bound=Tensor | float)
_Pair: TypeAlias = tuple[Tensor | float | None, Tensor | float | None]
# A lower and an upper bound for each parameter, or nothing if there are no bounds.
_Boxes: TypeAlias = list[tuple[Tensor, Tensor]]
# A reason's name, its sentence, and whether it means convergence.
_Ending: TypeAlias = tuple[str, str, bool]

_MAX_TRIALS = 25
# The options that are stored as plain values, besides all numbers.
_PLAIN = ("line_search_fn", "lr", "bounds")
# Starts the keys of the solver's own state in a state dict.
_SAVED = "solver_"
_FROZEN = f"{_SAVED}frozen"


@dataclass(frozen=True)
class LBFGSReport:
    """What one call of `step` did.

    Attributes:
        reason: Why it ended: `"gradient_tolerance"`, `"value_tolerance"`, `"step_tolerance"`,
            `"iteration_limit"`, `"evaluation_limit"`, `"stalled"` or `"nonfinite"`. `None` before
            the first step, and after one that raised.
        converged: Whether that is one of the tolerances.
        iterations: How often the weights moved.
        evaluations: How often the closure ran.
    """

    reason: str | None = None
    converged: bool = False
    iterations: int = 0
    evaluations: int = 0


class LBFGS(torch.optim.Optimizer):
    """`torch.optim.LBFGS`, which also backs off from losses and gradients that are not finite.

    Args:
        params: One group of parameters.
        lr: Multiplies the first step that is tried along each direction.
        max_iter: The most iterations in one `step`.
        max_eval: The most calls of the closure in one `step`, never exceeded. By default 1.25 times
            `max_iter`, and at least 2 with a line search.
        tolerance_grad: Stops once no element of the gradient is larger.
        tolerance_change: Stops once the loss, or every weight, changes by no more.
        history_size: The most pairs kept. Each takes twice the parameters' memory.
        line_search_fn: `"strong_wolfe"`, or `None` for fixed steps.
        maximize: Climbs the gradient instead of descending it.
        bounds: A tuple `(lower, upper)` for all parameters, or a list with such a pair or `None`
            for each. A bound is `None`, a number, or a tensor that broadcasts to the parameter.
            Frozen parameters are left alone. With bounds the solver works on the CPU, wherever the
            parameters are.

    Attributes:
        last_step: The report of the latest step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
        bounds: _Pair | list[_Pair | None] | None = None,
    ) -> None:
        if max_eval is None:
            max_eval = max(count("max_iter", max_iter, 0) * 5 // 4, 2 if line_search_fn else 1)
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "maximize": maximize,
            "bounds": bounds,
        }
        self._start()
        super().__init__(params, defaults)
        _options(self.param_groups[0])
        _flat_bounds(self.param_groups[0])
        make_plain(self.param_groups[0], _PLAIN)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._run: _Run | None = None
        self.last_step = LBFGSReport()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses a second group."""
        if self.param_groups:
            raise ValueError("LBFGS takes one parameter group, since it treats them as one vector")
        super().add_param_group(param_group)
        group = self.param_groups[0]
        for index, param in enumerate(group["params"]):
            if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                name, kind = _label(group, index), type(param).__name__
                raise TypeError(f"parameter {name} is a {kind}, which LBFGS does not support")
        if wrapper := flattener(group["params"]):
            raise ValueError(f"LBFGS needs the whole model, but {wrapper} shows it a slice")

    def reset(self) -> None:
        """Forgets the curvature that has been learnt. Call this when the loss changes its form."""
        with self._lock:
            self._run = None

    @untraced
    @torch.no_grad()
    def step(self, closure: Callable[[], _Loss]) -> _Loss:  # type: ignore[override, unused-ignore]
        """Runs up to `max_iter` iterations, and returns the first finite loss.

        If the closure raises, the weights are the last that were accepted. A loss or gradient that
        is not finite at the weights that you supplied raises `FloatingPointError`.

        Args:
            closure: Clears the gradients, computes them anew, and returns the loss.
        """
        require_callable("closure", closure)
        closure = torch.enable_grad()(closure)
        with self._lock:
            group = self.param_groups[0]
            if not group["params"]:
                return closure()
            self.last_step = LBFGSReport()
            run = self._begin(group)
            try:
                with intercepted_signals(partial(run.handle_at_accepted_point, group["params"])):
                    loss, (reason, _, converged) = run.finish(closure, group)
            except BaseException:
                run.solver.accepted(run.flat)
                run.scatter(group["params"])
                raise
            iterations, evaluations = run.solver.counts()
            self.last_step = LBFGSReport(reason, converged, iterations, evaluations)
            state = self.state[group["params"][0]]
            state["n_iter"] = state.get("n_iter", 0) + iterations
            state["func_evals"] = state.get("func_evals", 0) + evaluations
            return loss

    def _begin(self, group: dict[str, Any]) -> _Run:
        options, run = _options(group), self._run
        _check_storage(group, "weight", group["params"])
        if run is None or not run.has_bounds_of(group):
            run = _Run(group)
        elif run.form != _form(group):
            raise ValueError(
                "the parameters have changed their shapes or dtypes: call reset() to start afresh"
            )
        elif run.flat.device != _device(group):
            run = _Run(group, run.save())
        run.gather(group["params"])
        run.solver.restart(options, run.flat)
        self._run = run
        return run

    def state_dict(self) -> StateDict:
        """The options, the counters, and a copy on the CPU of all that the solver has learnt."""

        def add(_: torch.optim.Optimizer, saved: StateDict) -> None:
            make_plain(saved["param_groups"][0], _PLAIN)
            if self._run is not None and self._run.has_bounds_of(self.param_groups[0]):
                saved["state"][0] = saved["state"].get(0, {}) | self._run.save()

        with self._lock, self.register_state_dict_post_hook(add, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes over a copy of saved state. From `torch.optim.LBFGS` it takes no history."""
        require("state_dict", state_dict, Mapping, "a dict")
        runs: list[_Run | None] = []

        # The base class would cast the solver's tensors to the first parameter's dtype.
        def withhold(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            check_outline(saved)
            if len(saved["param_groups"]) != 1:
                raise ValueError("LBFGS takes one parameter group, but several were saved")
            own, entry = self.param_groups[0], dict(next(iter(saved["state"].values()), {}))
            group = own | saved["param_groups"][0]
            _options(group)
            runs.append(_Run.revive(group | {"params": own["params"]}, entry))
            counters = {key: entry[key] for key in ("n_iter", "func_evals") if key in entry}
            state = {group["params"][0]: counters} if counters else {}
            return {"param_groups": [group], "state": state}

        def install(_: torch.optim.Optimizer) -> None:
            (self._run,) = runs

        with (
            self._lock,
            deferred_signals(),
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"saved": self.state_dict()["state"].get(0, {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Loading a state dict comes through here too, without this key.
        if (saved := vars(self).pop("saved", None)) is not None:
            self._start()
            self._run = _Run.revive(self.param_groups[0], saved)


class _Run:
    """The solver, and the flat tensor through which points and gradients pass to and from it."""

    def __init__(self, group: dict[str, Any], saved: dict[str, Tensor] | None = None) -> None:
        # A copy, by which edits in place are noticed.
        self._boxes = [(lower.clone(), upper.clone()) for lower, upper in _boxes(group)]
        self._frozen, self.form = _frozen(group), _form(group)
        params = [_real(param) for param in group["params"]]
        dtype = reduce(torch.promote_types, (param.dtype for param in params), torch.float32)
        sizes = [param.numel() for param in params]
        self.flat = torch.zeros(sum(sizes), dtype=dtype, device=_device(group))
        parts = zip(self.flat.split_with_sizes(sizes), params, strict=True)
        self._parts = [part.view(param.shape) for part, param in parts]
        if saved is None:
            self.solver = Stepper(_options(group), self.flat, _flat_bounds(group))
        else:
            arrays = {
                key.removeprefix(_SAVED): tensor.cpu().contiguous().numpy().view("uint8")
                for key, tensor in saved.items()
            }
            self.solver = Stepper.load(arrays.pop("json").tobytes().decode(), arrays, self.flat)

    @classmethod
    def revive(cls, group: dict[str, Any], entry: dict[str, Any]) -> _Run | None:
        saved = {key: value for key, value in entry.items() if key.startswith(_SAVED)}
        # The saved solver has no bounds for parameters that were frozen then.
        frozen = saved[_FROZEN].tolist() if _FROZEN in saved else []
        return cls(group, saved) if f"{_SAVED}json" in saved and frozen == _frozen(group) else None

    def has_bounds_of(self, group: dict[str, Any]) -> bool:
        own, theirs = ([*chain(*boxes)] for boxes in (self._boxes, _boxes(group)))
        return len(own) == len(theirs) and all(map(torch.equal, own, theirs))

    def save(self) -> dict[str, Tensor]:
        json, arrays = self.solver.save()
        tensors = {name: torch.from_numpy(array) for name, array in sorted(arrays.items())}
        tensors["json"] = torch.frombuffer(bytearray(json, "utf-8"), dtype=torch.uint8)
        frozen = {_FROZEN: torch.tensor(self._frozen)} if self._frozen else {}
        return {_SAVED + name: tensor for name, tensor in tensors.items()} | frozen

    def gather(self, tensors: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self._parts, [_real(tensor) for tensor in tensors])

    def scatter(self, params: Sequence[Tensor]) -> None:
        torch._foreach_copy_([_real(param) for param in params], self._parts)

    def handle_at_accepted_point(self, params: Sequence[Tensor], handle: Handling) -> None:
        """A signal's handler may save the model, which must not be left at a trial point."""
        # Through `data`, since a backward pass that is under way would refuse a new version.
        weights = [param.data for param in params]
        before = [it.clone() for it in (self.flat, *weights)]
        try:
            self.solver.accepted(self.flat)
            self.scatter(weights)
            handle()
        finally:
            for tensor, old in zip((self.flat, *weights), before, strict=True):
                tensor.copy_(old)

    def finish(self, closure: Callable[[], _Loss], group: dict[str, Any]) -> tuple[_Loss, _Ending]:
        """Evaluates what the solver asks for until it ends."""
        params, first = group["params"], None
        if self._boxes:
            self.scatter(params)
        while True:
            loss = closure()
            value = number("the closure's loss", loss)
            if isfinite(value) and all(param.grad is None for param in params):
                raise RuntimeError("no parameter has a gradient: the closure must call backward()")
            if first is None and isfinite(value):
                first = loss
            ending = self._tell(value, group)
            if ending is not None:
                return loss if first is None else first, ending

    def _tell(self, value: float, group: dict[str, Any]) -> _Ending | None:
        """Hands the gradients to the solver, and moves the parameters to its next point."""
        params, maximize = group["params"], group["maximize"]
        gradients = [_gradient(param) for param in params]
        # On a CPU the way through `flat` costs two more copies. On a GPU it saves launches.
        if not maximize and all(map(self._is_like_a_part, chain(params, gradients))):
            return self.solver.tell_in_parts(value, gradients, params)
        _check_storage(group, "gradient", gradients)
        self.gather(gradients)
        if maximize:
            value = -value
            self.flat.neg_()
        ending = self.solver.tell(value, self.flat)
        self.scatter(params)
        return ending

    def _is_like_a_part(self, tensor: Tensor) -> bool:
        flat = self.flat
        return tensor.dtype is flat.dtype and tensor.is_contiguous() and tensor.is_cpu & flat.is_cpu


def _label(group: dict[str, Any], index: int) -> str:
    return repr(group["param_names"][index]) if "param_names" in group else str(index)


def _check_storage(group: dict[str, Any], role: str, tensors: Sequence[Tensor]) -> None:
    """PyTorch's own copy would crash on a tensor whose storage has been freed, as FSDP does."""
    for index, it in enumerate(tensors):
        needed = compute_required_storage_length(it.shape, it.stride(), int(it.storage_offset()))
        if needed * it.element_size() > it.untyped_storage().nbytes():
            raise ValueError(f"parameter {_label(group, index)}: its {role} outruns its storage")


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _gradient(param: Tensor) -> Tensor:
    return torch.zeros_like(param) if param.grad is None else param.grad.to_dense().resolve_conj()


def _form(group: dict[str, Any]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(param.shape, param.dtype) for param in group["params"]]


def _device(group: dict[str, Any]) -> torch.device:
    device: torch.device = group["params"][0].device
    return device if group["bounds"] is None else torch.device("cpu")


def _options(group: dict[str, Any]) -> Options:
    search = group["line_search_fn"]
    if search not in (None, "strong_wolfe"):
        raise ValueError(f"line_search_fn must be None or 'strong_wolfe', got {search!r}")
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise ValueError("a tensor as lr must have one element")
    return Options(
        history_size=count("history_size", group["history_size"], 1),
        # People switch these tests off with negative numbers.
        gradient_tolerance=max(number("tolerance_grad", group["tolerance_grad"]), 0.0),
        value_tolerance=max(number("tolerance_change", group["tolerance_change"]), 0.0),
        max_iterations=count("max_iter", group["max_iter"], 0),
        max_evaluations=count("max_eval", group["max_eval"], 1),
        max_trials=_MAX_TRIALS,
        torch=(number("lr", group["lr"]), search is not None),
    )


def _frozen(group: dict[str, Any]) -> list[int]:
    """The parameters that bounds must not move."""
    params = group["params"]
    # If none requires a gradient, the closure sets the gradients by hand.
    if group["bounds"] is None or not any(param.requires_grad for param in params):
        return []
    return [i for i, param in enumerate(params) if not param.requires_grad and param.grad is None]


def _boxes(group: dict[str, Any]) -> _Boxes:
    """The bounds on the CPU, as each parameter's dtype has them, and not yet broadcast."""
    bounds, params = group["bounds"], group["params"]
    if bounds is None or not params:
        return []
    pairs = [bounds] * len(params) if isinstance(bounds, tuple) else bounds
    if not (
        isinstance(pairs, list)
        and len(pairs) == len(params)
        and all(pair is None or (isinstance(pair, Sequence) and len(pair) == 2) for pair in pairs)
    ):
        raise ValueError(
            f"bounds must be a tuple (lower, upper), or a list of {len(params)}: such a pair or "
            "None for each parameter"
        )
    frozen, boxes = set(_frozen(group)), []
    for index, (param, pair) in enumerate(zip(params, pairs, strict=True)):
        given = (None, None) if pair is None or index in frozen else pair
        lower, upper = (
            torch.as_tensor(missing if bound is None else bound, dtype=_real(param).dtype)
            for bound, missing in zip(given, (-inf, inf), strict=True)
        )
        boxes.append((lower.detach().cpu(), upper.detach().cpu()))
    return boxes


def _flat_bounds(group: dict[str, Any]) -> list[Any] | None:
    """The lower and the upper bound of every variable."""
    flat = []
    for index, box in enumerate(_boxes(group)):
        shape = _real(group["params"][index]).shape
        try:
            lower, upper = (bound.expand(shape).double().reshape(-1) for bound in box)
        except RuntimeError as error:
            raise ValueError(f"a bound does not fit parameter {index}: {error}") from None
        if not (lower <= upper).all():
            raise ValueError(f"the bounds of parameter {index} are crossed or NaN")
        flat.append((lower, upper))
    return [torch.cat(side).numpy() for side in zip(*flat, strict=True)] or None
