"""What the ranks tell each other about one step, so that all of them take it or none does."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from surefoot import _native
from surefoot.torch._distributed.assignment import Assignment
from surefoot.torch._distributed.layout import ShardLayout
from surefoot.torch._engine import interrupted_on_error

Named = Sequence[tuple[str, Tensor]]
# For each optimizer's prefix, the names on each rank.
_NamesByRank = dict[str, list[list[str]]]
# What a rank sends in place of the norm of a gradient that it lacks. NaN means not finite.
_ABSENT = -1.0


class Agreement(NamedTuple):
    """What `Engine.run` is told of the other ranks."""

    # Of each rank's gradients.
    summaries: list[list[float]]
    # The parameters whose gradients are not finite on any rank.
    nonfinite: list[str]
    all_reduce: object
    # For an estimate that the ranks share, with the parameters that another rank adds to it.
    all_gather: Callable[[list[float]], list[float]] | None
    repeated: set[str]
    grad_norms: Callable[[], list[tuple[str, float]]]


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
        self._shares_estimate = any(it.shares_estimate for it in each)
        self._repeated = {
            prefix + place.name
            for prefix, it in assignments.items()
            for place in (it.places if it.shares_estimate else ())
            if not place.is_step_counted
        }
        by_rank = zip(*self._names_by_rank.values(), strict=True)
        fields = [
            ("refused", "?"),
            ("is_monitoring", "?"),
            ("present", "u4"),
            ("summary", "f8", (len(engine.summarize([], 1.0)[0]),)),
            ("norms", "f8", (max(sum(map(len, names)) for names in by_rank),)),
        ]
        self._record = np.zeros(1, np.dtype(fields))
        self._record["is_monitoring"] = engine.is_monitoring

    def declare(self, names: Iterable[str]) -> None:
        """Says which parameters have gradients. Ranks that differ in that would drift apart."""
        self._record["present"] = 0 if self._partitioned else zlib.crc32(repr(list(names)).encode())

    def measure(self, counted: Named, repeated: Named, loss_scale: float) -> None:
        """Takes this rank's gradients. The norm leaves out those that another rank counts."""
        self._record["summary"], offenders, norms = self._engine.summarize(counted, loss_scale)
        offenders += self._engine.summarize(repeated, loss_scale)[1]
        found = {name: norm for (name, _), norm in zip(counted, norms, strict=True)}
        found |= dict.fromkeys(offenders, math.nan)
        own = _names_of(self._names_by_rank, self.exchange.ranks.index(self.exchange.rank))
        self._record["norms"] = _ABSENT
        self._record["norms"][0, : len(own)] = [found.get(name, _ABSENT) for name in own]

    def agree(self) -> Agreement:
        """Raises unless every rank is ready for the same step."""
        records, ranks = self._all_gather(self._record), np.array(self.exchange.ranks)
        if refusing := ranks[records["refused"]].tolist():
            raise RuntimeError(f"the step was refused on the ranks {refusing}, which say why")
        if (differs := records["present"] != records["present"][0]).any():
            raise ValueError(
                f"ranks {ranks[0]} and {ranks[differs][0]} have gradients for different parameters"
            )
        # So a monitor on any one rank is enough.
        self._engine.is_monitoring = bool(records["is_monitoring"].any())
        names, norms = self._names_by_rank, records["norms"]
        offenders = [name for name, _ in _named(names, norms, np.isnan(norms))]
        return Agreement(
            records["summary"].tolist(),
            list(dict.fromkeys(offenders)),
            self._all_reduce,
            self._gather_numbers if self._shares_estimate else None,
            self._repeated,
            partial(_joint_norms, names, norms),
        )

    def refuse(self) -> None:
        """Tells the others in place of `agree`, since they would wait for good."""
        self._record["refused"] = True
        # The caller is about to raise the cause, which matters more than a broken connection.
        with contextlib.suppress(RuntimeError):
            self._all_gather(self._record)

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

    def _gather_numbers(self, own: list[float]) -> list[float]:
        numbers: list[float] = self._all_gather(np.array(own, np.float64)).tolist()
        return numbers

    def _all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        # A collective that fails here may have succeeded elsewhere, where the step goes on.
        with interrupted_on_error(self._engine):
            own = torch.from_numpy(array.view(np.uint8)).to(self.exchange.device)
            everyone = own.new_empty(len(self.exchange.ranks), len(own))
            distributed.all_gather(list(everyone), own, self.exchange.group)
            return everyone.cpu().numpy().reshape(-1).view(array.dtype)


def _names_of(names: _NamesByRank, index: int) -> list[str]:
    """The parameters of the rank at this index of the group."""
    return [prefix + name for prefix, by_rank in names.items() for name in by_rank[index]]


def _named(
    names: _NamesByRank, norms: NDArray[np.float64], is_wanted: NDArray[np.bool_]
) -> list[tuple[str, float]]:
    """Some of the ranks' norms, in the order of the parameters, whichever rank has each."""
    positions, indices = (it.tolist() for it in is_wanted.T.nonzero())
    listed = {index: _names_of(names, index) for index in set(indices)}
    pairs = zip(indices, positions, strict=True)
    return [(listed[index][at], norms.item(index, at)) for index, at in pairs]


def _joint_norms(names: _NamesByRank, norms: NDArray[np.float64]) -> list[tuple[str, float]]:
    joint: dict[str, float] = {}
    for name, norm in _named(names, norms, norms != _ABSENT):
        joint[name] = math.hypot(joint.get(name, 0.0), math.inf if math.isnan(norm) else norm)
    return list(joint.items())
