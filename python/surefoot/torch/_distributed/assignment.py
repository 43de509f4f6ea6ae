"""Decides where each parameter is updated, and whose copy of its gradient counts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from surefoot.torch._base import Base
from surefoot.torch._distributed.exchange import Exchange, collective_device
from surefoot.torch._distributed.layout import ShardLayout, local

if TYPE_CHECKING:
    from surefoot._native import _Sharding


@dataclass
class Place:
    """Where one parameter lives."""

    param: Tensor
    name: str
    sharding: _Sharding
    flops: float
    # `None` for a plain tensor.
    layout: ShardLayout | None
    # The one rank that updates it and keeps its moments, if there is only one.
    owner: int | None = None
    # Whether this rank's elements go into the job's norm.
    is_counted: bool = True
    # Whether what this rank's engine is shown of it goes into the job's sums.
    is_step_counted: bool = True

    @property
    def label(self) -> str:
        return f'parameter "{self.name}"'

    def kept_shape(self, whole: torch.Size) -> torch.Size:
        """What this rank keeps of a tensor that goes to the parameter's owner."""
        is_owner = self.owner == distributed.get_rank()
        return whole if is_owner else torch.Size([0] * max(len(whole), 1))

    @property
    def gets_direction(self) -> bool:
        """Whether its owner sends out a direction, which each rank applies to its own elements."""
        return self.sharding == "whole_gradient" and None not in (self.owner, self.layout)

    @cached_property
    def cuts_blocks(self) -> bool:
        """Whether its shards keep `bfloat16` state in place of 8-bit blocks that they would cut."""
        layout = self.layout if self.owner is None else None
        return layout is not None and layout.cuts_blocks(self.param.is_complex())

    @property
    def is_cut(self) -> bool:
        return self.layout is not None and bool(self.layout.cuts) and self.param.numel() > 0


