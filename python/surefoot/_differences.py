"""Gradients by finite differences, for one problem or many. Each problem is a row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from surefoot._arrays import Vector, vector
from surefoot._solver_settings import Settings

Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = NDArray[np.intp]
# `probe(rows, x, moved, wanted)` gives, for each wanted element of `moved`, the value at its row of
# `x` with that one variable moved there. `moved` has a first axis for the probes of each variable.
Probe: TypeAlias = Callable[[Rows, Vector, NDArray[Any], Mask], NDArray[Any]]

# For each scheme: the calls per variable, and the power of the machine's precision at which the
# errors of truncation and rounding balance.
_SCHEMES = {"2-point": (1, 1 / 2), "3-point": (2, 1 / 3), "cs": (1, 1 / 2)}
_EPSILON = float(np.finfo(np.float64).eps)
# SciPy's default for `eps`, which suits `float64` alone.
_ABSOLUTE_STEP = 1e-8
# The most of the room between a variable's bounds that this default may take.
_SHARE_OF_ROOM = 1e-4
# How many times the rounding of the value a second difference should be.
_RESOLVED = 1e3
_MAX_GROWTH, _MAX_ROUNDS = 100, 6


class Differences:
    """Takes SciPy's differences, until the solver begins to check a result.

    Those assume that `x` is near 1, and are too rough for a Hessian. So from then on they are
    central, and each variable's step is as short as the rounding of the value allows.

    Attributes:
        nfev: Each problem's calls of the function, which never exceed `maxfun`.
        is_spent: Whether a problem has needed more calls than it had left.
        is_drowned: Whether a constant in its values leaves too few digits for differences.
    """

    def __init__(
        self,
        scheme: str | None,
        starts: NDArray[Any],
        bounds: list[Vector],
        settings: Settings,
        probe: Probe,
    ) -> None:
        """The dtype of `starts` is the user's, and so perhaps that of the function's arithmetic."""
        if scheme is not None and scheme not in _SCHEMES:
            raise ValueError(f"jac must be callable, True, None or one of {list(_SCHEMES)}")
        self._scheme, self._probe, self._maxfun = scheme or "2-point", probe, settings.maxfun
        self._sides, self._power = _SCHEMES[self._scheme]
        self.is_rough = self._scheme != "cs"
        self._epsilon, self._start_sizes = _epsilon(starts.dtype), abs(starts.astype(np.float64))
        # As in SciPy, naming a scheme asks for relative steps.
        self._named = scheme is not None
        self._absolute = None if self._named else settings.eps
        self._relative = settings.finite_diff_rel_step
        self._lower, self._upper = (np.broadcast_to(bound, starts.shape) for bound in bounds)
        self._movable = self._lower < self._upper
        self.nfev, self.is_spent = np.zeros(len(starts), np.int64), np.zeros(len(starts), bool)
        # The shortest central steps that rounding has allowed.
        self._least_steps = np.zeros(starts.shape)
        self._lowest, self.is_drowned = np.full(len(starts), np.inf), np.zeros(len(starts), bool)

    def admit(self, rows: Rows, is_checking: Mask) -> Mask:
        """Which of the problems can still afford a value and a gradient."""
        sides = np.where(is_checking, 2, self._sides)
        calls = 1 + sides * self._movable[rows].sum(1)
        self.is_spent[rows] |= self.nfev[rows] + calls > self._maxfun
        return ~self.is_spent[rows]

    def gradients(self, rows: Rows, x: Vector, values: NDArray[Any], is_checking: Mask) -> Vector:
        """`values` are as the function returned them at `x`. The narrower dtype sizes the steps."""
        epsilon = max(self._epsilon, _epsilon(values.dtype))
        movable, values = self._movable[rows], values.astype(np.float64)[:, None]
        if self._scheme == "cs":
            # A complex step subtracts nothing, so it need not be longer.
            steps = self._steps(rows, x, _EPSILON)
            found = self._call(rows, x, (x + 1j * steps)[None], movable[None])
            return np.where(movable, found[0].imag / np.where(movable, steps, 1), 0.0)

        steps = self._steps(rows, x, epsilon)
        adapts = is_checking[:, None] & (self._absolute is None and self._relative is None)
        shortest = epsilon ** (1 / 3) * np.where(x == 0, 1, abs(x))
        steps = np.where(adapts, np.maximum(shortest, self._least_steps[rows]), steps)
        is_central = is_checking[:, None] | (self._sides == 2)
        slopes, bends = self._parabolas(rows, x, values, steps, movable, is_central)
        if not is_checking.any():
            return slopes

        longest = 0.1 * np.maximum(np.maximum(abs(x), self._start_sizes[rows]), 1)
        longest = np.minimum(longest, (self._upper[rows] - self._lower[rows]) / 2)
        for _ in range(_MAX_ROUNDS):
            wanted = np.fmin(_resolving_steps(x, values, bends, epsilon), _MAX_GROWTH * steps)
            # A variable that has come near 0 may be any number of times smaller than its scale.
            wanted = np.where(bends == 0, np.maximum(wanted, epsilon**0.5 * longest), wanted)
            wanted = np.minimum(wanted, longest)
            # A step that is not from the variable's own size is a guess, and may be too long.
            is_too_long = (
                (steps > 100 * abs(x)) & (wanted > 0) & (30 * wanted < steps) & (values != 0)
            )
            wanted = np.where(is_too_long, 3 * wanted, wanted)
            redone = adapts & movable & (is_too_long | (wanted > 3 * steps))
            redone &= (self.nfev[rows] + 2 * redone.sum(1) <= self._maxfun)[:, None]
            if not redone.any():
                break
            steps = np.where(redone, wanted, steps)
            again = self._parabolas(rows, x, values, steps, redone, is_central)
            redone &= np.isfinite(again[0])
            slopes, bends = np.where(redone, again, (slopes, bends))
        self._least_steps[rows] = np.where(adapts, np.minimum(wanted, steps), 0)
        is_drowned = self._is_drowned(rows, x, values[:, 0], (slopes, bends), epsilon)
        # A variable that has never left 0 may sit in a dip that is narrower than any usable step.
        # Its curvature then falls as the step grows.
        is_unmoved = adapts & (x == 0) & (self._lower[rows] < 0) & (self._upper[rows] > 0)
        is_unmoved &= (self.nfev[rows] + 2 * is_unmoved.sum(1) <= self._maxfun)[:, None]
        is_unmoved &= (values < self._lowest[rows, None]) & (bends > 0)
        if is_unmoved.any():
            _, wider = self._parabolas(rows, x, values, 4 * steps, is_unmoved, is_central)
            is_drowned |= (is_unmoved & (2 * wider < bends)).any(1)
        # The lowest point is the one that the solver will report.
        is_lowest = is_checking & (values[:, 0] < self._lowest[rows])
        self._lowest[rows[is_lowest]] = values[is_lowest, 0]
        self.is_drowned[rows[is_lowest]] = is_drowned[is_lowest]
        return slopes

    def _is_drowned(
        self,
        rows: Rows,
        x: Vector,
        values: Vector,
        parabolas: tuple[Vector, Vector],
        epsilon: float,
    ) -> Mask:
        """Whether the variables' effect has under half the digits of the value.

        The steps must then be so long that their error could move a minimum by a hundredth.
        """
        sizes = np.maximum(abs(x), self._start_sizes[rows])
        sizes = np.where(sizes == 0, 1, sizes)
        with np.errstate(all="ignore"):
            effect = ((abs(parabolas[0]) + abs(parabolas[1]) * sizes) * sizes).max(1, initial=0)
        is_drowned: Mask = (epsilon**0.5 * abs(values) > effect) & self._movable[rows].any(1)
        return is_drowned

    def _call(self, rows: Rows, x: Vector, moved: NDArray[Any], wanted: Mask) -> NDArray[Any]:
        self.nfev[rows] += wanted.sum((0, 2))
        return self._probe(rows, x, moved, wanted)

    def _steps(self, rows: Rows, x: Vector, epsilon: float) -> Vector:
        size = epsilon**self._power
        usual: Vector = np.where(x < 0, -size, size) * np.maximum(1, abs(x))
        if self._absolute is not None:
            steps = vector("eps", self._absolute)
        elif not self._named and epsilon == _EPSILON:
            room = _SHARE_OF_ROOM * self._upper[rows] - _SHARE_OF_ROOM * self._lower[rows]
            steps = np.minimum(_ABSOLUTE_STEP, room)
        elif self._relative is not None:
            steps = vector("finite_diff_rel_step", self._relative) * x
        else:
            return usual
        # A step that rounding would swallow gives a slope of 0, and so a false minimum.
        lost = (x + steps == x) | (2 * abs(steps) < epsilon * abs(x))
        return np.where(lost, usual, steps)

    def _parabolas(
        self, rows: Rows, x: Vector, values: Vector, steps: Vector, wanted: Mask, is_central: Mask
    ) -> tuple[Vector, Vector]:
        """The slope and curvature at `x`, from two more points, or the slope from one more."""
        lower, upper = self._lower[rows], self._upper[rows]
        moved = _inside(x, steps, lower, upper)[None]
        if is_central.any():
            has_room = (lower <= x - abs(steps)) & (x + abs(steps) <= upper)
            far = np.where(has_room, x + steps, _inside(x, 2 * steps, lower, upper))
            near = np.where(has_room, x - steps, (x + far) / 2)
            moved = np.stack([np.where(is_central, far, moved[0]), near])
        found = self._call(rows, x, moved, np.stack([wanted, wanted & is_central])[: len(moved)])
        with np.errstate(all="ignore"):
            ways = moved - x
            secants = (found - values) / ways
            (a, b), (first, second) = ways[[0, -1]], secants[[0, -1]]
            is_line = ~is_central | (b == 0) | (b == a)
            slopes = np.where(is_line, first, (first * b - second * a) / (b - a))
            bends = np.where(is_line | ~wanted, 0, 2 * (second - first) / (b - a))
        return np.where(wanted, slopes, 0.0), bends


def _epsilon(dtype: np.dtype[Any]) -> float:
    return max(float(np.finfo(dtype).eps), _EPSILON) if dtype.kind == "f" else _EPSILON


def _inside(x: Vector, steps: Vector, lower: Vector, upper: Vector) -> Vector:
    """`x + steps`, turned round where that leaves the bounds, or else the farther bound."""
    moved = np.where(upper - x >= x - lower, upper, lower)
    for choice in (x - steps, x + steps):
        moved = np.where((lower <= choice) & (choice <= upper), choice, moved)
    return moved


def _resolving_steps(x: Vector, values: Vector, bends: Vector, epsilon: float) -> Vector:
    """The steps over which each curvature stands out from rounding.

    A value near 0 is usually a sum of squared differences between larger numbers, whose size shows
    in the effect of the strongest variable. So it has more rounding than its own size suggests.
    """
    with np.errstate(all="ignore"):
        effect = np.fmax.reduce(abs(bends) * x * x, axis=1, keepdims=True, initial=0)
        rounding = epsilon * (abs(values) + np.sqrt(abs(values) * effect) + 1e6 * epsilon * effect)
        steps: Vector = np.sqrt(_RESOLVED * rounding / abs(bends))
    return steps
