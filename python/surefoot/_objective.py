"""A SciPy-style objective as values and gradients, by finite differences if need be."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import isfinite
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import contiguous, real

Vector: TypeAlias = NDArray[np.float64]
Map: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

# For each scheme: the calls per variable, and the power of the machine's precision at which the
# errors of truncation and rounding balance.
_SCHEMES = {"2-point": (1, 1 / 2), "3-point": (2, 1 / 3), "cs": (1, 1 / 2)}
_EPSILON = float(np.finfo(np.float64).eps)
# SciPy's default for `eps`, which suits `float64` alone.
_ABSOLUTE_STEP = 1e-8
# The most of the room between a variable's bounds that this default may take.
_SHARE_OF_ROOM = 1e-4
# The most of the value that a slope too slight for the differences may promise to gain.
_UNSEEN = 1e-6


def vector(name: str, values: ArrayLike) -> Vector:
    return contiguous(real(name, values), np.float64).reshape(-1)


def _epsilon(dtype: np.dtype[Any]) -> float:
    return max(float(np.finfo(dtype).eps), _EPSILON) if dtype.kind == "f" else _EPSILON


def _scalar(value: Any) -> Any:
    if isinstance(value, float):
        return value
    if np.size(value) != 1:
        raise ValueError(f"fun must return one number, not an array of shape {np.shape(value)}")
    return np.asarray(value).flat[0]


@dataclass
class _Bound:
    """A function with its further arguments. Unlike a closure, it can be sent to a process."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self, x: NDArray[Any]) -> Any:
        return _scalar(self.fun(x, *self.args))


class Differences:
    """Gradients from values at nearby points, all of them within the bounds."""

    def __init__(
        self,
        scheme: str | None,
        bounds: tuple[Vector, Vector],
        absolute: ArrayLike | None,
        relative: ArrayLike | None,
        map_: Map,
        dtype: np.dtype[Any],
    ) -> None:
        """`dtype` is that of the user's start, and so perhaps of the function's arithmetic."""
        if scheme is not None and scheme not in _SCHEMES:
            raise ValueError(f"jac must be callable, True, None or one of {list(_SCHEMES)}")
        self._scheme, self._map = scheme or "2-point", map_
        calls, self._power = _SCHEMES[self._scheme]
        self._epsilon = _epsilon(dtype)
        # As in SciPy, naming a scheme asks for relative steps.
        self._named = scheme is not None
        self._absolute, self._relative = None if self._named else absolute, relative
        self._lower, self._upper = bounds
        self._movable = np.flatnonzero(self._lower < self._upper)
        self.calls = calls * len(self._movable)
        # Whether the last gradient was all zeros, where rounding could hide a slope that matters.
        self.swallowed = False

    def _steps(self, x: Vector, epsilon: float) -> Vector:
        size = epsilon**self._power
        usual: Vector = np.where(x < 0, -size, size) * np.maximum(1, abs(x))
        if self._absolute is not None:
            steps = vector("eps", self._absolute)
        elif not self._named and epsilon == _EPSILON:
            steps = np.minimum(
                _ABSOLUTE_STEP, _SHARE_OF_ROOM * self._upper - _SHARE_OF_ROOM * self._lower
            )
        elif self._relative is not None:
            steps = vector("finite_diff_rel_step", self._relative) * x
        else:
            return usual
        # A step that rounding would swallow gives a slope of 0, and so a false minimum.
        lost = (x + steps == x) | (2 * abs(steps) < epsilon * abs(x))
        chosen: Vector = np.where(lost, usual, steps)
        return chosen

    def _inside(self, x: Vector, steps: Vector) -> Vector:
        """`x + steps`, turned round where that leaves the bounds, or else the farther bound."""
        lower, upper = self._lower, self._upper
        moved = np.where(upper - x >= x - lower, upper, lower)
        for choice in (x - steps, x + steps):
            moved = np.where((lower <= choice) & (choice <= upper), choice, moved)
        return moved

    def __call__(self, fun: _Bound, x: Vector, value: Any) -> Vector:
        """`value` is as `fun` returned it at `x`. The narrower dtype sizes the steps."""
        epsilon = max(self._epsilon, _epsilon(np.asarray(value).dtype))
        # A complex step subtracts nothing, so it need not be longer.
        steps = self._steps(x, _EPSILON if self._scheme == "cs" else epsilon)
        movable, value = self._movable, np.float64(value)

        def values_at(moved: NDArray[Any]) -> NDArray[Any]:
            def point(index: np.integer[Any]) -> NDArray[Any]:
                point: NDArray[Any] = x.astype(moved.dtype)
                point[index] = moved[index]
                return point

            return np.array(list(self._map(fun, map(point, movable))))

        def secants(moved: Vector) -> tuple[Vector, Vector]:
            values, way = values_at(moved), (moved - x)[movable]
            with np.errstate(all="ignore"):
                return (values - value) / way, way

        gradient = np.zeros_like(x)
        if self._scheme == "cs":
            gradient[movable] = values_at(x + 1j * steps).imag / steps[movable]
        elif self._scheme == "2-point":
            gradient[movable], _ = secants(self._inside(x, steps))
        else:
            central = (self._lower <= x - abs(steps)) & (x + abs(steps) <= self._upper)
            far = np.where(central, x + steps, self._inside(x, 2 * steps))
            (first, a), (second, b) = map(
                secants, (far, np.where(central, x - steps, (x + far) / 2))
            )
            # The slope at `x` of the parabola through the three points, if they are three.
            with np.errstate(all="ignore"):
                slope = (first * b - second * a) / (b - a)
            gradient[movable] = np.where((b == 0) | (b == a), first, slope)

        if self._scheme != "cs":
            # At unit curvature, a slope promises to gain about its square.
            harmless = np.sqrt(_UNSEEN * max(abs(value), 1))
            is_blind = (epsilon * abs(value) > harmless * abs(steps)[movable]).any()
            self.swallowed = bool(is_blind) and not gradient.any()
        return gradient


class Objective:
    """Evaluates `fun` and its gradient, and counts the calls."""

    def __init__(
        self,
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        jac: Callable[..., ArrayLike] | Differences | None,
    ) -> None:
        """With no `jac`, `fun` returns the gradient too."""
        self._fun, self._jac = _Bound(fun, args), jac
        self.calls_per_point = 1 + jac.calls if isinstance(jac, Differences) else 1
        self.nfev = self.njev = 0

    def saw_nothing(self) -> bool:
        """Whether the last gradient is zero only because rounding swallowed the differences."""
        return isinstance(self._jac, Differences) and self._jac.swallowed

    def value(self, x: Vector) -> Any:
        """One number, in the dtype that `fun` gave it."""
        self.nfev += 1
        # A copy, since `fun` may change or keep what it is given.
        return self._fun(x.copy())

    def __call__(self, x: Vector) -> tuple[float, Vector]:
        """May change or keep `x`."""
        fun, jac = self._fun, self._jac
        if jac is None:
            self.nfev += 1
            both = fun.fun(x, *fun.args)
            try:
                value, gradient = both
            except (TypeError, ValueError):
                raise TypeError("with jac=True, fun must return (value, gradient)") from None
            value = _scalar(value)
        elif not isfinite(value := self.value(x)):
            return float(value), np.full_like(x, np.nan)
        elif isinstance(jac, Differences):
            self.nfev += jac.calls
            gradient = jac(fun, x, value)
        else:
            gradient = jac(x, *fun.args)
        self.njev += 1
        return float(value), vector("the gradient", gradient)
