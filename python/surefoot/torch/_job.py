"""Which ranks step together, and whether a wrapper shows the optimizer only a part of the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import distributed, nn

from surefoot import _native
from surefoot._checks import require

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def has_begun() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def has_other_ranks() -> bool:
    return has_begun() and distributed.get_world_size() > 1


@dataclass(frozen=True)
class Job:
    """What an optimizer has been told, or has found out, about the other ranks."""

    process_group: distributed.ProcessGroup | None = None
    # Whether they hold other parameters, rather than replicas of these.
    partitioned: bool = False
    # The `ZeroRedundancyOptimizer` that made the optimizer, and knows the whole model.
    zero: Any = None
    # The ranks that K-FAC averages its factors over. Unlike those of `process_group`, they share
    # out no tensors, since a layer's have to stay together.
    replicas: distributed.ProcessGroup | None = None

    @staticmethod
    def find(process_group: distributed.ProcessGroup | None, partitioned: bool) -> Job:
        _require_group(process_group)
        if has_begun() and (zero := caller(_ZERO)) is not None:
            return Job(process_group or zero.process_group, True, zero)
        if partitioned and process_group is None:
            raise ValueError("partitioned=True needs the process_group that holds the other parts")
        return Job(process_group, partitioned)

    def with_replicas(self, replicas: distributed.ProcessGroup | None) -> Job:
        _require_group(replicas)
        return replace(self, replicas=replicas)

    def check_copyable(self) -> None:
        if self.process_group is not None or self.replicas is not None:
            raise TypeError("an optimizer with a process group cannot be copied; use state_dict()")

    def names(self, group: dict[str, Any], first: int) -> Sequence[str]:
        """What a group's parameters are called, if `first` parameters come before them."""
        names: Sequence[str] | None = group.get("param_names")
        if names is None and self.zero is not None:
            model = (param for group in self.zero.param_groups for param in group["params"])
            positions = {param: str(position) for position, param in enumerate(model)}
            return [positions[param] for param in group["params"]]
        return names or [str(first + index) for index in range(len(group["params"]))]

    def check_flattened(
        self, method: _native.Method, options: dict[str, Any], is_guarded: bool
    ) -> None:
        """Refuses what would be silently wrong on a group that a wrapper has flattened."""
        if (wrapper := flattener(options["params"])) is None:
            return
        [(reach, _)] = method.reach(options, [(2,) * 8])
        if reach != "element":
            raise ValueError(
                f"this method needs the shapes that {wrapper} flattens away; use fully_shard"
            )
        if is_guarded and not self.partitioned:
            raise ValueError(
                f"a guard under {wrapper} would see only this rank's gradients; pass the ranks "
                "that hold the slices as process_group, and partitioned=True"
            )


def _require_group(process_group: object) -> None:
    # A build of PyTorch without `distributed` has no such class.
    if process_group is not None:
        require("process_group", process_group, distributed.ProcessGroup, "a ProcessGroup")


def flattener(params: Iterable[torch.Tensor]) -> str | None:
    """The wrapper, if any, that has cut these parameters into flat slices for several ranks."""
    if not has_other_ranks():
        return None
    if any(map(_is_flattened, params)):
        return "FullyShardedDataParallel"
    return "DeepSpeed's ZeRO" if caller("deepspeed.runtime.zero") is not None else None


def require_whole(model: nn.Module, method: str) -> None:
    for name, param in model.named_parameters():
        if type(param).__name__ == "DTensor" or _is_flattened(param):
            raise TypeError(f'parameter "{name}" is sharded, which {method} does not support')


def _is_flattened(param: torch.Tensor) -> bool:
    # FSDP marks both its flat parameters and the original ones that are views of them.
    return getattr(param, "_fsdp_flattened", False)


def caller(package: str) -> Any:
    """The innermost object of a package whose method is being called. Some wrappers pass on no
    process group and leave no mark on the parameters, so only the call stack shows them."""
    frame = inspect.currentframe()
    # Not by `traceback.walk_stack`, which spends most of its time on line numbers.
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(package) and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
