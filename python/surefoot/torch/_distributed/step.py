"""One action across ranks: shows the engine plain tensors in place of each sharded parameter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from surefoot import _native
from surefoot.torch._distributed.assignment import Assignment, Place
from surefoot.torch._distributed.consensus import Consensus
from surefoot.torch._distributed.exchange import Exchange, OwnedTensor, Transfer
from surefoot.torch._distributed.layout import local
from surefoot.torch._engine import NativeGroup, interrupted_on_error

if TYPE_CHECKING:
    from surefoot._native import _Action, _Placement


@dataclass
class _StandIn:
    """What the engine gets for one parameter: its shard, all of it, or nothing."""

    place: Place
    weight: Tensor
    grad: Tensor | None
    placement: _Placement | None
    # A copy of the parameter's state, with plain tensors. `None` if the action does not concern it.
    entry: dict[str, Any] | None

    def commit(self, group: NativeGroup) -> None:
        """Brings the parameter's state up to date with the stand-in's."""
        if not self.entry:
            return
        place, old = self.place, group.state.get(self.place.param, {})
        # Slots were updated in place, so a `DTensor` that wraps one stays.
        entry = {
            name: old[name] if _wraps(old.get(name), it) else it for name, it in self.entry.items()
        }
        if new := {name for name, it in entry.items() if _is_new(it, old.get(name))}:
            self._complete(entry, new, group)
        group.state[place.param] = old
        old.clear()
        old.update(entry)

    def _complete(self, entry: dict[str, Any], new: set[str], group: NativeGroup) -> None:
        """Gives an entry the same keys on every rank, and makes `DTensor`s of its new shards."""
        place, plain = self.place, {*group.method.counters}
        slots = _native.slots(group.method, group.options, place.name, place.param, entry)
        for slot in slots:
            is_owned = place.owner is not None and not (slot.is_of_weight and place.gets_direction)
            if place.owner is not None and slot.name not in entry:
                shape = (0,) if is_owned else self.weight.shape
                entry[slot.name] = self.weight.new_zeros(shape, dtype=slot.dtype)
                new.add(slot.name)
            if is_owned or slot.is_replicated:
                plain.add(slot.name)
        if place.owner is not None and not place.gets_direction:
            return
        for name, value in entry.items():
            if place.layout and isinstance(value, Tensor) and name in new and name not in plain:
                whole = next((it.shape for it in slots if it.name == name), place.layout.shape)
                entry[name] = place.layout.with_shape(whole).wrap(value)


def _wraps(old: object, value: object) -> bool:
    return isinstance(old, DTensor) and local(old) is value


def _is_new(value: object, old: object) -> bool:
    """Whether a step has added it, or has put it in the place of a shard of another width."""
    return old is None or (isinstance(old, DTensor) and value is not old)


class DistributedStep:
    """One action of one or more optimizers. Each assignment's key is the prefix of its names."""

    def __init__(
        self,
        engine: _native.Engine,
        assignments: dict[str, Assignment],
        action: _Action,
        guarded: list[dict[str, Any]],
    ) -> None:
        self._engine, self._action, self._guarded = engine, action, guarded
        self._places = (place for it in assignments.values() for place in it.places)
        needs_consensus = bool(guarded) or any(it.needs_consensus for it in assignments.values())
        needs_consensus |= engine.is_monitoring
        needs_consensus = action.startswith("hessian") or (action == "step" and needs_consensus)
        self._consensus = Consensus(assignments, engine) if needs_consensus else None
        self._leader = next(it for it in assignments.values() if not it.is_local)
        self._stand_ins: list[tuple[NativeGroup, _StandIn]] = []
        self._grads: list[tuple[str, Place, Tensor]] = []
        # What goes to its owner before the step, and what comes back after it.
        self._gathered: list[OwnedTensor] = []
        self._scattered: list[OwnedTensor] = []
        self._replicas: list[tuple[Tensor, int]] = []
        # The shards that get their directions from owners.
        self._finishing: list[NativeGroup] = []

    def run(
        self, outcome: _native.Outcome, groups: list[NativeGroup], lacks_scale: bool, factor: float
    ) -> None:
        """As `Engine.run`. Every rank applies the action, or skips it, or raises."""
        engine, action, consensus = self._engine, self._action, self._consensus
        if consensus is None:
            shown = [*map(self._show, groups)]
            gather, returns = self._transfers()
            gather()
            engine.run(outcome, action, shown, self._guarded, lacks_scale, factor)
            if not outcome.skipped:
                self._finish(outcome, returns)
            return
        try:
            shown = [*map(self._show, groups)]
            gather, returns = self._prepare(consensus, shown, factor)
        except Exception:
            consensus.refuse()
            raise
        agreement = consensus.agree()
        with interrupted_on_error(engine):
            gather()
        # These two follow from what was agreed, so every rank raises them.
        with interrupted_on_error(engine, FloatingPointError, ValueError):
            engine.run(outcome, action, shown, self._guarded, lacks_scale, factor, agreement)
        if not outcome.skipped:
            self._finish(outcome, returns)

    def _finish(self, outcome: _native.Outcome, returns: list[Transfer]) -> None:
        engine, finished = self._engine, _native.Outcome()
        with interrupted_on_error(engine):
            for transfer in returns:
                transfer()
            if self._finishing:
                engine.run(finished, "finish", self._finishing, [], False)
            self._commit()
            if engine.is_monitoring and self._action == "step":
                outcome.monitored = self._joint_norms(outcome, finished)

    def _joint_norms(
        self, stepped: _native.Outcome, finished: _native.Outcome
    ) -> list[tuple[str, tuple[float, float, float]]]:
        """The monitored norms of whole tensors, from those of each rank's parts."""
        place_of = {name: place for name, place, _ in self._grads}
        own = [it for it in stepped.monitored if place_of[it[0]].is_step_counted]
        own += [it for it in finished.monitored if place_of[it[0]].is_counted]
        parts: dict[str, list[tuple[float, float, float]]] = {name: [] for name in place_of}
        for theirs in self._leader.exchange.all_gather_object(own).values():
            for name, norms in theirs:
                parts.setdefault(name, []).append(norms)
        joint = ((name, zip(*each, strict=True)) for name, each in parts.items() if each)
        return [
            (name, (math.hypot(*grad), math.hypot(*weight), math.hypot(*update)))
            for name, (grad, weight, update) in joint
        ]

    def _show(self, group: NativeGroup) -> NativeGroup:
        """The group with stand-ins for its parameters."""
        stand_ins, finishing = [], list[_StandIn]()
        # An optimizer may have cut its groups into parts, but keeps their order.
        for index, place in enumerate(islice(self._places, len(group.options["params"]))):
            grad = place.param.grad if group.grads is None else group.grads[index]
            grad = None if self._action in ("eval", "train") else _own_part(place, grad)
            saved = group.state.get(place.param) or {}
            entry = {k: local(v) if isinstance(v, Tensor) else v for k, v in saved.items()}
            own = _StandIn(
                place,
                local(place.param),
                grad,
                self._shard(place),
                entry if saved or grad is not None else None,
            )
            if grad is not None:
                self._grads.append((group.prefix + place.name, place, grad))
            stand_ins.append(
                own if place.owner is None else self._at_owner(own, place.owner, finishing)
            )
            self._stand_ins.append((group, own))
        if finishing:
            self._finishing.append(_with_stand_ins(group, finishing))
        return _with_stand_ins(group, stand_ins)

    def _shard(self, place: Place) -> _Placement | None:
        layout, consensus = place.layout, self._consensus
        if layout is None or not place.is_cut:
            return None
        peers = consensus.peers(layout) if consensus and place.sharding == "all_reduce" else 0
        return layout.shape, [part.start for part in layout.own_box], peers, place.cuts_blocks

    def _at_owner(self, own: _StandIn, owner: int, finishing: list[_StandIn]) -> _StandIn:
        """The whole tensors on their owner. Empty ones elsewhere keep the counters in step."""
        place, weight, grad, layout = own.place, own.weight, own.grad, own.place.layout
        is_swap = self._action in ("eval", "train")
        if is_swap and place.gets_direction:
            # Each shard keeps its own part of the average.
            return own
        dtype = (
            torch.promote_types(weight.dtype, torch.float32)
            if place.gets_direction
            else weight.dtype
        )
        whole = _StandIn(place, weight.new_empty(0), None, place.gets_direction, own.entry)
        if grad is not None and self._action == "allocate":
            whole.weight, whole.grad = (
                weight.new_empty(place.kept_shape(place.param.shape), dtype=dtype),
                grad,
            )
        if not (self._is_swapped(own) if is_swap else grad is not None and self._action == "step"):
            return whole
        exchange = self._leader.exchange
        if layout is None:
            self._replicas.append((weight, owner))
            if owner == exchange.rank:
                return own
        whole.weight = _buffer(
            exchange, place, "weight", place.kept_shape(place.param.shape), dtype
        )
        if grad is not None:
            whole.grad = _buffer(exchange, place, "gradient", whole.weight.shape, grad.dtype)
        if layout is None:
            return whole
        if grad is not None and whole.grad is not None:
            self._gathered.append(OwnedTensor(layout, grad, owner, whole.grad))
        if place.gets_direction:
            direction = _buffer(exchange, place, "direction", weight.shape, dtype)
            finishing.append(_StandIn(place, weight, direction, own.placement, own.entry))
            self._scattered.append(OwnedTensor(layout, direction, owner, whole.weight))
        else:
            self._gathered.append(moved := OwnedTensor(layout, weight, owner, whole.weight))
            self._scattered.append(moved)
        return whole

    def _is_swapped(self, own: _StandIn) -> bool:
        entry = own.entry or {}
        return "average" in entry and bool(entry.get("evaluating")) == (self._action == "train")

    def _transfers(self) -> tuple[Transfer, list[Transfer]]:
        """Those to the owners and those from them."""
        if not (self._gathered or self._replicas):
            return (lambda: None), []
        exchange = self._leader.exchange
        returns = [exchange.scattering(self._scattered), exchange.broadcasting(self._replicas)]
        return exchange.gathering(self._gathered), returns

    def _prepare(
        self, consensus: Consensus, shown: list[NativeGroup], factor: float
    ) -> tuple[Transfer, list[Transfer]]:
        """Does whatever can fail on one rank alone."""
        transfers = self._transfers()
        if self._finishing:
            self._engine.rehearse("finish", self._finishing, factor)
        self._engine.rehearse(self._action, shown, factor)
        consensus.declare(name for name, _, _ in self._grads)
        # Even without a guard, so that all ranks give up together on gradients that stay bad.
        is_scaled = self._guarded and self._action != "hessian"
        consensus.measure(
            [(name, grad) for name, place, grad in self._grads if place.is_counted],
            [(name, grad) for name, place, grad in self._grads if not place.is_counted],
            self._guarded[0]["guard_counters"]["loss_scale"] if is_scaled else 1.0,
        )
        return transfers

    def _commit(self) -> None:
        for group, stand_in in self._stand_ins:
            stand_in.commit(group)
        if self._action == "step":
            torch.autograd.graph.increment_version([place.param for _, place, _ in self._grads])


def _with_stand_ins(group: NativeGroup, stand_ins: list[_StandIn]) -> NativeGroup:
    members = {
        "params": [it.weight for it in stand_ins],
        "param_names": [it.place.name for it in stand_ins],
    }
    return group._replace(
        options=group.options | members,
        state={it.weight: it.entry for it in stand_ins if it.entry is not None},
        grads=[it.grad for it in stand_ins],
        placements=[it.placement for it in stand_ins],
    )


def _buffer(
    exchange: Exchange, place: Place, part: str, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    device = local(place.param).device
    room = exchange.scratch((id(place), part), shape.numel() * dtype.itemsize, device)
    return room.view(dtype).view(shape)


def _own_part(place: Place, grad: Tensor | None) -> Tensor | None:
    """The elements of a gradient that go with this rank's part of its parameter."""
    layout = place.layout
    if grad is None or layout is None:
        return grad
    if not isinstance(grad, DTensor):
        raise TypeError(f"{place.label}: it is a DTensor, but its gradient is not")
    if (grad.placements, grad.device_mesh) != (layout.placements, layout.mesh):
        # As under sequence parallelism, where each rank holds a partial sum.
        grad = grad.redistribute(layout.mesh, layout.placements)
    return local(grad)
