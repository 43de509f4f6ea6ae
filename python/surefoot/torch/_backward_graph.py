"""Finds out from a backward pass's graph whether each gradient will come whole and unscaled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

_IS_SCALED = "surefoot.is_scaled"


def check_graph(roots: Iterable[Node]) -> None:
    for node in _nodes(roots):
        kind = type(node).__name__
        # torch's, and its copies in DeepSpeed, Megatron and elsewhere.
        if "checkpoint" in kind.lower():
            raise RuntimeError(
                f"in_backward() found {kind}: reentrant checkpointing runs a backward pass for "
                "each segment, so a gradient may come in parts; pass use_reentrant=False"
            )
        if _IS_SCALED in cast(Any, node).metadata:
            raise RuntimeError(
                "in_backward() found a loss that a GradScaler has scaled; that needs all gradients "
                "to decide on a skip, so train in bfloat16, or step without in_backward()"
            )


def _nodes(roots: Iterable[Node]) -> Iterator[Node]:
    seen = set(roots)
    unvisited = list(seen)
    while unvisited:
        yield (node := unvisited.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                unvisited.append(earlier)


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    """`GradScaler.scale`, with a mark on the node that it adds. Nothing else tells that node from
    any other product, and a scaler meets the optimizer only after the backward pass."""

    @functools.wraps(scale)
    def marking_scale(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaled is not outputs and not torch.compiler.is_compiling():
            for loss in tree_leaves(scaled):
                if (node := getattr(loss, "grad_fn", None)) is not None:
                    node.metadata[_IS_SCALED] = True
        return scaled

    return marking_scale


GradScaler.scale = _marking(GradScaler.scale)  # type: ignore[method-assign]
