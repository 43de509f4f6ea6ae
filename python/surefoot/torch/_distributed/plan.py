"""Decides where each parameter is updated, and whose copy of its gradient counts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from surefoot.torch._distributed.exchange import Exchange
from surefoot.torch._distributed.spread import Spread, local

if TYPE_CHECKING:
    from surefoot._native import _Reach
    from surefoot.torch._optimizer import Optimizer


@dataclass
class Place:
    """Where one parameter lives."""

    param: Tensor
    name: str
    reach: _Reach
    flops: float
    # `None` for a plain tensor.
    spread: Spread | None
    # The one rank that updates it and keeps its state, if there is only one.
    owner: int | None = None
    # Whether this rank's elements go into the job's norm.
    is_counted: bool = True

    @property
    def label(self) -> str:
        return f'parameter "{self.name}"'

    @property
    def is_cut(self) -> bool:
        return self.spread is not None and bool(self.spread.cuts)


class Plan:
    """The places of an optimizer's parameters. Every rank works out the same without talking."""

    def __init__(self, optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
        self._job, self._engine = optimizer._job, optimizer._engine
        self.partitioned = self._job.partitioned
        self.groups: list[list[Place]] = []
        for group in groups:
            params, first = group["params"], sum(map(len, self.groups))
            names = self._job.names(group, first)
            reaches = optimizer._method.reach(optimizer._options(group), [p.shape for p in params])
            rows = zip(params, names, reaches, strict=True)
            self.groups.append([_place(param, name, *reach) for param, name, reach in rows])
        self.places = [place for group in self.groups for place in group]
        self._spreads = [place.spread for place in self.places if place.spread is not None]
        self.is_local = not self._spreads and self._job.process_group is None
        if not self.is_local:
            self._choose_owners()
            self._choose_counted()
        self.has_owners = any(place.owner is not None for place in self.places)
        self.has_sums = any(place.reach == "sums" and place.is_cut for place in self.places)

    def fits(self, groups: list[dict[str, Any]]) -> bool:
        """Whether these are still the parameters that it was made for."""
        given = [id(param) for group in groups for param in group["params"]]
        return given == [id(place.param) for place in self.places]

    @cached_property
    def exchange(self) -> Exchange:
        """Reaches all the ranks that step together."""
        group, widest = self._job.process_group, self._widest
        if group is None and len(widest) < distributed.get_world_size():
            raise ValueError(
                f"the parameters lie on the ranks {widest} alone, so pass the ranks that step "
                "together as process_group, and partitioned=True if the others hold other layers"
            )
        if self._spreads:
            device = torch.device(self._spreads[0].mesh.device_type)
        else:
            device = self._job.device or self.places[0].param.device
        exchange = Exchange(group or distributed.distributed_c10d._get_default_group(), device)
        if not set(widest) <= set(exchange.ranks):
            raise ValueError(f"process_group must include the parameters' ranks, {widest}")
        return exchange

    @cached_property
    def names_by_rank(self) -> list[list[str]]:
        """Each rank's parameters. The first use is a collective, which also checks replicas."""
        names = [place.name for place in self.places]
        everyone: list[Any] = [None] * len(self.exchange.ranks)
        own = (names, {} if self.partitioned else self._signatures())
        distributed.all_gather_object(everyone, own, self.exchange.group)
        first: dict[Any, tuple[int, Any]] = {}
        for rank, (_, signatures) in zip(self.exchange.ranks, everyone, strict=True):
            for part, signature in signatures.items():
                other, expected = first.setdefault(part, (rank, signature))
                if signature != expected:
                    raise ValueError(
                        f"ranks {other} and {rank} should be replicas, but their parameters differ;"
                        " if they hold different parts of a model, pass partitioned=True"
                    )
        return [names for names, _ in everyone]

    def spread_for_saving(self, place: Place) -> Spread:
        """The parameter's spread. A plain tensor that has an owner is a replica on every rank."""
        return place.spread or Spread(place.param.shape, self._mesh, (Replicate(),))

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self.exchange.group, self.exchange.device.type)

    @cached_property
    def _widest(self) -> list[int]:
        """The ranks of the largest mesh."""
        return list(max((spread.ranks for spread in self._spreads), key=len, default=()))

    def _signatures(self) -> dict[Any, Any]:
        """For each part of the model that this rank has, what all its replicas must agree on."""
        parts = defaultdict(list)
        for place in self.places:
            spread, at = place.spread, None
            if spread is not None:
                own = spread.ranks[distributed.get_rank()]
                at = (spread.mesh.shape, *((along, own[along]) for along, _ in spread.cuts))
            parts[at].append(local(place.param))
        shapes = [(place.name, place.param.shape, place.param.dtype) for place in self.places]
        return {"shapes": shapes} | {at: self._engine.measure(part) for at, part in parts.items()}

    def _choose_owners(self) -> None:
        """Gives the costliest tensor left to the least busy rank. It goes group by group, so that
        adding a group moves no state."""
        group, replicas = self._job.process_group, []
        if group is not None and not self.partitioned:
            replicas = distributed.get_process_group_ranks(group)
        loads: dict[tuple[int, ...], dict[int, float]] = {}
        for places in self.groups:
            for place in sorted(places, key=lambda place: -place.flops):
                ranks = tuple(place.spread.ranks if place.spread else replicas)
                if place.reach == "whole" and len(ranks) > 1 and place.param.numel():
                    load = loads.setdefault(ranks, dict.fromkeys(ranks, 0.0))
                    place.owner = min(load, key=load.__getitem__)
                    load[place.owner] += place.flops

    def _choose_counted(self) -> None:
        """Counts the first copy within a mesh, and of meshes that repeat, the first rank's."""
        rank, partitioned = distributed.get_rank(), self.partitioned
        first = min(self._widest, default=rank)
        if self._job.process_group is not None and not partitioned:
            first = distributed.get_global_rank(self._job.process_group, 0)
        for place in self.places:
            if place.spread is not None:
                place.is_counted = first in place.spread.ranks and not any(
                    place.spread.copy_on(rank)
                )
            else:
                place.is_counted = partitioned or rank == first


def _place(param: Tensor, name: str, reach: _Reach, flops: float) -> Place:
    place = Place(param, name, reach, flops, None)
    if isinstance(param, DTensor):
        place.spread = Spread.of(param, place.label)
    return place
