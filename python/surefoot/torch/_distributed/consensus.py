"""What the ranks tell each other about one step, so that all of them take it or none does."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from surefoot import _native
from surefoot.torch._distributed.assignment import Assignment
from surefoot.torch._distributed.layout import ShardLayout
from surefoot.torch._engine import interrupted_on_error

Named = Sequence[tuple[str, Tensor]]


class Agreement(NamedTuple):
    """What `Engine.run` is told of the other ranks."""

    # Of each rank's gradients.
    summaries: list[list[float]]
    # The parameters whose gradients are not finite on any rank.
    nonfinite: list[str]
    all_reduce: object


class Consensus:
    """One verdict for the whole job from one collective, and then any sums over shards."""

    def __init__(self, assignments: dict[str, Assignment], engine: _native.Engine) -> None:
        """The keys of `assignments` are the prefixes of their parameters' names."""
        each = assignments.values()
        leader = next(it for it in each if not it.is_local)
        self.exchange, self._partitioned = leader.exchange, leader.partitioned
        if any(it.is_local or it.exchange.ranks != self.exchange.ranks for it in each):
            raise ValueError("optimizers that step together must have the same process_group")
        self._names_by_rank = {prefix: it.names_by_rank for prefix, it in assignments.items()}
        self._engine, self._peers = engine, list[ShardLayout]()
        summary, _ = engine.summarize([], 1.0)
        fields = [("refused", "?"), ("present", "u4"), ("summary", "f8", len(summary))]
        by_rank = zip(*self._names_by_rank.values(), strict=True)
        bits = ("nonfinite", "u1", (max(sum(map(len, names)) for names in by_rank) // 8 + 1,))
        self._record = np.zeros(1, np.dtype([*fields, bits]))

    @cached_property
    def _names(self) -> list[list[str]]:
        """Every rank's parameters. Only a step that is not finite pays for listing them."""
        return [
            [prefix + name for prefix, it in self._names_by_rank.items() for name in it[index]]
            for index in range(len(self.exchange.ranks))
        ]

    def declare(self, names: Iterable[str]) -> None:
        """Says which parameters have gradients. Ranks that differ in that would drift apart."""
        self._record["present"] = 0 if self._partitioned else zlib.crc32(repr(list(names)).encode())

    def measure(self, counted: Named, repeated: Named, loss_scale: float) -> None:
        """Takes this rank's gradients. The norm leaves out those that another rank counts."""
        self._record["summary"], offenders = self._engine.summarize(counted, loss_scale)
        nonfinite = {*offenders, *self._engine.summarize(repeated, loss_scale)[1]}
        if nonfinite:
            own = self._names[self.exchange.ranks.index(self.exchange.rank)]
            bits = np.packbits([name in nonfinite for name in own])
            self._record["nonfinite"][0, : len(bits)] = bits

    def agree(self) -> Agreement:
        """Raises unless every rank is ready for the same step."""
        records, ranks = self._all_gather(), np.array(self.exchange.ranks)
        if refusing := ranks[records["refused"]].tolist():
            raise RuntimeError(f"the step was refused on the ranks {refusing}, which say why")
        if (differs := records["present"] != records["present"][0]).any():
            raise ValueError(
                f"ranks {ranks[0]} and {ranks[differs][0]} have gradients for different parameters"
            )
        indices, positions = np.unpackbits(records["nonfinite"], axis=1).nonzero()
        # In the order of the parameters, whichever rank found each.
        found = sorted(zip(positions.tolist(), indices.tolist(), strict=True))
        offenders = list(dict.fromkeys(self._names[index][position] for position, index in found))
        return Agreement(records["summary"].tolist(), offenders, self._all_reduce)

    def refuse(self) -> None:
        """Tells the others in place of `agree`, since they would wait for good."""
        self._record["refused"] = True
        # The caller is about to raise the cause, which matters more than a broken connection.
        with contextlib.suppress(RuntimeError):
            self._all_gather()

    def peers(self, layout: ShardLayout) -> int:
        """The number by which `_all_reduce` knows the ranks that have a tensor's other shards."""
        for number, known in enumerate(self._peers):
            if known.mesh == layout.mesh and known.copies == layout.copies:
                return number
        self._peers.append(layout)
        return len(self._peers) - 1

    def _all_reduce(self, peers: int, is_max: bool, numbers: NDArray[np.float64]) -> None:
        """Reduces over the shards of the first copy, and hands the very same bits to the others."""
        layout, host = self._peers[peers], torch.from_numpy(numbers)
        total = host.to(self.exchange.device)
        if any(layout.copy_on(self.exchange.rank)):
            total.zero_()
        operation = distributed.ReduceOp.MAX if is_max else distributed.ReduceOp.SUM
        for along in (*dict(layout.cuts), *layout.copies):
            distributed.all_reduce(total, operation, layout.mesh.get_group(along))
        host.copy_(total)

    def _all_gather(self) -> NDArray[np.void]:
        # A collective that fails here may have succeeded elsewhere, where the step goes on.
        with interrupted_on_error(self._engine):
            own = torch.from_numpy(self._record.view(np.uint8)).to(self.exchange.device)
            everyone = own.new_empty(len(self.exchange.ranks), len(own))
            distributed.all_gather(list(everyone), own, self.exchange.group)
            return everyone.cpu().numpy().reshape(-1).view(self._record.dtype)
