"""What the ranks tell each other during one step. The engine calls `agree`, `ready` and `sum`."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from surefoot import _native
from surefoot.torch._distributed.exchange import Transfer
from surefoot.torch._distributed.plan import Plan
from surefoot.torch._distributed.spread import Spread

Named = Sequence[tuple[str, Tensor]]


class Conference:
    """One verdict for the whole job from one collective, and then any sums over shards.

    Attributes:
        gather: Run once all ranks are ready, and before the engine reads any tensor.
        has_failed: Whether other ranks may have taken a step that this one has not.
    """

    def __init__(self, plans: dict[str, Plan], engine: _native.Engine) -> None:
        """The keys of `plans` are the prefixes of their parameters' names."""
        leader = next(plan for plan in plans.values() if not plan.is_local)
        self.exchange, self._partitioned = leader.exchange, leader.partitioned
        if any(it.is_local or it.exchange.ranks != self.exchange.ranks for it in plans.values()):
            raise ValueError("optimizers that step together must have the same process_group")
        self._rosters = {prefix: plan.introduce() for prefix, plan in plans.items()}
        self._has_owners = any(roster.has_owners for roster in self._rosters.values())
        self._engine, self._peers, self._has_met = engine, list[Spread](), False
        summary, _ = engine.summarize([], 1.0)
        fields = [("refused", "?"), ("present", "u4"), ("summary", "f8", len(summary))]
        by_rank = zip(*(roster.names for roster in self._rosters.values()), strict=True)
        bits = ("nonfinite", "u1", (max(sum(map(len, names)) for names in by_rank) // 8 + 1,))
        self._record = np.zeros(1, np.dtype([*fields, bits]))
        self.gather: Transfer = lambda: None
        self.has_failed = False

    @cached_property
    def _names(self) -> list[list[str]]:
        """Every rank's parameters. Only a step that is not finite pays for listing them."""
        return [
            [prefix + name for prefix, it in self._rosters.items() for name in it.names[index]]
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

    def agree(self) -> tuple[list[list[float]], list[str]]:
        """Every rank's summary, and the names of the gradients that are not finite on any."""
        records, ranks = self._meet_unrefused(), np.array(self.exchange.ranks)
        if (differs := records["present"] != records["present"][0]).any():
            raise ValueError(
                f"ranks {ranks[0]} and {ranks[differs][0]} have gradients for different parameters"
            )
        indices, positions = np.unpackbits(records["nonfinite"], axis=1).nonzero()
        # In the order of the parameters, whichever rank found each.
        found = sorted(zip(positions.tolist(), indices.tolist(), strict=True))
        offenders = list(dict.fromkeys(self._names[index][position] for position, index in found))
        return records["summary"].tolist(), offenders

    def ready(self, is_ready: bool) -> None:
        """An owner needs scratch that the others do not, so it alone may run out of memory. That is
        worth a second collective. Element-wise steps need next to none, and go without."""
        if not self._has_owners:
            self.has_failed = not is_ready
        elif not is_ready:
            self._has_met = False
            self.refuse()
        else:
            self._meet_unrefused()
            with self._at_risk():
                self.gather()

    def refuse(self) -> None:
        """Tells the others, who would wait for good, unless they have already been met."""
        if not self._has_met:
            self._record["refused"] = True
            # The caller is about to raise the cause, which matters more than a broken connection.
            with contextlib.suppress(RuntimeError):
                self._meet()

    def peers(self, spread: Spread) -> int:
        """The number by which `sum` knows the ranks that have a tensor's other shards."""
        for number, known in enumerate(self._peers):
            if known.mesh == spread.mesh and known.copies == spread.copies:
                return number
        self._peers.append(spread)
        return len(self._peers) - 1

    def sum(self, peers: int, numbers: NDArray[np.float64]) -> None:
        """Adds up over the shards of the first copy, and hands the very same bits to the others."""
        spread, host = self._peers[peers], torch.from_numpy(numbers)
        total = host.to(self.exchange.device)
        if any(spread.copy_on(self.exchange.rank)):
            total.zero_()
        for along in (*dict(spread.cuts), *spread.copies):
            distributed.all_reduce(total, group=spread.mesh.get_group(along))
        host.copy_(total)

    @contextlib.contextmanager
    def _at_risk(self) -> Iterator[None]:
        """A collective that fails here may have succeeded elsewhere, where the step goes on."""
        self.has_failed = True
        yield
        self.has_failed = False

    def _meet(self) -> NDArray[np.void]:
        self._has_met = True
        with self._at_risk():
            own = torch.from_numpy(self._record.view(np.uint8)).to(self.exchange.device)
            everyone = own.new_empty(len(self.exchange.ranks), len(own))
            distributed.all_gather(list(everyone), own, self.exchange.group)
            return everyone.cpu().numpy().reshape(-1).view(self._record.dtype)

    def _meet_unrefused(self) -> NDArray[np.void]:
        records = self._meet()
        if refusing := np.array(self.exchange.ranks)[records["refused"]].tolist():
            raise RuntimeError(f"the step was refused on the ranks {refusing}, which say why")
        return records
