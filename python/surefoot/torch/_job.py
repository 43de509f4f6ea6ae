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
        if has_begun() and (zero := _caller(_ZERO)) is not None:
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


def flattener(params: Iterable[torch.Tensor]) -> str | None:
    """The wrapper, if any, that has cut these parameters into flat slices for several ranks."""
    if not has_begun() or distributed.get_world_size() == 1:
        return None
    # It marks both its flat parameters and the original ones that are views of them.
    if any(getattr(param, "_fsdp_flattened", False) for param in params):
        return "FullyShardedDataParallel"
    return "DeepSpeed's ZeRO" if _caller("deepspeed.runtime.zero") is not None else None


def _caller(package: str) -> Any:
    """The innermost object of a package whose method is being called. Some wrappers pass on no
    process group and leave no mark on the parameters, so only the call stack shows them."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith(package) and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None
