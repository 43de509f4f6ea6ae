"""L-BFGS for SciPy's users."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot._arrays import real
from surefoot._checks import count, number, require, require_callable
from surefoot._direction import InverseHessian
from surefoot._native.lbfgs import Options, Solver
from surefoot._objective import Differences, Map, Objective, Vector, vector

_DEFAULTS: dict[str, Any] = {
    "maxcor": 10,
    "ftol": 1e7 * float(np.finfo(np.float64).eps),
    "gtol": 1e-5,
    "eps": None,
    "maxfun": 15000,
    "maxiter": 15000,
    "maxls": 20,
    "finite_diff_rel_step": None,
    "workers": None,
    # These do nothing in SciPy either.
    "disp": None,
    "iprint": None,
}

_SWALLOWED = "the finite differences are lost in the rounding of fun: pass jac, or a larger eps"


class OptimizeResult(dict[str, Any]):
    """A dict whose keys are attributes too, like SciPy's class of this name."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:>{width}}: {value}" for name, value in self.items())


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: Any = (),
    method: str | None = None,
    *,
    jac: Callable[..., ArrayLike] | bool | str | None = None,
    bounds: Any = None,
    constraints: Any = (),
    l1: ArrayLike = 0,
    tol: float | None = None,
    callback: Callable[..., object] | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResult:
    """Minimises `fun(x, *args) + sum(l1 * abs(x))`, as `scipy.optimize.minimize` with L-BFGS-B.

    >>> result = minimize(lambda x: (x[0] - 3) ** 2, [0], bounds=[(None, 2)])
    >>> result.success, result.x
    (True, array([2.]))

    Args:
        fun: Returns a number. Where that is not finite, the solver backs off.
        x0: The start, which is moved inside the bounds.
        args: Further arguments of `fun` and `jac`.
        method: `"L-BFGS-B"`, or `None` for the same.
        jac: The gradient of `fun`; `True` if `fun` returns `(value, gradient)`; or, for finite
            differences, `None`, `"2-point"`, `"3-point"` or `"cs"`.
        bounds: A `scipy.optimize.Bounds`, or a `(lower, upper)` for each variable with `None` for
            no bound. `fun` is never called outside them.
        constraints: Must be empty.
        l1: The penalty's weight, for all variables or for each.
        tol: The default of both `ftol` and `gtol`.
        callback: Called after each iteration as `callback(x)`, or as
            `callback(intermediate_result)` if its parameter has that name. It may raise
            `StopIteration`.
        options: `maxcor`, `ftol`, `gtol`, `eps`, `maxfun`, `maxiter`, `maxls`,
            `finite_diff_rel_step` and `workers`, as in SciPy. `maxfun` is never exceeded.

    Returns:
        `x`, `fun` (with the penalty), `jac` (without), `hess_inv`, `nit`, `nfev`, `njev`,
        `success`, `message`, `reason`, and `status`: 0 if a tolerance was met, 1 if a limit was
        reached, else 2.
    """
    if method is not None and str(method).upper() != "L-BFGS-B":
        raise ValueError(f"method must be 'L-BFGS-B' or None, got {method!r}")
    _refuse(constraints)
    require_callable("fun", fun)
    if not isinstance(jac, int | np.bool_ | str | None):
        require_callable("jac", jac)
    x0 = real("x0", np.atleast_1d(x0), ndim=1)
    start = vector("x0", x0)
    settings = _settings(options or {}, tol)
    limits = [*_bounds(bounds, len(start)), _per_variable("l1", l1, len(start))]
    with _mapper(settings["workers"]) as map_:
        gradient: Callable[..., ArrayLike] | Differences | None
        if callable(jac):
            gradient = jac
        elif jac and not isinstance(jac, str):
            gradient = None
        else:
            lower, upper = (np.broadcast_to(bound, start.shape) for bound in limits[:2])
            steps = settings["eps"], settings["finite_diff_rel_step"]
            gradient = Differences(jac or None, (lower, upper), *steps, map_, x0.dtype)
        objective = Objective(fun, args if isinstance(args, tuple) else (args,), gradient)
        return _solve(objective, start, limits, settings, _observer(callback))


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

    _refuse(constraints)
    if hess is not None or hessp is not None:
        warnings.warn("L-BFGS-B does not use hess or hessp", RuntimeWarning, stacklevel=3)
    result = minimize(
        fun, x0, args, jac=jac, bounds=bounds, l1=l1, tol=tol, callback=callback, options=options
    )
    return optimize.OptimizeResult(result)


