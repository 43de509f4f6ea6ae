"""Which ranks step together, and whether a wrapper shows the optimizer only a part of the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import distributed, nn

from surefoot._checks import require

_FSDP = "FullyShardedDataParallel"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"

_HAS_DISTRIBUTED = distributed.is_available()


def has_begun() -> bool:
    return _HAS_DISTRIBUTED and distributed.is_initialized()


def has_other_ranks() -> bool:
    return has_begun() and distributed.get_world_size() > 1


@dataclass(frozen=True)
class Ranks:
    """What an optimizer has been told, or has found out, about the other ranks."""

    process_group: distributed.ProcessGroup | None = None
    # Whether they hold other parameters, rather than replicas of these.
    partitioned: bool = False
    # The `ZeroRedundancyOptimizer` that made the optimizer, and knows the whole model.
    zero: Any = None
    # The ranks that K-FAC averages its factors over. Unlike those of `process_group`, they share
    # out no tensors, since a layer's have to stay together.
    replicas: distributed.ProcessGroup | None = None
    # The `Host` of the DeepSpeed engine that runs the optimizer, once that has called.
    deepspeed: Any = None
    # What the model calls the parameters, if a callback has said so.
    model_names: dict[torch.Tensor, str] = field(default_factory=dict, compare=False)

    @staticmethod
    def find(process_group: distributed.ProcessGroup | None, partitioned: bool) -> Ranks:
        _require_group(process_group)
        if has_begun() and (zero := caller(_ZERO)) is not None:
            return Ranks(process_group or zero.process_group, True, zero)
        if partitioned and process_group is None:
            raise ValueError("partitioned=True needs the process_group that holds the other parts")
        return Ranks(process_group, partitioned)

    def with_replicas(self, replicas: distributed.ProcessGroup | None) -> Ranks:
        _require_group(replicas)
        return replace(self, replicas=replicas)

    def check_copyable(self) -> None:
        if self.process_group is not None or self.replicas is not None:
            raise TypeError("an optimizer with a process group cannot be copied; use state_dict()")

    def names(self, group: dict[str, Any], first: int) -> Sequence[str]:
        """What a group's parameters are called, if `first` parameters come before them."""
        params = group["params"]
        if self.zero is not None:
            # It hands on a group's names whole, with only some of the parameters.
            groups = self.zero.param_groups
            model = [param for it in groups for param in it["params"]]
            given = [name for it in groups for name in it.get("param_names", ())]
            name_of = dict(zip(model, given or map(str, range(len(model))), strict=True))
            return [name_of[param] for param in params]
        # Each stage of a pipeline counts from 0. FSDP's ranks have slices of the same parameters.
        is_stage = self.partitioned and has_other_ranks() and not flattener(params)
        suffix = f" of rank {distributed.get_rank()}" if is_stage else ""
        names: Sequence[str] | None = group.get("param_names")
        known = self.model_names
        return names or [known.get(it) or f"{at}{suffix}" for at, it in enumerate(params, first)]

    def share_guard(self, optimizer: torch.optim.Optimizer) -> None:
        """`ZeroRedundancyOptimizer` writes its groups over the optimizer's before each step."""
        if self.zero is None:
            return
        self.zero.defaults["guard"] = optimizer.defaults.get("guard")
        for own, theirs in zip(optimizer.param_groups, self.zero.param_groups, strict=True):
            theirs.pop("guard_counters", None)
            theirs["guard"] = None
            theirs.update({key: own[key] for key in ("guard", "guard_counters") if key in own})

    def check_flattened(
        self, method: str, group: dict[str, Any], needs_shapes: bool, reader: str | None
    ) -> None:
        """Refuses what would be silently wrong on a group that FSDP has flattened. `reader` is
        whatever has to see the gradients of all ranks."""
        is_cut = flattener(group["params"]) is not None
        # On one rank, only `use_orig_params=True` keeps the shapes.
        is_flat = is_cut or any(getattr(it, "_is_flat_param", False) for it in group["params"])
        if is_flat and needs_shapes:
            raise ValueError(
                f"{method} needs the shapes that {_FSDP} flattens away; use fully_shard"
            )
        if is_cut and reader and not self.partitioned:
            raise ValueError(
                f"{reader} under {_FSDP} would see only this rank's gradients; pass the ranks "
                "that hold the slices as process_group, and partitioned=True"
            )


def _require_group(process_group: object) -> None:
    # A build of PyTorch without `distributed` has no such class.
    if process_group is not None:
        require("process_group", process_group, distributed.ProcessGroup, "a ProcessGroup")


def flattener(params: Iterable[torch.Tensor]) -> str | None:
    """The wrapper, if any, that has cut these parameters into flat slices for several ranks."""
    return _FSDP if has_other_ranks() and any(map(_is_flattened, params)) else None


def require_whole(model: nn.Module, method: str) -> None:
    for name, param in model.named_parameters():
        if type(param).__name__ == "DTensor" or _is_flattened(param):
            raise TypeError(f'parameter "{name}" is sharded, which {method} does not support')


def _is_flattened(param: torch.Tensor) -> bool:
    # FSDP marks both its flat parameters and the original ones that are views of them.
    return getattr(param, "_fsdp_flattened", False)


def caller(package: str) -> Any:
    """The innermost object of a package whose method is being called."""
    return next((it for it, _ in callers(package)), None)


def callers(package: str) -> Iterator[tuple[Any, str]]:
    """Each object of a package whose method is being called, with that method's name. Some wrappers
    pass on no process group and leave no mark on the parameters, so only the stack shows them."""
    frame = inspect.currentframe()
    # Not by `traceback.walk_stack`, which spends most of its time on line numbers.
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(package) and "self" in frame.f_locals:
            yield frame.f_locals["self"], frame.f_code.co_name
        frame = frame.f_back
