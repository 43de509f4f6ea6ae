"""One action across ranks: shows the engine plain tensors in place of each spread parameter."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from surefoot import _native
from surefoot.torch._distributed.conference import Conference
from surefoot.torch._distributed.exchange import Exchange, Held, Transfer
from surefoot.torch._distributed.plan import Place, Plan
from surefoot.torch._distributed.spread import local
from surefoot.torch._engine import NativeGroup, writing_state

if TYPE_CHECKING:
    from surefoot._native import _Action, _Shard


@dataclass
class _StandIn:
    """What the engine updates for one parameter: its shard, all of it, or nothing."""

    place: Place
    group: NativeGroup
    weight: Tensor
    entry: dict[str, Any]

    def commit(self) -> None:
        """Brings the parameter's state up to date with the stand-in's."""
        place, group = self.place, self.group
        old = group.state.get(place.param, {})
        # Slots were updated in place, so a `DTensor` that wraps one stays.
        entry = {
            name: old.get(name, value) if isinstance(value, Tensor) else value
            for name, value in self.entry.items()
        }
        if not entry:
            return
        if new := [name for name in entry if name not in old]:
            slots = _native.slots(group.method, group.options, place.name, place.param, entry)
            if place.owner is not None:
                # Distributed checkpoints expect the same keys on every rank.
                for name, _, dtype, _ in slots:
                    entry.setdefault(name, self.weight.new_empty(0, dtype=dtype))
            elif place.spread is not None:
                replicated = {name for name, _, _, is_replicated in slots if is_replicated}
                for name in new:
                    if isinstance(entry[name], Tensor) and name not in replicated:
                        entry[name] = place.spread.wrap(entry[name])
        group.state[place.param] = old
        old.clear()
        old.update(entry)


class Step:
    """One action of one or more optimizers, whose plans are keyed by the prefix of their names."""

    def __init__(
        self,
        engine: _native.Engine,
        plans: dict[str, Plan],
        action: _Action,
        guarded: list[dict[str, Any]],
    ) -> None:
        self._engine, self._plans, self._action, self._guarded = engine, plans, action, guarded
        confers = bool(guarded) or any(plan.confers for plan in plans.values())
        confers = action.startswith("hessian") or (action == "step" and confers)
        self._conference = Conference(plans, engine) if confers else None
        self._stand_ins: list[_StandIn] = []
        self._grads: list[tuple[str, Place, Tensor]] = []
        self._weights: list[Held] = []
        self._gathered_grads: list[Held] = []
        self._replicas: list[tuple[Tensor, int]] = []
        self._returns: list[Transfer] = []

    def run(
        self, outcome: _native.Outcome, groups: list[NativeGroup], unscaled: bool, factor: float
    ) -> None:
        """As `Engine.run`. Every rank applies the action, or skips it, or raises."""
        conference = self._conference
        try:
            # An optimizer may have cut its groups into parts, but keeps their order.
            places = (place for plan in self._plans.values() for place in plan.places)
            shown = [self._show(it, [*islice(places, len(it.options["params"]))]) for it in groups]
            if conference is not None:
                self._prepare(conference)
            self._engine.run(
                outcome, self._action, shown, self._guarded, unscaled, factor, conference
            )
        except Exception:
            if conference is not None:
                conference.refuse()
            raise
        finally:
            if conference is not None and conference.has_failed:
                self._engine.interrupted = True
        if not outcome.skipped:
            # Whatever cuts this short leaves the ranks at different steps.
            with writing_state(self._engine):
                self._finish()

    def _show(self, group: NativeGroup, places: list[Place]) -> NativeGroup:
        weights, grads, shards, entries = [], [], [], dict[Tensor, Any]()
        for index, place in enumerate(places):
            grad = place.param.grad if group.grads is None else group.grads[index]
            grad = None if self._action in ("eval", "train") else _own_part(place, grad)
            if grad is not None:
                self._grads.append((group.prefix + place.name, place, grad))
            weight = local(place.param)
            if place.owner is not None:
                weight, grad = self._at_owner(place, weight, grad)
            saved = group.state.get(place.param)
            entry = {k: local(v) if isinstance(v, Tensor) else v for k, v in (saved or {}).items()}
            if saved or grad is not None:
                entries[weight] = entry
                self._stand_ins.append(_StandIn(place, group, weight, entry))
            weights.append(weight)
            grads.append(grad)
            shards.append(self._shard(place))
        names = [place.name for place in places]
        options = group.options | {"params": weights, "param_names": names}
        return group._replace(options=options, state=entries, grads=grads, shards=shards)

    def _shard(self, place: Place) -> _Shard | None:
        spread, conference = place.spread, self._conference
        if spread is None or not place.is_cut or place.owner is not None:
            return None
        peers = conference.peers(spread) if conference and place.reach == "sums" else 0
        return spread.shape, [part.start for part in spread.own_box], peers

    def _at_owner(
        self, place: Place, weight: Tensor, grad: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The whole tensors on their owner. Empty ones elsewhere keep the counters in step."""
        spread, owner, conference = place.spread, place.owner, self._conference
        if grad is not None and self._action == "allocate":
            return weight.new_empty(place.kept_shape(place.param.shape)), grad
        if grad is None or self._action != "step" or owner is None or conference is None:
            return weight.new_empty(0), None
        exchange = conference.exchange
        if spread is None:
            self._replicas.append((weight, owner))
            if owner == exchange.rank:
                return weight, grad
        whole_weight = _whole(exchange, place, "weight", weight.dtype)
        whole_grad = _whole(exchange, place, "gradient", grad.dtype)
        if spread is not None:
            self._weights.append(Held(spread, weight, owner, whole_weight))
            self._gathered_grads.append(Held(spread, grad, owner, whole_grad))
        return whole_weight, whole_grad

    def _prepare(self, conference: Conference) -> None:
        exchange = conference.exchange
        conference.declare(name for name, _, _ in self._grads)
        if self._weights:
            conference.gather = exchange.gathering(self._weights + self._gathered_grads)
            self._returns.append(exchange.scattering(self._weights))
        if self._replicas:
            self._returns.append(exchange.broadcasting(self._replicas))
        # Even without a guard, so that all ranks give up together on gradients that stay bad.
        is_scaled = self._guarded and self._action != "hessian"
        conference.measure(
            [(name, grad) for name, place, grad in self._grads if place.is_counted],
            [(name, grad) for name, place, grad in self._grads if not place.is_counted],
            self._guarded[0]["guard_counters"]["loss_scale"] if is_scaled else 1.0,
        )

    def _finish(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.commit()
        for transfer in self._returns:
            transfer()
        if self._action == "step":
            torch.autograd.graph.increment_version([place.param for _, place, _ in self._grads])


def _whole(exchange: Exchange, place: Place, part: str, dtype: torch.dtype) -> Tensor:
    shape, device = place.kept_shape(place.param.shape), local(place.param).device
    room = exchange.scratch((id(place), part), shape.numel() * dtype.itemsize, device)
    return room.view(dtype).view(shape)


def _own_part(place: Place, grad: Tensor | None) -> Tensor | None:
    """The elements of a gradient that go with this rank's part of its parameter."""
    spread = place.spread
    if grad is None or spread is None:
        return grad
    if not isinstance(grad, DTensor):
        raise TypeError(f"{place.label}: it is a DTensor, but its gradient is not")
    if (grad.placements, grad.device_mesh) != (spread.placements, spread.mesh):
        # As under sequence parallelism, where each rank holds a partial sum.
        grad = grad.redistribute(spread.mesh, spread.placements)
    return local(grad)
