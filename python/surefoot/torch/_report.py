"""What a step tells its caller."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from surefoot import _native

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Report:
    """What happened in one step.

    Attributes:
        grad_norm: The norm of all gradients, unscaled and before clipping: infinite if any is not
            finite, and `None` without a guard.
        clip: What the guard multiplied them by: 1 if it did not clip, 0 if it skipped, and `None`
            without a guard.
        skipped: Whether weights and state were left as they were, as after a step that raised.
        nonfinite: The parameters whose gradients were not finite: their names if the optimizer
            was given names, else their positions, counted through all groups. Without a guard,
            those elements have counted as 0.
        fallbacks: How many decompositions failed, so that a matrix method kept its last good one.
        raised_damping: The layers of `KFAC` in which that happened, each with its damping now.
        skip_reason: Why it was skipped: `"nonfinite"`, `"spike"`, or `"error"` if it was refused.
        spikes: If the norm was a spike, the fewest parameters without which it would not have
            been, largest first.
        grad_norms: The norm of each gradient, unscaled and before clipping, by name or position.
            It is `None` without a guard.
    """

    grad_norm: float | None = None
    clip: float | None = None
    skipped: bool = False
    nonfinite: list[str | int] = field(default_factory=list)
    fallbacks: int = 0
    raised_damping: dict[str, float] = field(default_factory=dict)
    skip_reason: Literal["nonfinite", "spike", "error"] | None = field(default=None, compare=False)
    spikes: list[str | int] = field(default_factory=list)
    grad_norms: Mapping[str | int, float] | None = field(default=None, compare=False, repr=False)


class OwnNames(NamedTuple):
    """Turns the engine's names into one optimizer's names or positions, and drops the others'."""

    prefix: str
    is_named: bool

    def select(self, names: Iterable[str]) -> list[str | int]:
        return [self._own(name) for name in names if name.startswith(self.prefix)]

    def as_dict(self, pairs: Iterable[tuple[str, _Value]]) -> dict[str | int, _Value]:
        return {self._own(name): it for name, it in pairs if name.startswith(self.prefix)}

    def _own(self, name: str) -> str | int:
        name = name.removeprefix(self.prefix)
        return name if self.is_named or not name.isdigit() else int(name)


class GradNorms(Mapping[str | int, float]):
    """A mapping that is built when it is first read."""

    def __init__(self, outcome: _native.Outcome, names: OwnNames) -> None:
        self._outcome, self._names = outcome, names

    @cached_property
    def _norms(self) -> dict[str | int, float]:
        return self._names.as_dict(self._outcome.grad_norms())

    def __getitem__(self, name: str | int) -> float:
        return self._norms[name]

    def __iter__(self) -> Iterator[str | int]:
        return iter(self._norms)

    def __len__(self) -> int:
        return len(self._norms)

    def __repr__(self) -> str:
        return repr(self._norms)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._norms,)
