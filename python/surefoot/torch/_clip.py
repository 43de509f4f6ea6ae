"""Clipping on its own, for loops that do not use a guard."""

import math
import threading
from collections.abc import Iterable

import torch

from surefoot import _native
from surefoot._checks import require
from surefoot.torch._untraced import untraced

# PyTorch's.
_EPS = 1e-6


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.engine = _native.Engine()


_local = _PerThread()


@untraced
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scales gradients in place to a joint norm of at most `max_norm`, and returns their old norm.

    This is `torch.nn.utils.clip_grad_norm_`, except that no square overflows or underflows, the
    norm is at least `float32`, and if a gradient is not finite, the norm is infinite and none is
    changed. Norms other than 2 and infinity, complex tensors and `DTensor`s are left to
    PyTorch. A guard is faster still.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, got {max_norm}")
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for parameter in parameters:
        require("each of parameters", parameter, torch.Tensor, "a tensor")
    is_foreign = (hasattr(it, "device_mesh") or it.is_complex() for it in parameters)
    if norm_type not in (2, math.inf) or any(is_foreign):
        clip = torch.nn.utils.clip_grad_norm_
        return clip(parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    euclidean, largest = _local.engine.measure(grads) or (math.inf, math.inf)
    norm = euclidean if norm_type == 2 else largest
    if norm == math.inf:
        if error_if_nonfinite:
            raise RuntimeError("the gradients' norm is non-finite, so they cannot be clipped")
    elif max_norm < math.inf and (multiplier := _native.clip_multiplier(norm, max_norm, _EPS)) < 1:
        with torch.no_grad():
            torch._foreach_mul_(grads, multiplier)

    dtype = torch.float64 if any(grad.dtype == torch.float64 for grad in grads) else torch.float32
    return torch.full((), norm, dtype=torch.float64, device=grads[0].device if grads else None).to(
        dtype
    )
