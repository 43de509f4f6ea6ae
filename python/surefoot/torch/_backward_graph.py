"""Finds out from a backward pass's graph whether each gradient will come whole and unscaled."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import Node


class GraphCheck:
    """Checks the graphs of one optimizer's steps."""

    def __init__(self) -> None:
        self._scalers = weakref.WeakSet[GradScaler]()
        # The most factors that a graph has had. Only one with more can have a new scaler's.
        self._most_factors = 0

    def __call__(self, roots: Iterable[Node]) -> None:
        factors = []
        for node in _nodes(roots):
            kind = type(node).__name__
            # torch's, and its copies in DeepSpeed, Megatron and elsewhere.
            if "checkpoint" in kind.lower():
                raise RuntimeError(
                    f"in_backward() found {kind}: reentrant checkpointing runs a backward pass for "
                    "each segment, so a gradient may come in parts; pass use_reentrant=False"
                )
            if kind == "MulBackward0" and (factor := _constant_factor(node)) is not None:
                factors.append(factor)
        # A scaler leaves no mark on the loss or the optimizer, and searching for one is slow.
        if len(factors) > self._most_factors:
            self._most_factors = len(factors)
            self._scalers.update(it for it in gc.get_objects() if issubclass(type(it), GradScaler))
        if any(map(self._is_loss_scale, factors)):
            raise RuntimeError(
                "in_backward() found a loss that a GradScaler has scaled; that needs all gradients "
                "to decide on a skip, so train in bfloat16, or step without in_backward()"
            )

    def _is_loss_scale(self, factor: torch.Tensor) -> bool:
        scales = [it._scale for it in self._scalers if it.is_enabled() and it._scale is not None]
        # On another device than the scaler's, the factor is a copy.
        return any(
            factor.is_set_to(it) if factor.device == it.device else factor.item() == it.item()
            for it in scales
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


def _constant_factor(product: Any) -> torch.Tensor | None:
    """Its second factor, if that is one `float32`. Unpacking it could start a recomputation."""
    factor = product._raw_saved_other.data if product.next_functions[1][0] is None else None
    is_number = torch.is_tensor(factor) and (factor.ndim, factor.dtype) == (0, torch.float32)
    return factor if is_number else None
