"""A result's `hess_inv`: the solver's last estimate of the inverse Hessian."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import Vector, real, vector
from surefoot._direction import lbfgs_direction


@dataclass
class Source:
    """Few callers look at the estimate, so it stays with the solver until one does."""

    variables: int
    pairs: Callable[[], Sequence[Any]] = list
    # The product with a dense estimate, where the pairs do not make it.
    product: Callable[[Vector], Any] | None = None

    @cached_property
    def halves(self) -> list[Vector]:
        pairs = self.pairs()
        shape = (len(pairs), self.variables)
        return [np.reshape([pair[half] for pair in pairs], shape) for half in (0, 1)]

    def multiply(self, x: ArrayLike) -> Vector:
        x = vector("x", x)
        product = self.product(x) if self.product else -lbfgs_direction(x, *self.halves)
        return np.asarray(product, np.float64)

    def __reduce__(self) -> tuple[Any, ...]:
        matrix = self.product and np.array([*map(self.product, np.eye(self.variables))])
        product = None if matrix is None else np.asarray(matrix).dot
        return Source, (self.variables, list(zip(*self.halves, strict=True)).copy, product)


class _Products:
    """What SciPy's `LinearOperator` gives, where there is none."""

    shape: tuple[int, int]
    _matmat: Callable[[NDArray[Any]], Vector]
    ndim = 2
    # Makes `array @ self` come here.
    __array_ufunc__ = None

    def __init__(self, dtype: type, shape: tuple[int, int]) -> None:
        self.dtype, self.shape = np.dtype(dtype), shape

    def dot(self, x: ArrayLike) -> Vector:
        """The product with a vector, or with each column of a matrix."""
        x = real("x", x)
        if x.ndim not in (1, 2) or len(x) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {x.shape}")
        return self._matmat(x if x.ndim == 2 else x[:, None]).reshape(x.shape)

    matvec = rmatvec = matmat = rmatmat = __matmul__ = __mul__ = __call__ = dot

    def __rmatmul__(self, x: ArrayLike) -> Vector:
        return self.dot(np.transpose(x)).T


class _Estimate:
    """A symmetric linear operator, with the attributes of SciPy's `LbfgsInvHessProduct`."""

    _source: Source

    def __reduce__(self) -> tuple[Any, ...]:
        return inverse_hessian, (self._source,)

    def __repr__(self) -> str:
        side = self._source.variables
        return f"<{side}x{side} InverseHessian with dtype=float64>"

    @property
    def sk(self) -> Vector:
        """The last steps, oldest first."""
        return self._source.halves[0]

    @property
    def yk(self) -> Vector:
        """The changes of gradient over those steps."""
        return self._source.halves[1]

    @property
    def rho(self) -> Vector:
        """`1 / (s · y)` for each pair."""
        rho: Vector = 1 / np.einsum("ij,ij->i", self.sk, self.yk)
        return rho

    @property
    def n_corrs(self) -> int:
        """The number of pairs."""
        return len(self.sk)

    def todense(self) -> Vector:
        """The whole matrix."""
        return self._matmat(np.eye(self._source.variables))

    def _matmat(self, x: NDArray[Any]) -> Vector:
        return np.reshape([self._source.multiply(column) for column in x.T], x.T.shape).T

    def _adjoint(self) -> _Estimate:
        return self

    _transpose = _adjoint
    T = H = property(_adjoint)


def inverse_hessian(source: Source) -> Any:
    # SciPy's constructor is slow enough to show in a batch.
    blank = _blank(source.variables)
    operator = object.__new__(type(blank))
    vars(operator).update(vars(blank), _source=source)
    return operator


@lru_cache(maxsize=1)
def _blank(variables: int) -> Any:
    return _class()(np.float64, (variables, variables))


@cache
def _class() -> type:
    """SciPy is optional and slow to import, so the class is made when the first result is."""
    try:
        from scipy.sparse.linalg import LinearOperator  # type: ignore[import-untyped]
    except ImportError:
        return type("InverseHessian", (_Estimate, _Products), {})
    return type("InverseHessian", (_Estimate, LinearOperator), {})
