"""Turns arguments into arrays that the native module can read in place."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Float = TypeVar("Float", bound=np.floating[Any])

Vector: TypeAlias = NDArray[np.float64]


def real(name: str, values: ArrayLike, ndim: int | None = None) -> NDArray[Any]:
    """The values as an array of real numbers, with `ndim` axes if that is given."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, but has shape {array.shape}")
    return array


def result_dtype(*arrays: NDArray[Any]) -> type[np.floating[Any]]:
    """`float32` if every array fits that, else `float64`."""
    is_narrow = all(np.can_cast(array.dtype, np.float32) for array in arrays)
    return np.float32 if is_narrow else np.float64


def contiguous(
    array: NDArray[Any], dtype: type[Float], *, any_order: bool = False
) -> NDArray[Float]:
    """An aligned, row-major array, copied only if need be. `any_order` allows column-major too."""
    by_columns = any_order and array.flags.f_contiguous
    array = np.asarray(array, dtype, order="F" if by_columns else "C")
    return array if array.flags.aligned else array.copy()


def vector(name: str, values: ArrayLike) -> Vector:
    return contiguous(real(name, values), np.float64).reshape(-1)
