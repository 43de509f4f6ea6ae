"""Turns state into what `torch.distributed.checkpoint` can save and reshard, and back.

A checkpoint knows nothing of owners. What one rank owns of a `DTensor` is handed out in even
slices. Replicas each get all of it, since it is usual to save only the first rank's state dict.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from surefoot import _native
from surefoot.torch._base import Base
from surefoot.torch._distributed.assignment import Assignment
from surefoot.torch._distributed.exchange import OwnedTensor, Transfer
from surefoot.torch._distributed.layout import ShardLayout, lengths, local
from surefoot.torch._saved import Agree, SavedEntry, SavedSlot


def export_owned(optimizer: Base, assignment: Assignment) -> dict[int, dict[str, Any]]:
    """The state of each parameter that has an owner, by position. It is a collective."""
    entries, moves = {}, []
    groups = zip(optimizer.param_groups, assignment.groups, strict=True)
    members = [(optimizer._options(group), place) for group, places in groups for place in places]
    for position, (options, place) in enumerate(members):
        entry = optimizer.state.get(place.param)
        if place.owner is None or not entry:
            continue
        options = SavedEntry(place.param, place.name, options, entry).at_saved_width().options
        slots = _native.slots(optimizer._method, options, place.name, place.param, entry)
        shapes = {slot.name: torch.Size(slot.shape) for slot in slots}
        entries[position] = entry = dict(entry)
        for name, whole in sorted(entry.items()):
            is_counter = name in optimizer._method.counters
            if is_counter or not isinstance(whole, Tensor) or isinstance(whole, DTensor):
                continue
            shape = shapes.get(name, place.param.shape)
            if place.layout is None:
                copy = whole if whole.shape == shape else whole.new_empty(shape)
                assignment.exchange.broadcasting([(copy, place.owner)])()
                # The device may have room for no more than its own share.
                entry[name] = copy.cpu()
            else:
                layout = place.layout.reshaped(shape)
                part = whole.new_empty(lengths(layout.own_box))
                moves.append(OwnedTensor(layout, part, place.owner, whole))
                entry[name] = layout.wrap(part)
    if moves:
        if not assignment.partitioned:
            # A template has state that no step has made, so no call may have reached all ranks yet.
            _ = assignment.names_by_rank
        assignment.exchange.scattering(moves)()
    return entries


@contextmanager
def agreed_load(assignment: Assignment) -> Iterator[Agree]:
    """Has all ranks load, or all raise, by one collective. A rank joins that by agreeing, which it
    must do before it sends or changes anything, or else by raising."""
    exchange, has_voted = assignment.exchange, False

    def vote(own: int | None) -> dict[int, int | None]:
        nonlocal has_voted
        has_voted = True
        return exchange.all_gather_object(own)

    def agree(slots: list[SavedSlot]) -> None:
        # Ranks that differ in this would wait for transfers that the others never make, or drift.
        outline = [
            (it.entry.name, it.name, isinstance(it.value, DTensor), _step(it)) for it in slots
        ]
        votes = vote(0 if assignment.partitioned else zlib.crc32(repr(outline).encode()))
        if refusing := [rank for rank, theirs in votes.items() if theirs is None]:
            raise RuntimeError(f"the load was refused on the ranks {refusing}, which say why")
        first = exchange.ranks[0]
        if other := [rank for rank, theirs in votes.items() if theirs != votes[first]]:
            raise ValueError(f"ranks {first} and {other[0]} were given different state")

    try:
        yield agree
    except Exception:
        if not has_voted:
            # The cause matters more than a broken connection.
            with suppress(RuntimeError):
                vote(None)
        raise


def _step(slot: SavedSlot) -> int:
    return int(slot.entry.values.get("step", 0))


def import_slots(
    assignment: Assignment, slots: list[SavedSlot]
) -> tuple[list[Tensor], list[Transfer]]:
    """Copies saved slots, whole or sharded in any way, to where the assignment keeps them.

    What must come from other ranks is left to the transfers, so this rank can still refuse alone.
    """
    place_of = {place.param: place for place in assignment.places}
    copies, moves, transfers = [], [], list[Transfer]()
    for slot in slots:
        place, value = place_of[slot.entry.param], slot.value.detach()
        if isinstance(slot.value, DTensor) and not _is_this_ranks(slot.value):
            raise ValueError(
                f'{place.label}: its saved state "{slot.name}" is another rank\'s shard'
            )
        if place.owner is not None and not (slot.is_of_weight and place.gets_direction):
            copy = _empty(slot, place.kept_shape(value.shape))
            if isinstance(value, DTensor):
                layout = ShardLayout.of(value, place.label)
                moves.append(OwnedTensor(layout, local(value).to(slot.dtype), place.owner, copy))
            elif place.owner == distributed.get_rank():
                copy.copy_(value)
        else:
            layout_of_slot = place.layout and place.layout.with_shape(value.shape)
            target = None if slot.is_replicated else layout_of_slot
            part = _empty(slot, value.shape if target is None else lengths(target.own_box))
            if isinstance(value, DTensor):
                transfers.append(partial(_redistribute, value, target, part))
            else:
                part.copy_(value if target is None else value[target.own_box])
            copy = part if target is None else target.wrap(part)
        copies.append(copy)
    if moves:
        transfers.append(assignment.exchange.gathering(moves))
    return copies, transfers


def _redistribute(value: DTensor, target: ShardLayout | None, part: Tensor) -> None:
    if target is None:
        part.copy_(value.full_tensor())
    else:
        part.copy_(local(value.redistribute(target.mesh, target.placements)))


def _is_this_ranks(tensor: DTensor) -> bool:
    """A mesh that was pickled remembers the coordinates of the rank that saved it."""
    mesh = tensor.device_mesh
    at = mesh.get_coordinate()
    return at is not None and int(mesh.mesh[tuple(at)]) == distributed.get_rank()


def _empty(slot: SavedSlot, shape: tuple[int, ...]) -> Tensor:
    return local(slot.entry.param).new_empty(shape, dtype=slot.dtype)
