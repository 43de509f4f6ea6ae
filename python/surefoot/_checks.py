"""Checks of arguments, where Python's own error would not name the argument or the cause."""

from numbers import Real
from types import UnionType
from typing import Any


def require(name: str, value: object, kind: type | UnionType, noun: str) -> None:
    """`noun` is what users call that kind of thing."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {noun}, not {type(value).__name__}")


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def number(name: str, value: Any) -> float:
    """It may come as a tensor or an array, but not as text."""
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def count(name: str, value: Any, least: int) -> int:
    """An option that counts something. People write these as `1e6` and `inf` too."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not float(value) >= least:
        raise ValueError(f"{name} must be {least} or more, got {value!r}")
    return int(min(float(value), 2.0**62))


class UnsupportedError(TypeError, RuntimeError):
    """An unsupported dtype, device or kind of tensor, for which PyTorch raises `RuntimeError`."""
