"""The L-BFGS direction, and the estimate of the inverse Hessian that it applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import contiguous, real, result_dtype
from surefoot._native import lbfgs as _lbfgs


def lbfgs_direction(g: ArrayLike, s: ArrayLike, y: ArrayLike) -> NDArray[np.floating[Any]]:
    """The L-BFGS direction for a gradient and the pairs in the rows of `s` and `y`, oldest first.

    The estimate starts from `s·y / y·y` of the newest pair. Pairs whose curvature `s·y` is not
    positive are left out, so the direction descends. With no pairs it is `-g`.
    """
    g, s, y = real("g", g, ndim=1), real("s", s), real("y", y)
    s, y = (np.empty((0, len(g)), g.dtype) if rows.shape == (0,) else rows for rows in (s, y))
    if not (s.shape == y.shape and s.shape[1:] == g.shape):
        raise ValueError(
            f"s and y must both have shape (pairs, {len(g)}), not {s.shape} and {y.shape}"
        )
    dtype = result_dtype(g, s, y)
    out = np.empty(len(g), dtype)
    _lbfgs.direction([*(contiguous(array, dtype) for array in (g, s, y)), out])
    return out


class InverseHessian:
    """The solver's last estimate of the inverse Hessian, as a symmetric linear operator.

    `scipy.sparse.linalg.aslinearoperator` takes it as it is.
    """

    dtype = np.dtype(np.float64)
    ndim = 2
    # Makes `array @ self` come here.
    __array_ufunc__ = None

    def __init__(self, variables: int, pairs: Callable[[], Sequence[Any]] = list) -> None:
        self.shape = (variables, variables)
        # Few callers look, so the pairs stay with the solver until one does.
        self._source: Callable[[], Sequence[Any]] | tuple[NDArray[np.float64], ...] = pairs

    def _pairs(self) -> tuple[NDArray[np.float64], ...]:
        if callable(self._source):
            pairs = self._source()
            shape = (len(pairs), self.shape[0])
            self._source = tuple(np.reshape([p[half] for p in pairs], shape) for half in (0, 1))
        return self._source

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "_source": self._pairs()}

    def __repr__(self) -> str:
        return f"<{self.shape[0]}x{self.shape[1]} InverseHessian with dtype=float64>"

    @property
    def sk(self) -> NDArray[np.float64]:
        """The steps, oldest first."""
        return self._pairs()[0]

    @property
    def yk(self) -> NDArray[np.float64]:
        """The changes of gradient, oldest first."""
        return self._pairs()[1]

    @property
    def n_corrs(self) -> int:
        """The number of pairs."""
        return len(self.sk)

    def dot(self, x: ArrayLike) -> NDArray[np.floating[Any]]:
        """The product with a vector, or with each column of a matrix."""
        x = real("x", x)
        if x.ndim not in (1, 2) or len(x) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {x.shape}")
        if x.ndim == 1:
            return -lbfgs_direction(x, *self._pairs())
        return np.reshape([self.dot(column) for column in x.T], x.T.shape).T

    matvec = rmatvec = matmat = rmatmat = __matmul__ = __mul__ = __call__ = dot

    def __rmatmul__(self, x: ArrayLike) -> NDArray[np.floating[Any]]:
        return self.dot(np.transpose(x)).T

    def todense(self) -> NDArray[np.floating[Any]]:
        """The whole matrix."""
        return self.dot(np.eye(self.shape[0]))
