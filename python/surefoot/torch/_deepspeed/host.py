"""Fits an optimizer's calls to the DeepSpeed engine that runs it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from surefoot.torch._base import Base
from surefoot.torch._deepspeed.refusals import check_all_gradients, check_eval, check_method
from surefoot.torch._deepspeed.wrappers import Unfused, Wrapper
from surefoot.torch._engine import Group
from surefoot.torch._ranks import Ranks, callers

if TYPE_CHECKING:
    from surefoot._native import Outcome, _Action

Grads = Sequence[Tensor | None] | None
Run = Callable[[Grads], None]

_RUNTIME = "deepspeed.runtime"


def under_deepspeed(run: Callable[..., None]) -> Callable[..., None]:
    """Decorates `Optimizer._run`."""

    @functools.wraps(run)
    def routed(
        optimizer: Base,
        action: _Action,
        outcome: Outcome,
        grads: Grads = None,
        factor: float = 1.0,
    ) -> None:
        if "deepspeed" not in sys.modules or (host := _find(optimizer)) is None:
            return run(optimizer, action, outcome, grads, factor)
        with optimizer._lock:
            if optimizer._ranks.deepspeed is not host and _is_being_wrapped():
                # Some wrappers begin with a step on zeros, which would count and decay the weights.
                host.follow(optimizer)
                optimizer._last_outcome = None
                return
            call = functools.partial(run, optimizer, action, outcome, factor=factor)
            host.run(optimizer, action, outcome, grads, call)

    return routed


def follow_deepspeed(optimizer: Base) -> None:
    """Brings the optimizer's ranks and names up to date, if DeepSpeed runs it."""
    if "deepspeed" in sys.modules and (host := _find(optimizer)) is not None:
        host.follow(optimizer)


