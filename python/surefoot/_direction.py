"""The L-BFGS direction."""

from __future__ import annotations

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
