"""Turns state into what `torch.distributed.checkpoint` can save and reshard, and back.

A checkpoint knows nothing of owners. What one rank owns of a `DTensor` is handed out in even
slices. Replicas each get all of it, since it is usual to save only the first rank's state dict.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from surefoot import _native
from surefoot.torch._distributed.exchange import Held
from surefoot.torch._distributed.plan import Plan
from surefoot.torch._distributed.spread import Spread, lengths, local

if TYPE_CHECKING:
    from surefoot.torch._load import SavedSlot
    from surefoot.torch._optimizer import Optimizer


def spread_out(optimizer: Optimizer, plan: Plan) -> dict[int, dict[str, Any]]:
    """The state of each parameter that has an owner, by position. It is a collective."""
    entries, moves = {}, []
    groups = zip(optimizer.param_groups, plan.groups, strict=True)
    members = [(optimizer._options(group), place) for group, places in groups for place in places]
    for position, (options, place) in enumerate(members):
        entry = optimizer.state.get(place.param)
        if place.owner is None or not entry:
            continue
        slots = _native.slots(optimizer._method, options, place.name, place.param, entry)
        shapes = {name: torch.Size(shape) for name, shape, _, _ in slots}
        entries[position] = entry = dict(entry)
        for name, whole in sorted(entry.items()):
            if not isinstance(whole, Tensor):
                continue
            shape = shapes.get(name, place.param.shape)
            if place.spread is None:
                copy = whole if whole.shape == shape else whole.new_empty(shape)
                plan.exchange.broadcasting([(copy, place.owner)])()
                # The device may have room for no more than its own share.
                entry[name] = copy.cpu()
            else:
                spread = place.spread.reshaped(shape)
                part = whole.new_empty(lengths(spread.own_box))
                moves.append(Held(spread, part, place.owner, whole))
                entry[name] = spread.wrap(part)
    if moves:
        plan.exchange.scattering(moves)()
    return entries


def take_in(plan: Plan, slots: list[SavedSlot]) -> list[Tensor]:
    """Copies saved slots, whole or spread in any way, to where the plan keeps them."""
    place_of = {place.param: place for place in plan.places}
    copies, moves = [], []
    for slot in slots:
        place, value = place_of[slot.entry.param], slot.value.detach()
        if isinstance(slot.value, DTensor) and not _is_this_ranks(slot.value):
            raise ValueError(
                f'{place.label}: its saved state "{slot.name}" is another rank\'s shard'
            )
        if place.owner is not None:
            copy = _empty(slot, place.kept_shape(value.shape))
            if isinstance(value, DTensor):
                spread = Spread.of(value, place.label)
                moves.append(Held(spread, local(value).to(slot.dtype), place.owner, copy))
            elif place.owner == distributed.get_rank():
                copy.copy_(value)
        elif place.spread is not None and not slot.is_replicated:
            spread = place.spread
            if isinstance(value, DTensor):
                value = local(value.redistribute(spread.mesh, spread.placements))
            else:
                value = value[spread.own_box]
            copy = spread.wrap(_empty(slot, value.shape).copy_(value))
        else:
            value = value.full_tensor() if isinstance(value, DTensor) else value
            copy = _empty(slot, value.shape).copy_(value)
        copies.append(copy)
    if moves:
        plan.exchange.gathering(moves)()
    return copies


def _is_this_ranks(tensor: DTensor) -> bool:
    """A mesh that was pickled remembers the coordinates of the rank that saved it."""
    mesh = tensor.device_mesh
    at = mesh.get_coordinate()
    return at is not None and int(mesh.mesh[tuple(at)]) == distributed.get_rank()


def _empty(slot: SavedSlot, shape: torch.Size) -> Tensor:
    return local(slot.entry.param).new_empty(shape, dtype=slot.dtype)
