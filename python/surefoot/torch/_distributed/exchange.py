"""Moves many tensors between their shards and their owners, with one message for each peer.

A transfer gets its memory when it is made, so that running out is found before a step writes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from surefoot.torch._distributed.layout import ShardLayout

Transfer = Callable[[], None]
_Value = TypeVar("_Value")
_ByRank = dict[int, list[Tensor]]

# Each piece starts at a multiple of this, so that its bytes can be viewed as any dtype.
_ALIGNMENT = 8


@dataclass(frozen=True)
class OwnedTensor:
    """A tensor that is spread over ranks, and that one of them also has a whole copy of."""

    layout: ShardLayout
    part: Tensor
    owner: int
    # Of use only on the owner.
    whole: Tensor


class Exchange:
    """The transfers of one process group. Ranks are global ones."""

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

    def all_gather_object(self, own: _Value) -> dict[int, _Value]:
        """Each rank's value. It is pickled, so this is not for every step."""
        everyone: list[Any] = [None] * len(self.ranks)
        # NCCL sends objects from the current GPU, which is the first unless the program has set it.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            distributed.all_gather_object(everyone, own, self.group)
        return dict(zip(self.ranks, everyone, strict=True))

    def gathering(self, tensors: Sequence[OwnedTensor]) -> Transfer:
        """Will fill each whole tensor, from the copy that its owner has a part of."""
        parts, boxes = self._pieces(tensors, from_every_copy=False)
        return self._transfer("gather", parts, boxes)

    def scattering(self, tensors: Sequence[OwnedTensor]) -> Transfer:
        """Will fill every part from its whole tensor."""
        parts, boxes = self._pieces(tensors, from_every_copy=True)
        return self._transfer("scatter", boxes, parts)

    def broadcasting(self, replicas: Sequence[tuple[Tensor, int]]) -> Transfer:
        """Will copy each tensor from its owner. One owner at a time keeps the buffer small."""
        owned: _ByRank = defaultdict(list)
        for tensor, owner in replicas:
            owned[owner].append(tensor.detach())
        buffer = self.scratch("broadcast", max(map(_room, owned.values()), default=0), self.device)

        def transfer() -> None:
            for owner, tensors in sorted(owned.items()):
                if owner == self.rank:
                    _copy(_views(buffer, tensors), tensors)
                distributed.broadcast(buffer[: _room(tensors)], owner, self.group)
                if owner != self.rank:
                    _copy(tensors, _views(buffer, tensors))

        return transfer

    def _pieces(
        self, tensors: Sequence[OwnedTensor], from_every_copy: bool
    ) -> tuple[_ByRank, _ByRank]:
        """This rank's parts, by owner, and the boxes of its whole tensors, by the rank of each."""
        parts: _ByRank = defaultdict(list)
        boxes: _ByRank = defaultdict(list)
        for owned in tensors:
            layout, owner = owned.layout, owned.owner
            for rank in layout.ranks if owner == self.rank else [self.rank]:
                if from_every_copy or layout.copy_on(rank) == layout.copy_on(owner):
                    if rank == self.rank:
                        parts[owner].append(owned.part.detach())
                    if owner == self.rank:
                        boxes[rank].append(owned.whole.detach()[layout.boxes[rank]])
        return parts, boxes

    def _transfer(self, purpose: str, sent: _ByRank, filled: _ByRank) -> Transfer:
        """Unlike `all_to_all`, this concerns only the ranks that have something for each other.

        NCCL connects a group on its first call, which all ranks must make, so this cannot be that.
        """
        own_sources, own_targets = sent.pop(self.rank, []), filled.pop(self.rank, [])

        def messages(way: str, pieces: _ByRank) -> dict[int, Tensor]:
            sizes = {rank: _room(tensors) for rank, tensors in sorted(pieces.items())}
            buffer = self.scratch((purpose, way), sum(sizes.values()), self.device)
            parts = zip(sizes, buffer.split_with_sizes(list(sizes.values())), strict=True)
            return {rank: message for rank, message in parts if len(message)}

        outgoing, incoming = messages("out", sent), messages("in", filled)

        def transfer() -> None:
            for rank, message in outgoing.items():
                _copy(_views(message, sent[rank]), sent[rank])
            operations = [
                distributed.P2POp(operation, message, rank, self.group)
                for operation, way in ((distributed.irecv, incoming), (distributed.isend, outgoing))
                for rank, message in way.items()
            ]
            requests = distributed.batch_isend_irecv(operations) if operations else []
            _copy(own_targets, own_sources)
            for request in requests:
                request.wait()
            for rank, message in incoming.items():
                _copy(filled[rank], _views(message, filled[rank]))

        return transfer


def _room(tensors: Iterable[Tensor]) -> int:
    return sum(-(-it.numel() * it.itemsize // _ALIGNMENT) * _ALIGNMENT for it in tensors)


def _views(buffer: Tensor, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    """The places of tensors in a buffer of bytes."""
    for tensor in tensors:
        yield buffer[: tensor.numel() * tensor.itemsize].view(tensor.dtype).view(tensor.shape)
        buffer = buffer[_room([tensor]) :]


def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def collective_device(group: distributed.ProcessGroup, devices: list[torch.device]) -> torch.device:
    """Where a group's messages must be. The parameters' `devices` may include an offloading CPU."""
    gpus = [device for device in devices if device.type == "cuda"]
    # Gloo takes a GPU's tensors only for some calls.
    if "nccl" not in distributed.get_backend_config(group):
        return torch.device("cpu")
    return group.bound_device_id or (
        gpus[0] if gpus else torch.device("cuda", torch.cuda.current_device())
    )