class Host:
    """The engine and the wrapper around one optimizer. Either may be missing."""

    def __init__(self, engine: Any, wrapper: Wrapper | None, given: Ranks) -> None:
        self.engine, self.wrapper = engine, wrapper
        # The ranks as the user described them.
        self.given = given
        self._partition_names: dict[Tensor, str] = {}
        # The groups and gradients that this step's earlier calls have shown.
        self._held: list[tuple[Group, Tensor | None]] = []
        # The optimizer's state, if the model has its training weights. A load replaces the object.
        self._training_state: object = None

    def follow(self, optimizer: Base) -> None:
        if is_joint := optimizer._needs_all_gradients():
            check_all_gradients(self.engine, self.wrapper, self.given.partitioned, optimizer)
        ranks = replace(self.given, deepspeed=self, model_names=optimizer._ranks.model_names)
        if self.wrapper is None:
            if optimizer._algorithm == "kfac" and ranks.replicas is None:
                ranks = ranks.with_replicas(self.engine.seq_data_parallel_group)
        elif isinstance(self.wrapper, Unfused):
            self._name_copies(optimizer.param_groups, self.wrapper)
        else:
            self._name_partitions(optimizer.param_groups)
            # Only a guard or a shared estimate has anything to tell the other ranks.
            group = (
                (ranks.process_group or self.wrapper.inner.dp_process_group) if is_joint else None
            )
            ranks = replace(ranks, process_group=group, partitioned=True)
        if ranks != optimizer._ranks:
            optimizer._ranks, optimizer._assignment = ranks, None

    def run(
        self, optimizer: Base, action: _Action, outcome: Outcome, grads: Grads, run: Run
    ) -> None:
        self.follow(optimizer)
        wrapper = self.wrapper
        if wrapper is not None and action == "step":
            self._step(optimizer, wrapper, outcome, run)
        elif wrapper is not None and action in ("eval", "train"):
            self._switch(optimizer, wrapper, action, run)
        elif isinstance(wrapper, Unfused) and action == "hessian_from_gradient":
            run(wrapper.grads())
        else:
            run(grads)

    def _step(self, optimizer: Base, wrapper: Wrapper, outcome: Outcome, run: Run) -> None:
        """ZeRO calls once for each master. If all must be seen before any is changed, the
        earlier calls only keep their gradients, and the last takes the whole step."""
        if len(masters := wrapper.turns()) < 2:
            return run(None)
        [(group, master)] = [(it, one) for it in optimizer.param_groups for one in it["params"]]
        if master is masters[0]:
            self._held, optimizer._earlier_outcomes = [], []
        if not optimizer._needs_all_gradients():
            run(None)
            if master is not masters[-1]:
                optimizer._earlier_outcomes.append(outcome)
            return
        self._held.append((group, master.grad))
        if master is masters[-1]:
            (groups, grads), self._held = zip(*self._held, strict=True), []
            with self._showing(optimizer, [*zip(masters, groups, strict=True)]):
                run(grads)
            wrapper.write_back()

    def _switch(self, optimizer: Base, wrapper: Wrapper, action: _Action, run: Run) -> None:
        """A swap changes the masters, which DeepSpeed copies to the model only in a step."""
        # `Trainer` calls `train` before every batch, which must not gather the model each time.
        if action == "train" and self._training_state is optimizer.state:
            return
        if action == "eval":
            check_eval(wrapper)
        idle = [(master, optimizer.param_groups[at]) for master, at in wrapper.idle_masters()]
        with self._showing(optimizer, idle):
            run(None)
        wrapper.update_model()
        self._training_state = optimizer.state if action == "train" else None

    @contextmanager
    def _showing(self, optimizer: Base, masters: list[tuple[Tensor, Group]]) -> Iterator[None]:
        """Puts masters in their groups, and those in the optimizer, for the length of a call."""
        shown, owners = optimizer.param_groups, {id(group): group for _, group in masters}
        before = [(group, group["params"]) for group in owners.values()]
        try:
            for group in owners.values():
                group["params"] = [master for master, owner in masters if owner is group]
            optimizer.param_groups = [*(owners | {id(group): group for group in shown}).values()]
            self.follow(optimizer)
            yield
        finally:
            optimizer.param_groups = shown
            for group, params in before:
                group["params"] = params

    def _name_copies(self, groups: list[Group], wrapper: Unfused) -> None:
        """The wrapper drops frozen parameters from a group, and leaves their names in it."""
        for group, params in zip(groups, wrapper.inner.fp16_groups, strict=True):
            if len(group.get("param_names", params)) != len(params) and self.engine is not None:
                group["param_names"] = [self.engine.param_names[param] for param in params]

    def _name_partitions(self, groups: list[Group]) -> None:
        names = self._partition_names
        for group in groups:
            group["param_names"] = [
                names.setdefault(master, f"partition {len(names)}") for master in group["params"]
            ]


def _find(optimizer: Base) -> Host | None:
    known: Host | None = optimizer._ranks.deepspeed
    if known is not None and known.wrapper is not None:
        return known
    engine = inner = None
    for it, _ in callers(_RUNTIME):
        fields = getattr(it, "__dict__", {})
        if _shares_groups(fields.get("basic_optimizer"), optimizer):
            engine = it
        elif _shares_groups(fields.get("optimizer"), optimizer):
            inner = it
    if inner is None and engine is not None and engine.optimizer is not engine.basic_optimizer:
        inner = engine.optimizer
    if inner is None and (engine is None or (known is not None and known.engine is engine)):
        return known
    wrapper = None if inner is None else Wrapper.of(inner)
    host = Host(engine, wrapper, optimizer._ranks if known is None else known.given)
    check_method(engine, wrapper, optimizer)
    return host


def _is_being_wrapped() -> bool:
    return any(method == "initialize_optimizer_states" for _, method in callers(_RUNTIME))


def _shares_groups(other: object, optimizer: Base) -> bool:
    """Whether that is the optimizer, or something of the user's that passes calls on to it."""
    return getattr(other, "param_groups", None) is optimizer.param_groups