class Assignment:
    """The places of an optimizer's parameters. Every rank works out the same without talking."""

    def __init__(self, optimizer: Base, groups: list[dict[str, Any]]) -> None:
        self._ranks, self._engine = optimizer._ranks, optimizer._engine
        self.partitioned = self._ranks.partitioned
        self.groups: list[list[Place]] = []
        self._seeds = [group.get("seed", 0) for group in groups]
        for group in groups:
            params, names = group["params"], self._ranks.names(group, sum(map(len, self.groups)))
            # A scheduler's bad rate is for the step to refuse, where the other ranks hear of it.
            options = optimizer._options(group | {"lr": 0.0})
            shardings = optimizer._method.sharding(options, [param.shape for param in params])
            rows = zip(params, names, shardings, strict=True)
            self.groups.append([_place(param, name, *sharding) for param, name, sharding in rows])
        self.places = [place for group in self.groups for place in group]
        self._layouts = [place.layout for place in self.places if place.layout is not None]
        self.is_local = not self._layouts and self._ranks.process_group is None
        if not self.is_local:
            self._choose_owners(optimizer._owners)
            self._choose_counted()
        self.has_owners = any(place.owner is not None for place in self.places)
        has_sums = any(place.sharding == "all_reduce" and place.is_cut for place in self.places)
        # A rank cannot tell what the others in a `process_group` hold, so they always consult.
        self.shares_estimate = optimizer._shares_estimate
        has_group = self._ranks.process_group is not None
        self.needs_consensus = self.has_owners or has_sums or has_group or self.shares_estimate

    def fits(self, groups: list[dict[str, Any]]) -> bool:
        """Whether these are still the parameters that it was made for."""
        given = [list(map(id, group["params"])) for group in groups]
        return given == [[id(place.param) for place in places] for places in self.groups]

    @cached_property
    def exchange(self) -> Exchange:
        """Reaches all the ranks that step together."""
        group, widest = self._ranks.process_group, self._widest
        if group is None and len(widest) < distributed.get_world_size():
            raise ValueError(
                f"the parameters lie on the ranks {widest} alone, so pass the ranks that step "
                "together as process_group, and partitioned=True if the others hold other layers"
            )
        group = group or distributed.distributed_c10d._get_default_group()
        # Under ZeRO a rank may have no parameters.
        params = [local(it.param).device for it in self.places]
        zero = self._ranks.zero
        exchange = Exchange(
            group, collective_device(group, [*params, *([zero._default_device] if zero else [])])
        )
        if not set(widest) <= set(exchange.ranks):
            raise ValueError(f"process_group must include the parameters' ranks, {widest}")
        return exchange

    @cached_property
    def names_by_rank(self) -> list[list[str]]:
        """Each rank's parameters. This is a collective, which also checks that replicas match."""
        signatures = {} if self.partitioned else self._signatures()
        everyone = self.exchange.all_gather_object(([it.name for it in self.places], signatures))
        _compare({rank: theirs for rank, (_, theirs) in everyone.items()})
        return [names for names, _ in everyone.values()]

    @cached_property
    def _widest(self) -> list[int]:
        """The ranks of the largest mesh."""
        return list(max((layout.ranks for layout in self._layouts), key=len, default=()))

    def _signatures(self) -> dict[Any, Any]:
        """For each part of the model that this rank has, what all its replicas must agree on."""
        parts: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        for place in (place for place in self.places if place.param.requires_grad):
            layout, mesh, at = place.layout, None, {}
            if layout is not None:
                mesh, own = layout.mesh, layout.ranks[distributed.get_rank()]
                at = {along: own[along] for along, _ in layout.cuts}
            parts[mesh, tuple(at.items())][place.name] = local(place.param)
        # A mesh is another object on another rank, so a part goes by its first parameter.
        norms = {
            (next(iter(part)), at): self._engine.measure(list(part.values()))
            for (_, at), part in parts.items()
        }
        shapes = [(place.name, place.param.shape, place.param.dtype) for place in self.places]
        return {"seeds": self._seeds, "shapes": shapes, **norms}

    def _choose_owners(self, chosen: dict[Tensor, int]) -> None:
        """Gives the costliest tensor left to the least busy rank. Earlier choices stand, since
        state lies where they put it. Frozen tensors are shared out apart, for when they thaw."""
        group, replicas = self._ranks.process_group, []
        if group is not None and not self.partitioned:
            replicas = distributed.get_process_group_ranks(group)
        loads: dict[Any, dict[int, float]] = {}
        for place in sorted(self.places, key=lambda it: (it.param not in chosen, -it.flops)):
            ranks = tuple(place.layout.ranks if place.layout else replicas)
            if place.sharding.startswith("whole") and len(ranks) > 1 and place.param.numel():
                load = loads.setdefault((ranks, place.param.requires_grad), dict.fromkeys(ranks, 0))
                place.owner = chosen.setdefault(place.param, min(load, key=load.__getitem__))
                load[place.owner] += place.flops

    def _choose_counted(self) -> None:
        """Counts the first copy within a mesh, and of meshes that repeat, the first rank's."""
        rank, partitioned = distributed.get_rank(), self.partitioned
        first = min(self._widest, default=rank)
        if self._ranks.process_group is not None and not partitioned:
            first = distributed.get_global_rank(self._ranks.process_group, 0)
        for place in self.places:
            if place.layout is not None:
                place.is_counted = first in place.layout.ranks and not any(
                    place.layout.copy_on(rank)
                )
            else:
                place.is_counted = rank == first
            is_in_first_mesh = place.layout is None or first in place.layout.ranks
            place.is_step_counted = (
                place.is_counted
                if place.owner is None
                else place.owner == rank and is_in_first_mesh
            )


def _place(param: Tensor, name: str, sharding: _Sharding, flops: float) -> Place:
    place = Place(param, name, sharding, flops, None)
    if isinstance(param, DTensor):
        place.layout = ShardLayout.of(param, place.label)
    return place


def _compare(signatures: dict[int, dict[Any, Any]]) -> None:
    first: dict[Any, tuple[int, Any]] = {}
    for rank, parts in signatures.items():
        for part, signature in parts.items():
            other, expected = first.setdefault(part, (rank, signature))
            if signature != expected and part == "seeds":
                raise ValueError(f"ranks {other} and {rank} must have the same seed")
            if signature != expected:
                raise ValueError(
                    f"ranks {other} and {rank} should be replicas, but their parameters differ; "
                    "if they hold different parts of a model, pass partitioned=True"
                )
