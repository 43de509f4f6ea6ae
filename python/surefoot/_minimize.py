"""Minimisation for SciPy's users."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot._arrays import Vector, real, vector
from surefoot._checks import require_callable
from surefoot._differences import Differences
from surefoot._inverse_hessian import Source, inverse_hessian
from surefoot._native.lbfgs import Solver
from surefoot._objective import Function, Objective, require_functions
from surefoot._result import DROWNED, SPENT, Ending, OptimizeResult
from surefoot._solver_settings import Map, Settings, is_dense, per_variable, read_bounds


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: Any = (),
    method: str | None = None,
    jac: Callable[..., ArrayLike] | bool | str | None = None,
    hess: object = None,
    hessp: object = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., object] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    l1: ArrayLike = 0,
) -> OptimizeResult:
    """Minimises `fun(x, *args) + sum(l1 * abs(x))`, as `scipy.optimize.minimize` with L-BFGS-B.

    It checks that a point is a minimum before it claims success, in any units of `x` and `fun`.

    >>> result = minimize(lambda x: (x[0] - 3) ** 2, [0], bounds=[(None, 2)])
    >>> result.success, result.x
    (True, array([2.]))

    Args:
        fun: Returns a number. Where that is not finite, the solver backs off.
        x0: The start, which is moved inside the bounds.
        args: Further arguments of `fun` and `jac`.
        method: `"L-BFGS-B"`, or `None` for the same; or `"SSBroyden"`, which keeps a dense inverse
            Hessian for up to 20,000 variables.
        jac: The gradient of `fun`; `True` if `fun` returns `(value, gradient)`; or, for finite
            differences, `None`, `"2-point"`, `"3-point"` or `"cs"`.
        hess, hessp: Not used.
        bounds: A `scipy.optimize.Bounds`, or a `(lower, upper)` for each variable with `None` for
            no bound. `fun` is never called outside them.
        constraints: Must be empty.
        l1: The penalty's weight, for all variables or for each.
        tol: The default of both `ftol` and `gtol`. A tolerance that you pass ends the run, and the
            check then decides whether that is a success.
        callback: Called after each iteration as `callback(x)`, or as
            `callback(intermediate_result)` if its parameter has that name. It may raise
            `StopIteration`.
        options: `maxcor`, `ftol`, `gtol`, `eps`, `maxfun`, `maxiter`, `maxls`,
            `finite_diff_rel_step`, `workers` and `disp`, as in SciPy. `maxfun` is never exceeded.

    Returns:
        `x`, `fun` (with the penalty), `jac` (without), `hess_inv`, `nit`, `nfev`, `njev`,
        `success`, `message`, `reason`, and `status`: 0 at a minimum, 1 if a limit was
        reached, else 2.
    """
    dense = is_dense(method)
    if constraints:
        raise ValueError("the solver takes bounds but no constraints")
    if hess is not None or hessp is not None:
        warnings.warn("the solver does not use hess or hessp", RuntimeWarning, stacklevel=2)
    require_functions(fun, jac)
    x0 = real("x0", np.atleast_1d(x0), ndim=1)
    settings = Settings.read(options, tol)
    limits = [*read_bounds(bounds, x0.shape), per_variable("l1", l1, x0.shape)]
    function = Function(fun, args if isinstance(args, tuple) else (args,))
    with _mapper(settings.workers) as map_:
        gradient: Callable[..., ArrayLike] | Differences | None
        if callable(jac):
            gradient = jac
        elif jac and not isinstance(jac, str):
            gradient = None
        else:
            probe = partial(function.probe, map_)
            gradient = Differences(jac or None, x0[None], limits[:2], settings, probe)
        objective, observe = Objective(function, gradient), _observer(callback)
        result = _solve(objective, vector("x0", x0), limits, settings, dense, observe)
    if settings.disp:
        counts = f"{result.nit} iterations and {result.nfev} evaluations"
        print(f"Stopped at {result.fun:.6g} after {counts}: {result.message}.")
    return result


def lbfgsb(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: Any = (),
    *,
    jac: Callable[..., ArrayLike] | bool | str | None = None,
    hess: object = None,
    hessp: object = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., object] | None = None,
    tol: float | None = None,
    l1: ArrayLike = 0,
    **options: Any,
) -> Any:
    """`minimize` as a method: `scipy.optimize.minimize(fun, x0, method=surefoot.lbfgsb)`.

    `l1` goes among the options. The result is a `scipy.optimize.OptimizeResult`.
    """
    from scipy import optimize  # type: ignore[import-untyped, unused-ignore]

    result = minimize(
        fun, x0, args, None, jac, hess, hessp, bounds, constraints, tol, callback, options, l1=l1
    )
    return optimize.OptimizeResult(result)


def _solve(
    objective: Objective,
    start: Vector,
    limits: list[Vector],
    settings: Settings,
    dense: bool,
    observe: Callable[[Solver], object] | None,
) -> OptimizeResult:
    differences, iterations = objective.differences, 0
    is_rough = differences is not None and differences.is_rough

    def result(ending: Ending, x: Vector, **known: Any) -> OptimizeResult:
        return OptimizeResult(
            message=ending.message,
            reason=ending.reason,
            success=ending.success,
            status=ending.status,
            fun=known.get("fun", np.nan),
            x=x,
            nit=iterations,
            jac=known["jac"] if "jac" in known else np.full_like(x, np.nan),
            nfev=objective.nfev,
            njev=objective.njev,
            hess_inv=inverse_hessian(known.get("source") or Source(len(x))),
        )

    try:
        solver = Solver(
            settings.native(is_dense=dense, has_rough_gradients=is_rough), start, limits
        )
    except FloatingPointError as error:
        return result(Ending("nonfinite", str(error)), start.copy())
    if not objective.can_afford(is_checking=False):
        x = solver.x()
        return result(SPENT, x, fun=float(objective.value(x)) + float((limits[2] * abs(x)).sum()))

    ending = Ending("callback", "the callback raised StopIteration")
    while (point := solver.ask()) is not None:
        value, gradient = objective(point, is_rough and solver.is_checking())
        try:
            before, iterations = iterations, solver.tell(value, gradient)
        except FloatingPointError as error:
            return result(Ending("nonfinite", str(error)), solver.x(), fun=value, jac=gradient)
        # Or it would live through the next evaluation, beside its successor.
        del gradient
        if observe is not None and iterations > before:
            try:
                observe(solver)
            except StopIteration:
                break
    else:
        ending = Ending(*solver.ending())
        if differences is not None and differences.is_spent[0]:
            ending = SPENT
        elif differences is not None and differences.is_drowned[0] and ending.status != 1:
            ending = DROWNED
    source = Source(len(start), solver.pairs, solver.dense_product if dense else None)
    return result(ending, solver.x(), fun=solver.value(), jac=solver.gradient(), source=source)


def _observer(callback: Callable[..., object] | None) -> Callable[[Solver], object] | None:
    if callback is None:
        return None
    require_callable("callback", callback)
    try:
        parameters = list(inspect.signature(callback).parameters)
    except ValueError:  # Built-in functions need not have a signature.
        parameters = []
    if parameters == ["intermediate_result"]:
        return lambda solver: callback(
            intermediate_result=OptimizeResult(x=solver.x(), fun=solver.value())
        )
    return lambda solver: callback(solver.x())


@contextmanager
def _mapper(workers: Map | int | None) -> Iterator[Map]:
    if callable(workers):
        yield workers
    elif workers is None or workers == 1:
        # `map` would take a StopIteration from the objective for the end of the points.
        yield lambda fun, points: [fun(point) for point in points]
    else:
        from multiprocessing import Pool

        with Pool(None if workers == -1 else workers) as pool:
            yield pool.map
