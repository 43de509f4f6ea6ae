"""Dense linear algebra on NumPy arrays, with the same bits on any machine and thread count.

Results are `float32` if every argument fits that, else `float64`. A matrix that cannot be
factored raises `numpy.linalg.LinAlgError`, which is a `ValueError`. The Rust module
`surefoot::linalg` states the bounds on their errors.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import contiguous, real, result_dtype
from surefoot._direction import lbfgs_direction
from surefoot._native import linalg as _linalg

__all__ = [
    "block_inverse",
    "block_solve",
    "cholesky",
    "eigh",
    "inverse_root",
    "lbfgs_direction",
    "matmul",
    "orthogonalize",
    "qr",
    "solve_lower",
    "solve_upper",
    "symmetric_matmul",
]

_Array: TypeAlias = NDArray[np.floating[Any]]


def matmul(a: ArrayLike, b: ArrayLike) -> _Array:
    """`a @ b` for two matrices. Each output is one chain of fused multiply-adds, in order."""
    a, b = _factors(a, b)
    _linalg.matmul(a, b, out := np.empty((a.shape[0], b.shape[1]), a.dtype))
    return out


def symmetric_matmul(a: ArrayLike, b: ArrayLike) -> _Array:
    """`a @ b` in about half the time, where you know that it is symmetric, as `x @ x.T` is.

    The lower triangle has the bits that `matmul` gives it, and the upper is its mirror image.
    """
    a, b = _factors(a, b)
    _linalg.symmetric_matmul(a, b, out := np.empty((a.shape[0], b.shape[1]), a.dtype))
    return out


def solve_lower(a: ArrayLike, b: ArrayLike) -> _Array:
    """The `x` of `tril(a) @ x = b`, where `b` is a vector or a matrix."""
    return _solve(a, b, is_lower=True)


def solve_upper(a: ArrayLike, b: ArrayLike) -> _Array:
    """The `x` of `triu(a) @ x = b`, where `b` is a vector or a matrix."""
    return _solve(a, b, is_lower=False)


def cholesky(a: ArrayLike) -> _Array:
    """The lower triangle `l` of a symmetric positive-definite `a = l @ l.T`."""
    (a,) = _matrices(a=a)
    _linalg.cholesky(a, out := np.empty(a.shape, a.dtype))
    return out


def qr(a: ArrayLike) -> tuple[_Array, _Array]:
    """The reduced factors `(q, r)`, with no negative number on the diagonal of `r`."""
    (a,) = _matrices(a=a)
    (rows, columns), rank = a.shape, min(a.shape)
    _linalg.qr(a, q := np.empty((rows, rank), a.dtype), r := np.empty((rank, columns), a.dtype))
    return q, r


def eigh(a: ArrayLike) -> tuple[_Array, _Array]:
    """A symmetric matrix's eigenvalues, ascending, and its eigenvectors, as columns.

    In each eigenvector, the first entry that is within 0.1% of the largest in size is positive.
    """
    (a,) = _matrices(a=a)
    _linalg.eigh(a, values := np.empty(len(a), a.dtype), vectors := np.empty(a.shape, a.dtype))
    return values, vectors


def inverse_root(a: ArrayLike, p: int, ridge: float = 0.0) -> _Array:
    """A symmetric positive-semidefinite matrix to the power `-1 / p`.

    First `ridge` times its largest eigenvalue is added to all of them.
    """
    (a,) = _matrices(a=a)
    _linalg.inverse_root(a, p, ridge, out := np.empty(a.shape, a.dtype))
    return out


def orthogonalize(a: ArrayLike, steps: int = 5, *, polar_express: bool = False) -> _Array:
    """Moves a matrix's singular values towards 1 by Newton-Schulz iteration, as Muon does.

    Muon's five steps leave all but the least between about 0.7 and 1.2. The coefficients of Polar
    Express come closer, and converge with more steps.
    """
    (a,) = _matrices(a=a)
    _linalg.orthogonalize(a, steps, polar_express, out := np.empty(a.shape, a.dtype))
    return out


def block_inverse(blocks: ArrayLike, damping: float = 0.0) -> _Array:
    """The inverse of each `block + damping * I`, for a [count, n, n] stack.

    A block that is not symmetric and positive definite is an error that gives its index.
    """
    blocks = _blocks(blocks)
    blocks = contiguous(blocks, result_dtype(blocks))
    _linalg.block_inverse(blocks, damping, out := np.empty_like(blocks))
    return out


def block_solve(blocks: ArrayLike, vectors: ArrayLike, damping: float = 0.0) -> _Array:
    """Each inverse of `block_inverse` times its row of the [count, n] `vectors`, never formed."""
    blocks, vectors = _blocks(blocks), real("vectors", vectors)
    if vectors.shape != blocks.shape[:2]:
        raise ValueError(f"vectors must have shape {blocks.shape[:2]}, not {vectors.shape}")
    dtype = result_dtype(blocks, vectors)
    blocks, vectors = contiguous(blocks, dtype), contiguous(vectors, dtype)
    _linalg.block_solve(blocks, vectors, damping, out := np.empty_like(vectors))
    return out


def _solve(a: ArrayLike, b: ArrayLike, *, is_lower: bool) -> _Array:
    b = real("b", b)
    a, columns = _matrices(a=a, b=b[:, None] if b.ndim == 1 else b)
    _linalg.solve(a, is_lower, x := columns.copy(order="C"))
    return x.reshape(b.shape)


def _factors(a: ArrayLike, b: ArrayLike) -> tuple[_Array, _Array]:
    a, b = _matrices(a=a, b=b)
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    return a, b


def _blocks(blocks: ArrayLike) -> NDArray[Any]:
    blocks = real("blocks", blocks, ndim=3)
    if blocks.shape[1] != blocks.shape[2]:
        raise ValueError(f"blocks must be square, but the stack has shape {blocks.shape}")
    return blocks


def _matrices(**named: ArrayLike) -> list[_Array]:
    arrays = [real(name, values, ndim=2) for name, values in named.items()]
    return [contiguous(array, result_dtype(*arrays), any_order=True) for array in arrays]
