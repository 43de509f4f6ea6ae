"""SciPy's options and bounds, checked and in the solver's terms."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from surefoot._arrays import Vector, contiguous, real
from surefoot._checks import count, number, require
from surefoot._native.lbfgs import Options

Map: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@dataclass
class Settings:
    maxcor: int = 10
    # `None` is SciPy's default, which has the solver check a point but does not end the run there.
    ftol: float | None = None
    gtol: float | None = None
    eps: ArrayLike | None = None
    maxfun: int = 15000
    maxiter: int = 15000
    maxls: int = 20
    finite_diff_rel_step: ArrayLike | None = None
    workers: Map | int | None = None
    disp: object = False
    # It does nothing in SciPy either.
    iprint: object = None

    @classmethod
    def read(cls, options: Mapping[str, Any] | None, tol: float | None) -> Settings:
        options = options or {}
        require("options", options, Mapping, "a dict")
        if unknown := [str(name) for name in options if name not in _NAMES]:
            warnings.warn(f"Unknown solver options: {', '.join(unknown)}", stacklevel=3)
        given = {name: it for name, it in options.items() if it is not None and name in _NAMES}
        tolerance = None if tol is None else number("tol", tol)
        tolerances: dict[str, Any] = {"ftol": tolerance, "gtol": tolerance}
        settings = cls(**tolerances | given)
        settings.maxfun = count("maxfun", settings.maxfun, least=1)
        return settings

    def native(self, *, is_dense: bool, has_rough_gradients: bool) -> Options:
        return Options(
            history_size=count("maxcor", self.maxcor, least=1),
            gradient_tolerance=None if self.gtol is None else number("gtol", self.gtol),
            value_tolerance=None if self.ftol is None else number("ftol", self.ftol),
            max_iterations=count("maxiter", self.maxiter, least=0),
            max_evaluations=self.maxfun,
            max_trials=count("maxls", self.maxls, least=1),
            is_dense=is_dense,
            has_rough_gradients=has_rough_gradients,
        )


_NAMES = {field.name for field in fields(Settings)}


def is_dense(method: object) -> bool:
    """Whether the method keeps a dense inverse Hessian."""
    name = "L-BFGS-B" if method is None else str(method).upper()
    if name not in ("L-BFGS-B", "SSBROYDEN"):
        raise ValueError(f"method must be 'L-BFGS-B', 'SSBroyden' or None, got {method!r}")
    return name == "SSBROYDEN"


def per_variable(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Vector:
    """One number for all variables, one for each, or in a batch one for each of every problem."""
    array = contiguous(real(name, values), np.float64)
    if len(shape) == array.ndim == 2:
        if array.shape not in (shape, (shape[0], 1), (1, shape[1]), (1, 1)):
            raise ValueError(f"{name} has shape {array.shape}, but x0 has {shape}")
        return contiguous(np.broadcast_to(array, shape), np.float64)
    if array.size not in (1, shape[-1]):
        raise ValueError(f"{name} has {array.size} entries, but x0 has {shape[-1]}")
    return array.reshape(-1)


def read_bounds(bounds: Any, shape: tuple[int, ...]) -> list[Vector]:
    """The lower and the upper bounds, for a start of this shape."""
    if bounds is None:
        sides = [-np.inf, np.inf]
    elif hasattr(bounds, "lb"):
        sides = [bounds.lb, bounds.ub]
    else:
        pairs = bounds if isinstance(bounds, np.ndarray) else np.array(list(bounds), dtype=object)
        if len(pairs) > 0 and not (pairs.shape[-1] == 2 and 2 <= pairs.ndim <= len(shape) + 1):
            raise ValueError("bounds must be a Bounds, or a (lower, upper) for each variable")
        sides = list(np.moveaxis(pairs, -1, 0) if len(pairs) else np.empty((2, 0)))
    return [
        per_variable("bounds", _without_none(side, missing), shape)
        for side, missing in zip(sides, (-np.inf, np.inf), strict=True)
    ]


def _without_none(side: Any, missing: float) -> ArrayLike:
    side = np.asarray(side)
    if side.dtype != object:
        return np.asarray(side)
    filled = [missing if bound is None else bound for bound in side.flat]
    return np.array(filled, np.float64).reshape(side.shape)
