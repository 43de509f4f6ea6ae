"""Finds the weights that hold several matrices, such as query, key and value, side by side."""

from typing import Any

from torch import nn

from surefoot.torch._engine import Group
from surefoot.torch._routing import Role

# GPT-NeoX's and Falcon's `query_key_value` is left out, since it interleaves its parts by head.
_ATTENTION = ("qkv", "qkv_proj", "Wqkv", "c_attn", "to_qkv")
_GATED = ("gate_up_proj",)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "c_proj")


def sorted_groups(
    model: nn.Module, roles: dict[str, Role], kinds: list[tuple[set[Role], Group]], splits: bool
) -> list[Group]:
    """A group for each kind that the model has, and with `splits` for each way to cut a weight."""
    groups = []
    for members, options in kinds:
        by_splits: dict[tuple[int, ...] | None, list[Any]] = {None: []}
        for name, param in model.named_parameters():
            if roles[name] in members:
                lengths = find_splits(model, name, roles[name]) if splits else None
                by_splits.setdefault(lengths, []).append((name, param))
        for lengths, params in by_splits.items():
            groups.append(options | {"params": params} | ({"splits": lengths} if lengths else {}))
    return [group for group in groups if group["params"]]


def find_splits(model: nn.Module, name: str, role: Role) -> tuple[int, ...] | None:
    """The lengths of the parts along a weight's outputs, or `None` if it is one matrix."""
    *path, attribute = name.split(".")
    shape = model.get_parameter(name).shape
    if role not in (Role.HIDDEN, Role.TRANSPOSED) or len(shape) != 2:
        return None
    outputs = shape[role is Role.TRANSPOSED]
    if attribute == "in_proj_weight":
        return _equal(outputs, 3)
    # PEFT keeps the layer that it adapts one level down.
    path = [it for it in path if it != "base_layer"]
    if attribute != "weight" or not path or path[-1] not in _ATTENTION + _GATED:
        return None
    parent = model.get_submodule(".".join(path[:-1]))
    # In GPT-2's cross-attention the query has a layer of its own.
    if path[-1] in _GATED or hasattr(parent, "q_attn"):
        return _equal(outputs, 2)
    # Under grouped-query attention, only the query is as wide as what the output layer takes.
    widths = (getattr(getattr(parent, it, None), "in_features", 0) for it in _ATTENTION_OUTPUTS)
    query = max(widths)
    if 0 < query < outputs and (rest := _equal(outputs - query, 2)):
        return (query, *rest)
    return _equal(outputs, 3)


def _equal(length: int, count: int) -> tuple[int, ...] | None:
    return None if length % count else (length // count,) * count
