"""Turns state into what `torch.distributed.checkpoint` can save and reshard, and back.

State that one rank owns is handed out in even slices, so a checkpoint knows nothing of owners.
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
            if isinstance(whole, Tensor):
                spread = plan.spread_for_saving(place).reshaped(shapes.get(name, place.param.shape))
                part = whole.new_empty(lengths(spread.own_box))
                moves.append(Held(spread, part, place.owner, whole))
                entry[name] = spread.wrap(part)
    if moves:
        plan.exchange.scatter(moves)
    return entries


def take_in(plan: Plan, slots: list[SavedSlot]) -> list[Tensor]:
    """Copies saved slots, whole or spread in any way, to where the plan keeps them."""
    place_of = {place.param: place for place in plan.places}
    copies, moves = [], []
    for slot in slots:
        place, value = place_of[slot.param], slot.value.detach()
        if place.owner is not None:
            is_owner = place.owner == distributed.get_rank()
            copy = _empty(slot, value.shape if is_owner else [0] * max(slot.param.ndim, 1))
            if isinstance(value, DTensor):
                spread = Spread.of(value, place.label)
                moves.append(Held(spread, local(value).to(slot.dtype), place.owner, copy))
            elif is_owner:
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
        plan.exchange.gather(moves)
    return copies


def _empty(slot: SavedSlot, shape: torch.Size | list[int]) -> Tensor:
    return local(slot.param).new_empty(shape, dtype=slot.dtype)
