"""Neural-network operations on NumPy arrays, along the last axis.

They compute in `float32` and return new arrays. Other real dtypes and odd layouts cost a copy.
The bits are the same for any thread count and instruction set.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot._arrays import contiguous, real
from surefoot._native import ops as _ops

__all__ = [
    "argmax",
    "dot",
    "elu",
    "gelu",
    "layer_norm",
    "matvec",
    "rms_norm",
    "sample_top_k",
    "softcap",
    "softmax",
    "softplus",
    "vecmat",
]


def dot(a: ArrayLike, b: ArrayLike) -> NDArray[np.float32]:
    """The sum of `a * b` along the last axis. The shapes must be equal."""
    a = _rows("a", a)
    out = np.empty(a.shape[:-1], np.float32)
    _ops.dot(a, _shaped("b", b, a.shape), a.shape[-1], out)
    return out[()]


def matvec(w: ArrayLike, x: ArrayLike) -> NDArray[np.float32]:
    """`w @ x`, for weights stored as [out, in] and one vector."""
    w = _array("w", w, ndim=2)
    out = np.empty(w.shape[0], np.float32)
    _ops.matvec(w, _shaped("x", x, w.shape[1:]), out)
    return out


def vecmat(x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None) -> NDArray[np.float32]:
    """`x @ w + bias`, for weights stored as [in, out] and one vector."""
    w = _array("w", w, ndim=2)
    bias = None if bias is None else _shaped("bias", bias, w.shape[1:])
    out = np.empty(w.shape[1], np.float32)
    _ops.vecmat(_shaped("x", x, w.shape[:1]), w, bias, out)
    return out


def rms_norm(x: ArrayLike, gamma: ArrayLike, eps: float = 1e-6) -> NDArray[np.float32]:
    """`gamma * x / sqrt(mean(x**2) + eps)`."""
    x = _rows("x", x)
    _ops.rms_norm(x, _shaped("gamma", gamma, x.shape[-1:]), eps, out := np.empty_like(x))
    return out


def layer_norm(
    x: ArrayLike, gamma: ArrayLike, beta: ArrayLike, eps: float = 1e-5
) -> NDArray[np.float32]:
    """`gamma * (x - mean(x)) / sqrt(var(x) + eps) + beta`."""
    x = _rows("x", x)
    gamma, beta = _shaped("gamma", gamma, x.shape[-1:]), _shaped("beta", beta, x.shape[-1:])
    _ops.layer_norm(x, gamma, beta, eps, out := np.empty_like(x))
    return out


def gelu(x: ArrayLike) -> NDArray[np.float32]:
    """GELU in its tanh form."""
    _ops.gelu(x := _array("x", x), out := np.empty_like(x))
    return out


def elu(x: ArrayLike) -> NDArray[np.float32]:
    """`x` where it is positive, else `exp(x) - 1`."""
    _ops.elu(x := _array("x", x), out := np.empty_like(x))
    return out


def softplus(x: ArrayLike) -> NDArray[np.float32]:
    """`log(1 + exp(x))`."""
    _ops.softplus(x := _array("x", x), out := np.empty_like(x))
    return out


def softcap(x: ArrayLike, cap: float) -> NDArray[np.float32]:
    """`cap * tanh(x / cap)`."""
    _ops.softcap(x := _array("x", x), cap, out := np.empty_like(x))
    return out


def softmax(x: ArrayLike) -> NDArray[np.float32]:
    """`exp(x) / sum(exp(x))`. Minus infinity gives 0, even where it fills a row."""
    x = _rows("x", x)
    _ops.softmax(x, x.shape[-1], out := np.empty_like(x))
    return out


def argmax(x: ArrayLike) -> NDArray[np.intp]:
    """The position of the first maximum. As in NumPy, NaN counts as the largest value."""
    x = _rows("x", x)
    _ops.argmax(x, x.shape[-1], out := np.empty(x.shape[:-1], np.uintp))
    return out.view(np.intp)[()]


def sample_top_k(
    logits: ArrayLike, k: int, temperature: float = 1.0, seed: int = 0
) -> NDArray[np.intp]:
    """A draw for each row, from the softmax of its `k` largest logits over `temperature`.

    The draws follow from `seed`, so give each call another. A temperature of 0 gives the argmax.
    """
    logits = _rows("logits", logits)
    out = np.empty(logits.shape[:-1], np.uintp)
    _ops.sample_top_k(logits, logits.shape[-1], k, temperature, seed, out)
    return out.view(np.intp)[()]


def _array(name: str, values: ArrayLike, ndim: int | None = None) -> NDArray[np.float32]:
    return contiguous(real(name, values, ndim), np.float32)


def _rows(name: str, values: ArrayLike) -> NDArray[np.float32]:
    array = _array(name, values)
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis")
    return array


def _shaped(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    array = _array(name, values)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has {array.shape}")
    return array
