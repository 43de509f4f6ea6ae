"""Refuses a guard that would see only one rank's share of the gradients.

Each rank would clip by a different norm, and skip while the others step.
"""

import inspect
import traceback
from collections.abc import Iterable

import torch
from torch import distributed

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def require_whole(params: Iterable[torch.Tensor]) -> None:
    """Raises if these parameters are known to be a shard of the model."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    # FSDP marks both its flat parameters and the original ones that are views of them.
    flattened = any(getattr(param, "_fsdp_flattened", False) for param in params)
    if flattened and distributed.get_world_size() > 1:
        wrapper = "FullyShardedDataParallel"
    elif _called_by_zero():
        wrapper = "ZeroRedundancyOptimizer"
    else:
        return
    raise ValueError(
        f"a guard cannot be used under {wrapper}: it would see only this rank's gradients"
    )


def _called_by_zero() -> bool:
    """It leaves no mark on the parameters or the groups, so only the call stack shows it."""
    return any(
        getattr(frame.f_locals.get("self"), "world_size", 1) > 1
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals.get("__name__") == _ZERO
    )
