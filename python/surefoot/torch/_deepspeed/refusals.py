"""What cannot be right under DeepSpeed."""

from __future__ import annotations

from typing import Any

from torch import distributed

from surefoot.torch._base import Base, has_loss_scale
from surefoot.torch._deepspeed.wrappers import Partitioned, Unfused, Wrapper

_WITHOUT_ZERO = "use ZeRO stage 0, or fully_shard in place of DeepSpeed"
_OWN_CLIPPING = "use DeepSpeed's gradient_clipping in place of the guard"


def check_method(engine: Any, wrapper: Wrapper | None, optimizer: Base) -> None:
    method = type(optimizer).__name__
    if wrapper is not None and optimizer._algorithm == "kfac":
        raise ValueError(
            f"KFAC needs the layers' own weights, which {wrapper.name} replaces with copies; use "
            "ZeRO stage 0 with bf16 and fp16 off, or DistributedDataParallel"
        )
    needs_shapes = any(map(optimizer._needs_shapes, optimizer.param_groups))
    if needs_shapes and engine is not None and _cuts_tensors(engine):
        raise ValueError(
            f"{method} needs whole tensors, which DeepSpeed's tensor parallelism cuts up; use an "
            "element-wise method such as AdamW, or PyTorch's tensor parallelism"
        )
    if wrapper is None or isinstance(wrapper, Unfused):
        return
    if needs_shapes:
        raise ValueError(
            f"{method} needs the shapes that {wrapper.name} flattens away; {_WITHOUT_ZERO}"
        )
    if optimizer._algorithm == "sophia":
        raise ValueError(
            f"Sophia's update_hessian needs the gradients that {wrapper.name} takes away; "
            f"{_WITHOUT_ZERO}"
        )


def check_all_gradients(
    engine: Any, wrapper: Wrapper | None, partitioned: bool, optimizer: Base
) -> None:
    """For a guard, or for an estimate that all parameters share."""
    if has_loss_scale(optimizer._guarded_groups()):
        raise ValueError(
            "DeepSpeed would clip gradients with the guard's loss_scale still in them; leave "
            "scaling to its fp16 section"
        )
    reader, harm, remedy = "a guard", "clip by its own norm", _OWN_CLIPPING
    if optimizer._shares_estimate:
        reader, harm, remedy = type(optimizer).__name__, "find its own rate", "use AdamW"
    if not isinstance(wrapper, Unfused | Partitioned | None):
        raise ValueError(f"{reader} may not see all the gradients under {wrapper.name}; {remedy}")
    if engine is None or partitioned:
        return
    if engine.has_moe_layers or engine.seq_dp_world_size < distributed.get_world_size():
        raise ValueError(
            f"DeepSpeed has given the ranks different parts of the model, so each would {harm}; "
            f"{remedy}"
        )


def check_eval(wrapper: Wrapper) -> None:
    if not isinstance(wrapper, Unfused | Partitioned):
        raise ValueError(
            f"eval() cannot reach the model's weights under {wrapper.name}; use AdamW with a "
            "schedule"
        )


def _cuts_tensors(engine: Any) -> bool:
    # A pipeline's stages count towards the model-parallel size.
    stages = engine.module.num_stages if engine.pipeline_parallelism else 1
    return bool(engine.mp_world_size > stages)
