"""Moves many tensors between their shards and their owners, in one collective."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from surefoot.torch._distributed.spread import Spread

# Each piece starts at a multiple of this, so that its bytes can be viewed as any dtype.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Held:
    """A tensor that is spread over ranks, and that one of them also has a whole copy of."""

    spread: Spread
    part: Tensor
    owner: int
    # Of use only on the owner.
    whole: Tensor


class Exchange:
    """The collectives of one process group. Ranks are global ones."""

    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank = distributed.get_rank()
        self.ranks: list[int] = distributed.get_process_group_ranks(group)
        self._kept: dict[object, Tensor] = {}

    def scratch(self, purpose: object, size: int, device: torch.device) -> Tensor:
        """Bytes that are good until the next call with this purpose.

        A GPU's allocator lends them to the backward pass in between. The CPU's would return them to
        the system, and faulting them in again takes longer than sending them.
        """
        kept = self._kept.get(purpose)
        if kept is None or len(kept) < size or kept.device != device:
            kept = torch.empty(size, dtype=torch.uint8, device=device)
            if device.type == "cpu":
                self._kept[purpose] = kept
        return kept[:size]

    def gather(self, tensors: Sequence[Held]) -> None:
        """Fills each whole tensor, from the copy that its owner has a part of."""
        parts, boxes = self._pieces(tensors, from_every_copy=False)
        self._all_to_all(parts, boxes)

    def scatter(self, tensors: Sequence[Held]) -> None:
        """Fills every part from its whole tensor."""
        parts, boxes = self._pieces(tensors, from_every_copy=True)
        self._all_to_all(boxes, parts)

    @torch.no_grad()
    def broadcast(self, replicas: Sequence[tuple[Tensor, int]]) -> None:
        """Copies each tensor from its owner. One owner at a time keeps the buffer small."""
        for owner in sorted({owner for _, owner in replicas}):
            tensors = [tensor for tensor, its_owner in replicas if its_owner == owner]
            buffer, views = self._buffer("out", tensors)
            if owner == self.rank:
                _copy(views, tensors)
            distributed.broadcast(buffer, owner, self.group)
            if owner != self.rank:
                _copy(tensors, views)

    def _pieces(
        self, tensors: Sequence[Held], from_every_copy: bool
    ) -> tuple[dict[int, list[Tensor]], dict[int, list[Tensor]]]:
        """This rank's parts, by owner, and the boxes of its whole tensors, by the rank of each."""
        parts: dict[int, list[Tensor]] = {rank: [] for rank in self.ranks}
        boxes: dict[int, list[Tensor]] = {rank: [] for rank in self.ranks}
        for held in tensors:
            spread, owner = held.spread, held.owner
            for rank in spread.ranks if owner == self.rank else [self.rank]:
                if from_every_copy or spread.copy_on(rank) == spread.copy_on(owner):
                    if rank == self.rank:
                        parts[owner].append(held.part)
                    if owner == self.rank:
                        boxes[rank].append(held.whole.detach()[spread.boxes[rank]])
        return parts, boxes

    @torch.no_grad()
    def _all_to_all(self, sent: dict[int, list[Tensor]], filled: dict[int, list[Tensor]]) -> None:
        _copy(filled[self.rank], sent[self.rank])
        sent[self.rank], filled[self.rank] = [], []
        sources, targets = ([it for row in by.values() for it in row] for by in (sent, filled))
        outgoing, packed = self._buffer("out", sources)
        incoming, arrived = self._buffer("in", targets)
        _copy(packed, sources)
        ins, outs = ([sum(map(_room, row)) for row in by.values()] for by in (filled, sent))
        distributed.all_to_all_single(incoming, outgoing, ins, outs, self.group)
        _copy(targets, arrived)

    def _buffer(self, purpose: str, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Bytes with room for the tensors, and a view like each of them."""
        rooms = [_room(tensor) for tensor in tensors]
        buffer = self.scratch(purpose, sum(rooms), self.device)
        pieces = zip(buffer.split_with_sizes(rooms), tensors, strict=True)
        return buffer, [it.view(like.dtype)[: like.numel()].view(like.shape) for it, like in pieces]


def _room(tensor: Tensor) -> int:
    return -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT


def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
