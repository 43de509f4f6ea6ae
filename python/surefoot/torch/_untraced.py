"""Keeps native calls out of `torch.compile`'s tracing."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """`torch.compiler.disable`, with the types that it lacks."""
    return cast(_Function, cast(Any, torch.compiler.disable)(function))
