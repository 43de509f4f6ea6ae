"""One run of the solver on PyTorch's parameters, which it sees as one flat tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain
from math import inf, isfinite
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from surefoot._checks import count, number
from surefoot._native.lbfgs import Options, Stepper
from surefoot.torch._signals import Handling
from surefoot.torch._storage import require_storage

Loss = TypeVar("Loss", bound=Tensor | float)
# A lower and an upper bound for each parameter, or nothing if there are no bounds.
_Boxes: TypeAlias = list[tuple[Tensor, Tensor]]
# A reason's name, its sentence, and whether it means convergence.
_Ending: TypeAlias = tuple[str, str, bool]

_MAX_TRIALS = 25
# The pairs that a dense estimate keeps beside its matrix, for the check of a result.
_CHECKED_PAIRS = 10
# Starts the keys of the solver's own state in a state dict.
_SAVED = "solver_"
_FROZEN = f"{_SAVED}frozen"


class Run:
    """The solver, and the flat tensor through which points and gradients pass to and from it."""

    def __init__(
        self, group: dict[str, Any], is_dense: bool, saved: dict[str, Tensor] | None = None
    ) -> None:
        # A copy, by which edits in place are noticed.
        self._boxes = [(lower.clone(), upper.clone()) for lower, upper in _boxes(group)]
        self._frozen, self.form = _frozen(group), form_of(group)
        params = [as_real(param) for param in group["params"]]
        dtype = reduce(torch.promote_types, (param.dtype for param in params), torch.float32)
        sizes = [param.numel() for param in params]
        self.flat = torch.zeros(sum(sizes), dtype=dtype, device=solver_device(group, is_dense))
        parts = zip(self.flat.split_with_sizes(sizes), params, strict=True)
        self._parts = [part.view(param.shape) for part, param in parts]
        if saved is None:
            self.solver = Stepper(read_options(group, is_dense), self.flat, flat_bounds(group))
        else:
            arrays = {
                key.removeprefix(_SAVED): tensor.cpu().contiguous().numpy().view("uint8")
                for key, tensor in saved.items()
            }
            self.solver = Stepper.load(arrays.pop("json").tobytes().decode(), arrays, self.flat)

    @classmethod
    def revive(cls, group: dict[str, Any], is_dense: bool, entry: dict[str, Any]) -> Run | None:
        saved = {key: value for key, value in entry.items() if key.startswith(_SAVED)}
        # The saved solver has no bounds for parameters that were frozen then.
        frozen = saved[_FROZEN].tolist() if _FROZEN in saved else []
        if f"{_SAVED}json" not in saved or frozen != _frozen(group):
            return None
        if (f"{_SAVED}matrix" in saved) != is_dense:
            raise ValueError("a state of LBFGS and one of SSBroyden cannot stand in for each other")
        return cls(group, is_dense, saved)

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
        torch._foreach_copy_(self._parts, [as_real(tensor) for tensor in tensors])

    def scatter(self, params: Sequence[Tensor]) -> None:
        torch._foreach_copy_([as_real(param) for param in params], self._parts)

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

    def finish(self, closure: Callable[[], Loss], group: dict[str, Any]) -> tuple[Loss, _Ending]:
        """Evaluates what the solver asks for until it ends."""
        params, first = group["params"], None
        if self._boxes:
            self.scatter(params)
        while True:
            loss = closure()
            value = number("the closure's loss", loss)
            # As in PyTorch this is no error, but it is no minimum either.
            if first is None and isfinite(value) and all(param.grad is None for param in params):
                return loss, ("no_gradient", "", False)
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
        check_storage(group, "gradient", gradients)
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


def label(group: dict[str, Any], index: int) -> str:
    return repr(group["param_names"][index]) if "param_names" in group else str(index)


def check_storage(group: dict[str, Any], role: str, tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        require_storage(tensor, f"parameter {label(group, index)}", role)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _gradient(param: Tensor) -> Tensor:
    return torch.zeros_like(param) if param.grad is None else param.grad.to_dense().resolve_conj()


def form_of(group: dict[str, Any]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(param.shape, param.dtype) for param in group["params"]]


def solver_device(group: dict[str, Any], is_dense: bool) -> torch.device:
    device: torch.device = group["params"][0].device
    return device if group["bounds"] is None and not is_dense else torch.device("cpu")


def read_options(group: dict[str, Any], is_dense: bool) -> Options:
    search = group["line_search_fn"]
    if search not in (None, "strong_wolfe"):
        raise ValueError(f"line_search_fn must be None or 'strong_wolfe', got {search!r}")
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise ValueError("a tensor as lr must have one element")
    return Options(
        history_size=_CHECKED_PAIRS
        if is_dense
        else count("history_size", group["history_size"], 1),
        # People switch these tests off with negative numbers.
        gradient_tolerance=max(number("tolerance_grad", group["tolerance_grad"]), 0.0),
        value_tolerance=max(number("tolerance_change", group["tolerance_change"]), 0.0),
        max_iterations=count("max_iter", group["max_iter"], 0),
        max_evaluations=count("max_eval", group["max_eval"], 1),
        max_trials=_MAX_TRIALS,
        torch=(number("lr", group["lr"]), is_dense or search is not None),
        is_dense=is_dense,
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
            torch.as_tensor(missing if bound is None else bound, dtype=as_real(param).dtype)
            for bound, missing in zip(given, (-inf, inf), strict=True)
        )
        boxes.append((lower.detach().cpu(), upper.detach().cpu()))
    return boxes


def flat_bounds(group: dict[str, Any]) -> list[Any] | None:
    """The lower and the upper bound of every variable."""
    flat = []
    for index, box in enumerate(_boxes(group)):
        shape = as_real(group["params"][index]).shape
        try:
            lower, upper = (bound.expand(shape).double().reshape(-1) for bound in box)
        except RuntimeError as error:
            raise ValueError(f"a bound does not fit parameter {index}: {error}") from None
        if not (lower <= upper).all():
            raise ValueError(f"the bounds of parameter {index} are crossed or NaN")
        flat.append((lower, upper))
    return [torch.cat(side).numpy() for side in zip(*flat, strict=True)] or None
