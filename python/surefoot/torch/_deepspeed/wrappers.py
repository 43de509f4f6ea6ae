"""What each of DeepSpeed's optimizer wrappers does with the parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed


class Wrapper:
    """One that makes a flat master copy of each group. Nothing more is known of this base."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.name = f"DeepSpeed's {type(inner).__name__}"

    @staticmethod
    def of(inner: Any) -> Wrapper:
        # Subclasses step in their own ways, and masters that lie on disk cannot be reached.
        is_on_disk = getattr(inner, "swap_optimizer", False)
        return (Wrapper if is_on_disk else _KNOWN.get(type(inner).__name__, Wrapper))(inner)

    def turns(self) -> list[Tensor]:
        """The masters, in order, if it calls `step` once for each."""
        return []

    def idle_masters(self) -> list[tuple[Tensor, int]]:
        """Those that it takes out of their groups between calls, each with its group's position."""
        return []

    def write_back(self) -> None:
        """Copies the masters to this rank's part of the model."""

    def update_model(self) -> None:
        """Copies the masters to the whole model, outside a step."""


class Unfused(Wrapper):
    """`bf16` or `fp16` without ZeRO: every rank has a master for each parameter, in its shape."""

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each master, with the model's parameter."""
        groups = zip(self.inner.fp32_groups, self.inner.fp16_groups, strict=True)
        return [pair for masters, params in groups for pair in zip(masters, params, strict=True)]

    def grads(self) -> list[Tensor | None]:
        """The model's gradients, unscaled. The masters have theirs only during a step."""
        scale = getattr(self.inner, "loss_scale_config", self.inner).cur_scale
        grads = (param.grad for _, param in self.pairs())
        return [None if grad is None else grad.float() / scale for grad in grads]

    @torch.no_grad()
    def update_model(self) -> None:
        for master, param in self.pairs():
            param.copy_(master)


class Partitioned(Wrapper):
    """Each rank has a slice of each flat group, as under `BF16_Optimizer`."""

    def update_model(self) -> None:
        self.inner.update_lp_params()


class Stage1Or2(Partitioned):
    def turns(self) -> list[Tensor]:
        return list(self.inner.single_partition_of_fp32_groups)

    def write_back(self) -> None:
        zero = self.inner
        groups = zero.parallel_partitioned_bit16_groups, zero.real_dp_process_group
        for master, slices, ranks in zip(self.turns(), *groups, strict=True):
            slices[distributed.get_rank(ranks)].data.copy_(master.data)


class Stage3(Partitioned):
    def turns(self) -> list[Tensor]:
        return list(self.inner.fp32_partitioned_groups_flat)

    def idle_masters(self) -> list[tuple[Tensor, int]]:
        group_of = self.inner.sub_group_to_group_id
        return [(master, group_of[index]) for index, master in enumerate(self.turns())]

    def write_back(self) -> None:
        for index in range(len(self.turns())):
            self.inner._reassign_or_swap_out_partitioned_parameters(index)

    def update_model(self) -> None:
        zero = self.inner
        zero._partition_all_parameters()
        self.write_back()
        zero.invalidate_secondary_tensor()
        if persistent := zero.persistent_parameters:
            persistent[0].all_gather(persistent)


_KNOWN: dict[str, type[Wrapper]] = {
    "FP16_UnfusedOptimizer": Unfused,
    "BF16_Optimizer": Partitioned,
    "DeepSpeedZeroOptimizer": Stage1Or2,
    "DeepSpeedZeroOptimizer_Stage3": Stage3,
}
