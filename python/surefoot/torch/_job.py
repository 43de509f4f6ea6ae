"""Which ranks step together, and whether a wrapper shows the optimizer only a part of the model."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def has_begun() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@dataclass(frozen=True)
class Job:
    """What an optimizer has been told, or has found out, about the other ranks."""

    process_group: distributed.ProcessGroup | None = None
    # Whether they hold other parameters, rather than replicas of these.
    partitioned: bool = False
    # Where the group's collectives take their tensors, if this rank may have no parameters.
    device: torch.device | None = None
    # Each parameter's position in the whole model, if that is known.
    positions: dict[torch.Tensor, int] = field(default_factory=dict)

    @staticmethod
    def find(process_group: distributed.ProcessGroup | None, partitioned: bool) -> Job:
        if not (process_group is None or isinstance(process_group, distributed.ProcessGroup)):
            raise TypeError(f"process_group must be a ProcessGroup or None, got {process_group!r}")
        if (zero := _calling_zero()) is not None:
            positions = {param: position for position, param in enumerate(zero._all_params)}
            return Job(process_group or zero.process_group, True, zero._default_device, positions)
        if partitioned and process_group is None:
            raise ValueError("partitioned=True needs the process_group that holds the other parts")
        return Job(process_group, partitioned)

    def names(self, group: dict[str, Any], first: int) -> Sequence[str]:
        """What a group's parameters are called, if `first` parameters come before them."""
        numbered = enumerate(group["params"], first)
        names: Sequence[str] | None = group.get("param_names")
        return names or [str(self.positions.get(param, position)) for position, param in numbered]


def is_flattened(params: Iterable[torch.Tensor]) -> bool:
    """Whether these are slices of the flat parameters of `FullyShardedDataParallel`."""
    # It marks both its flat parameters and the original ones that are views of them.
    return (
        has_begun()
        and distributed.get_world_size() > 1
        and any(getattr(param, "_fsdp_flattened", False) for param in params)
    )


def _calling_zero() -> Any:
    """`ZeroRedundancyOptimizer` passes on no `process_group` and leaves no mark on the parameters,
    so only the call stack shows it."""
    frames = traceback.walk_stack(inspect.currentframe()) if has_begun() else ()
    wrappers = (
        it.f_locals.get("self") for it, _ in frames if it.f_globals.get("__name__") == _ZERO
    )
    return next(wrappers, None)
