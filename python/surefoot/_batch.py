"""Many independent minimisations, with one call of the objective for all that are running."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import Vector, real, vector
from surefoot._differences import Differences, Mask, Rows
from surefoot._inverse_hessian import Source, inverse_hessian
from surefoot._native.lbfgs import Batch
from surefoot._objective import require_functions, unpack
from surefoot._result import DROWNED, SPENT, Ending, OptimizeResult
from surefoot._solver_settings import Settings, is_dense, read_bounds


def minimize_batch(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: Any = (),
    *,
    method: str | None = None,
    jac: Callable[..., ArrayLike] | bool | str | None = None,
    bounds: Any = None,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResult:
    """Minimises many problems of one size. Each ends as `minimize` would end it, bit for bit.

    >>> targets = np.array([[1.0], [2.0], [9.0]])
    >>> def fun(x, rows):
    ...     return ((x - targets[rows]) ** 2).sum(axis=1), 2 * (x - targets[rows])
    >>> result = minimize_batch(fun, np.zeros((3, 1)), jac=True, bounds=[(0, 5)])
    >>> result.success.all().item(), result.x[:, 0].round(6).tolist()
    (True, [1.0, 2.0, 5.0])

    Args:
        fun: `fun(x, rows, *args)` gets the points of the problems that are still running as the
            rows of `x`, and their indices in `x0`. It returns a value for each. Where that is not
            finite, only that problem backs off or fails.
        x0: The starts, of shape `(problems, variables)`.
        args: Further arguments of `fun` and `jac`.
        method, tol, options: As in `minimize`, for each problem. `workers` does not apply.
        jac: As in `minimize`, with `fun`'s arguments and a row of gradients for each point.
        bounds: As in `minimize`, for all problems. For bounds of their own, pass an array of shape
            `(problems, variables, 2)`, or a `Bounds` with sides of `x0`'s shape.

    Returns:
        The fields of `minimize`'s result, as arrays with the problems along their first axis.
    """
    dense, settings = is_dense(method), Settings.read(options, tol)
    require_functions(fun, jac)
    if settings.workers is not None:
        raise ValueError("workers does not apply to a batch, since fun gets all problems at once")
    x0 = real("x0", x0, ndim=2)
    limits = read_bounds(bounds, x0.shape)
    objective = _Objective(fun, args if isinstance(args, tuple) else (args,), jac, x0.shape)
    if not jac or isinstance(jac, str):
        objective.differences = Differences(jac or None, x0, limits, settings, objective.probe)
        objective.nfev = objective.differences.nfev
    is_rough = objective.differences is not None and objective.differences.is_rough

    native = settings.native(is_dense=dense, has_rough_gradients=is_rough)
    batch = Batch(native, x0.shape[1], vector("x0", x0), [side.reshape(-1) for side in limits])
    while (asked := batch.ask()) is not None:
        points, rows = asked
        batch.tell(*objective(points.reshape(len(rows), -1), rows, batch))
    result = _result(batch, objective, dense)
    if settings.disp:
        for message, problems in Counter(result.message).items():
            print(f"{problems} of {len(x0)} problems stopped because {message}.")
    return result


class _Objective:
    """Evaluates the problems' values and gradients, and counts each one's calls."""

    def __init__(
        self, fun: Callable[..., Any], args: tuple[Any, ...], jac: Any, shape: tuple[int, ...]
    ) -> None:
        self._fun, self._args, self._jac, self.shape = fun, args, jac, shape
        self.differences: Differences | None = None
        self.nfev, self.njev = np.zeros((2, shape[0]), np.int64)

    def __call__(self, x: Vector, rows: Rows, batch: Batch) -> tuple[Vector, Vector]:
        if self.differences is None and not callable(self._jac):
            self.nfev[rows] += 1
            self.njev[rows] += 1
            shape = x.shape
            values, gradients = unpack(self._fun(x, rows, *self._args))
            values = _checked("fun's values", values, shape[:1])
            return vector("the values", values), _flat_gradients(gradients, shape)

        values, gradients = np.full(len(x), np.nan), np.full_like(x, np.nan)
        # Problems that have spent their budgets get NaN, which winds them up.
        is_checking, is_live = batch.is_checking()[rows], np.ones(len(x), bool)
        if self.differences is not None:
            is_live = self.differences.admit(rows, is_checking)
        self.nfev[rows[is_live]] += 1
        if is_live.any():
            values[is_live] = found = self.values(x[is_live], rows[is_live])
            found = found[np.isfinite(found)]
        if (is_live := np.isfinite(values)).any():
            x, rows = x[is_live], rows[is_live]
            self.njev[rows] += 1
            if self.differences is None:
                given = self._jac(x, rows, *self._args)
                gradients[is_live] = _flat_gradients(given, x.shape).reshape(x.shape)
            else:
                gradients[is_live] = self.differences.gradients(
                    rows, x, found, is_checking[is_live]
                )
        return values, gradients.reshape(-1)

    def values(self, x: NDArray[Any], rows: Rows) -> NDArray[Any]:
        return _checked("fun's values", self._fun(x, rows, *self._args), x.shape[:1])

    def probe(self, rows: Rows, x: Vector, moved: NDArray[Any], wanted: Mask) -> NDArray[Any]:
        """As `Probe`, with one call for each variable and side."""
        values = np.zeros_like(moved)
        for side, index in np.argwhere(wanted.any(axis=1)):
            chosen = wanted[side, :, index]
            points = x[chosen].astype(moved.dtype)
            points[:, index] = moved[side, chosen, index]
            values[side, chosen, index] = self.values(points, rows[chosen])
        return values


def _checked(name: str, returned: ArrayLike, shape: tuple[int, ...]) -> NDArray[Any]:
    array = np.asarray(returned)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} for {shape[0]} points, not {array.shape}")
    return array


def _flat_gradients(returned: ArrayLike, shape: tuple[int, ...]) -> Vector:
    return vector("the gradients", _checked("the gradients", returned, shape))


def _result(batch: Batch, objective: _Objective, dense: bool) -> OptimizeResult:
    (problems, variables), differences = objective.shape, objective.differences
    found, positions = batch.endings()
    endings = [*(Ending(*it) for it in found), DROWNED, SPENT]

    def each(field: str) -> NDArray[Any]:
        return np.array([getattr(ending, field) for ending in endings])[positions]

    if differences is not None:
        positions[differences.is_drowned & (each("status") != 1)] = endings.index(DROWNED)
        positions[differences.is_spent] = endings.index(SPENT)
    x, values = batch.x().reshape(problems, variables), batch.values()
    if differences is not None and (unseen := differences.is_spent & (differences.nfev == 0)).any():
        values[unseen] = objective.values(x[unseen], unseen.nonzero()[0])
        objective.nfev[unseen] = 1
    operators = np.empty(problems, object)
    for row in range(problems):
        product = partial(batch.dense_product, row) if dense else None
        operators[row] = inverse_hessian(Source(variables, partial(batch.pairs, row), product))
    return OptimizeResult(
        message=each("message"),
        reason=each("reason"),
        success=each("success"),
        status=each("status"),
        fun=values,
        x=x,
        nit=batch.iterations(),
        jac=batch.gradients().reshape(problems, variables),
        nfev=objective.nfev,
        njev=objective.njev,
        hess_inv=operators,
    )