def _refuse(constraints: Any) -> None:
    if constraints:
        raise ValueError("L-BFGS-B takes bounds but no constraints")


def _solve(
    objective: Objective,
    start: Vector,
    limits: list[Vector],
    settings: dict[str, Any],
    observe: Callable[[Solver], object] | None,
) -> OptimizeResult:
    points = count("maxfun", settings["maxfun"], least=1) // objective.calls_per_point
    options = Options(
        history_size=count("maxcor", settings["maxcor"], least=1),
        gradient_tolerance=number("gtol", settings["gtol"]),
        value_tolerance=number("ftol", settings["ftol"]),
        max_iterations=count("maxiter", settings["maxiter"], least=0),
        max_evaluations=max(points, 1),
        max_trials=count("maxls", settings["maxls"], least=1),
    )
    iterations = 0

    def result(ending: tuple[str, str, bool], x: Vector, **known: Any) -> OptimizeResult:
        reason, message, success = ending
        return OptimizeResult(
            message=message,
            reason=reason,
            success=success,
            status=0 if success else 1 if reason in ("iteration_limit", "evaluation_limit") else 2,
            fun=known.get("fun", np.nan),
            x=x,
            nit=iterations,
            jac=known["jac"] if "jac" in known else np.full_like(x, np.nan),
            nfev=objective.nfev,
            njev=objective.njev,
            hess_inv=InverseHessian(len(x), known.get("pairs", list)),
        )

    try:
        solver = Solver(options, start, limits)
    except FloatingPointError as error:
        return result(("nonfinite", str(error), False), start.copy())
    if points == 0:
        x = solver.x()
        value = float(objective.value(x)) + float((limits[2] * abs(x)).sum())
        return result(
            ("evaluation_limit", "maxfun is too small for a gradient", False), x, fun=value
        )

    while (point := solver.ask()) is not None:
        value, gradient = objective(point)
        try:
            before, iterations = iterations, solver.tell(value, gradient)
        except FloatingPointError as error:
            return result(("nonfinite", str(error), False), solver.x(), fun=value, jac=gradient)
        # Or it would live through the next evaluation, beside its successor.
        del gradient
        if observe is not None and iterations > before:
            try:
                observe(solver)
            except StopIteration:
                ending = None
                break
    else:
        ending = solver.ending()
        if iterations == 0 and objective.saw_nothing():
            ending = ("stalled", _SWALLOWED, False)
    ending = ending or ("callback", "the callback raised StopIteration", False)
    return result(ending, solver.x(), fun=solver.value(), jac=solver.gradient(), pairs=solver.pairs)


def _settings(options: Mapping[str, Any], tol: float | None) -> dict[str, Any]:
    require("options", options, Mapping, "a dict")
    if unknown := [str(name) for name in options if name not in _DEFAULTS]:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", stacklevel=3)
    given = {name: value for name, value in options.items() if value is not None}
    tolerances = {} if tol is None else dict.fromkeys(("ftol", "gtol"), number("tol", tol))
    return _DEFAULTS | tolerances | given


def _per_variable(name: str, values: ArrayLike, variables: int) -> Vector:
    values = vector(name, values)
    if len(values) not in (1, variables):
        raise ValueError(f"{name} has {len(values)} entries, but x0 has {variables}")
    return values


def _bounds(bounds: Any, variables: int) -> list[Vector]:
    if bounds is None:
        sides = [-np.inf, np.inf]
    elif hasattr(bounds, "lb"):
        sides = [bounds.lb, bounds.ub]
    else:
        pairs = bounds if isinstance(bounds, np.ndarray) else np.array(list(bounds), dtype=object)
        if pairs.shape[1:2] != (2,) and len(pairs) > 0:
            raise ValueError("bounds must be a Bounds, or a (lower, upper) for each variable")
        sides = list(pairs.reshape(len(pairs), 2).T)
    return [
        _per_variable("bounds", _without_none(side, missing), variables)
        for side, missing in zip(sides, (-np.inf, np.inf), strict=True)
    ]


def _without_none(side: Any, missing: float) -> ArrayLike:
    side = np.asarray(side)
    if side.dtype != object:
        return np.asarray(side)
    return np.array([missing if bound is None else bound for bound in side.flat], np.float64)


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
