"""One step of several optimizers."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from surefoot import _native
from surefoot._checks import require
from surefoot.torch._base import has_loss_scale
from surefoot.torch._optimizer import Optimizer, run
from surefoot.torch._signals import deferred_signals
from surefoot.torch._untraced import untraced


@untraced
def step_together(*optimizers: Optimizer) -> None:
    """Steps all the optimizers or none, under one gradient norm and one verdict.

    Those that have a guard must have equal ones, and it covers the others too. With a loss scale,
    call `scale` on one that has it. Each optimizer gets its own `last_step`.
    """
    for optimizer in optimizers:
        require("each optimizer", optimizer, Optimizer, "one of Surefoot's, other than LBFGS")
    if len(set(optimizers)) < len(optimizers):
        raise ValueError("an optimizer is listed twice")
    if any(optimizer._backward_step is not None for optimizer in optimizers):
        raise RuntimeError("a step that began in_backward() must end with its own step()")
    if sum(optimizer._shares_estimate for optimizer in optimizers) > 1:
        raise ValueError("only one Prodigy can be among them, since a step has one estimate")
    if not optimizers:
        return

    # An optimizer that Ctrl-C left marked as joined would never step again.
    with deferred_signals(), ExitStack() as held:
        # In one order for all callers, so that two of them cannot wait for each other.
        for optimizer in sorted(optimizers, key=id):
            held.enter_context(optimizer._lock)
            held.callback(setattr, optimizer, "_joined", False)
            optimizer._joined = True
        # The work is the innermost closure of all their steps, which hooks and schedulers watch.
        step: partial[Any] = partial(_step_all, optimizers)
        for optimizer in reversed(optimizers):
            step = partial(optimizer.step, step)
        step()


def _step_all(optimizers: tuple[Optimizer, ...]) -> None:
    outcome = _native.Outcome()
    prefixes = {optimizer: f"optimizer {index}: " for index, optimizer in enumerate(optimizers)}
    for optimizer, prefix in prefixes.items():
        optimizer._settle()
        optimizer._last_outcome = (outcome, prefix)
    leaders = [optimizer for optimizer in optimizers if optimizer._guarded_groups()]
    guarded = [group for optimizer in leaders for group in optimizer.param_groups]
    if any(group["guard"] != guarded[0]["guard"] for group in guarded):
        raise ValueError("optimizers that step together must have equal guards")
    if len({optimizer.loss_scale for optimizer in leaders}) > 1:
        raise ValueError("optimizers that step together must be at the same loss scale")
    lacks_scale = has_loss_scale(guarded) and not any(optimizer._scaled for optimizer in leaders)

    groups = [group for it, prefix in prefixes.items() for group in it._native_groups(prefix)]
    # An engine that was interrupted refuses the step for all. One that fails now fails for all.
    engines = [optimizer._engine for optimizer in optimizers]
    engine = max(engines, key=lambda engine: engine.interrupted)
    was_whole = not engine.interrupted
    engine.is_monitoring = any(it.is_monitoring for it in engines)
    try:
        members = {prefix: optimizer for optimizer, prefix in prefixes.items()}
        run(engine, outcome, members, "step", groups, guarded, lacks_scale)
    finally:
        for other in engines if was_whole else ():
            other.interrupted = engine.interrupted
        for optimizer in optimizers:
            optimizer._conclude_step(outcome)
