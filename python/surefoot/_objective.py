"""A SciPy-style objective of one problem, as values and gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite, nan
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import Vector, vector
from surefoot._checks import require_callable
from surefoot._differences import Differences, Mask, Rows
from surefoot._solver_settings import Map

_ONLY_ROW = np.zeros(1, np.intp)


def _scalar(value: Any) -> Any:
    if isinstance(value, float):
        return value
    if np.size(value) != 1:
        raise ValueError(f"fun must return one number, not an array of shape {np.shape(value)}")
    return np.asarray(value).flat[0]


def require_functions(fun: object, jac: object) -> None:
    require_callable("fun", fun)
    if not isinstance(jac, int | np.bool_ | str | None):
        require_callable("jac", jac)


def unpack(both: Any) -> tuple[Any, Any]:
    try:
        value, gradient = both
    except (TypeError, ValueError):
        raise TypeError("with jac=True, fun must return (value, gradient)") from None
    return value, gradient


@dataclass
class Function:
    """A function with its further arguments. Unlike a closure, it can be sent to a process."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self, x: NDArray[Any]) -> Any:
        return _scalar(self.fun(x, *self.args))

    def probe(
        self, map_: Map, _: Rows, x: Vector, moved: NDArray[Any], wanted: Mask
    ) -> NDArray[Any]:
        """As `Probe`, with all the points in one call of `map_`."""

        def point(index: np.integer[Any], to: Any) -> NDArray[Any]:
            point: NDArray[Any] = x[0].astype(moved.dtype)
            point[index] = to
            return point

        values = np.zeros_like(moved)
        values[wanted] = list(map_(self, map(point, wanted.nonzero()[2], moved[wanted])))
        return values


class Objective:
    """Evaluates a function and its gradient, and counts the calls."""

    def __init__(self, fun: Function, jac: Callable[..., ArrayLike] | Differences | None) -> None:
        """With no `jac`, the function returns the gradient too."""
        self._fun, self._jac = fun, jac
        self.differences = jac if isinstance(jac, Differences) else None
        self._calls = self.njev = 0

    @property
    def nfev(self) -> int:
        return self._calls if self.differences is None else int(self.differences.nfev[0])

    def value(self, x: Vector) -> Any:
        """One number, in the dtype that the function gave it."""
        self._calls += 1
        if self.differences is not None:
            self.differences.nfev += 1
        # A copy, since the function may change or keep what it is given.
        return self._fun(x.copy())

    def can_afford(self, is_checking: bool) -> bool:
        differences = self.differences
        return differences is None or bool(differences.admit(_ONLY_ROW, np.array([is_checking]))[0])

    def __call__(self, x: Vector, is_checking: bool) -> tuple[float, Vector]:
        """May change or keep `x`. Once the budget is spent it gives NaN, which winds the run up."""
        fun, jac = self._fun, self._jac
        if jac is None:
            self._calls += 1
            value, gradient = unpack(fun.fun(x, *fun.args))
            value = _scalar(value)
        elif not isfinite(value := self.value(x) if self.can_afford(is_checking) else nan):
            return float(value), np.full_like(x, nan)
        elif isinstance(jac, Differences):
            gradient = jac.gradients(_ONLY_ROW, x[None], np.array([value]), np.array([is_checking]))
        else:
            gradient = jac(x, *fun.args)
        self.njev += 1
        return float(value), vector("the gradient", gradient)
