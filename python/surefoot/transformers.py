"""A callback that tells transformers' `Trainer` what the optimizer knows."""

from __future__ import annotations

from typing import Any

from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from surefoot.torch._listener import require_optimizer
from surefoot.torch._monitor import Monitor, guard_scalars
from surefoot.torch._ranks import caller
from surefoot.torch._skips import pause_on_skip
from surefoot.torch._supervision import Supervision

__all__ = ["SurefootCallback"]


class SurefootCallback(TrainerCallback):
    """Give this to a `Trainer` whose optimizer is one of Surefoot's.

    - The logs have the guard's `grad_norm`, `grad_clip` and `skipped_steps`. Reports and warnings
      call the parameters by their names.
    - The guard clips in the trainer's place, to the lower of `max_grad_norm` and its `max_norm`.
    - A skipped step leaves the schedule and BatchNorm's statistics where they were.
    - Evaluation, checkpoints and the final model get the averaged weights, if there are any.

    Args:
        monitor_every: Adds a `Monitor`, whose figures go to the loggers of `report_to`.

    Attributes:
        monitor: That monitor, once training has begun.
    """

    def __init__(self, monitor_every: int | None = None) -> None:
        self._monitor_every = monitor_every
        self.monitor: Monitor | None = None
        self._logs = _Logs()
        self._max_grad_norm: float | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # An earlier run may have ended with an exception.
        self._end(args)
        optimizer = require_optimizer(kwargs["optimizer"])
        self._logs.supervision = it = Supervision(optimizer, kwargs["model"], self._monitor_every)
        self.monitor = it.monitor
        # DeepSpeed clips inside its own step, by its own configuration.
        if not args.deepspeed and it.take_over_clipping(args.max_grad_norm):
            self._max_grad_norm, args.max_grad_norm = args.max_grad_norm, 0.0
        scheduler = kwargs["lr_scheduler"]
        # A scheduler that follows a metric steps after an evaluation.
        if not hasattr(getattr(scheduler, "scheduler", scheduler), "patience"):
            pause_on_skip(scheduler)
        self._take_places(caller("transformers.trainer_callback"))

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The trainer itself calls `eval` before it evaluates, and `train` before every batch.
        if control.should_save:
            require_optimizer(kwargs["optimizer"]).eval()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # At the end of training it would be too late: the best model may have been loaded by then.
        require_optimizer(kwargs["optimizer"]).eval()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The loggers have had these, and they would flood the console.
        for key in self._logs.tensor_keys:
            kwargs["logs"].pop(key, None)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._end(args)

    def _end(self, args: TrainingArguments) -> None:
        if self._logs.supervision is not None:
            self._logs.supervision.end()
        if self._max_grad_norm is not None:
            args.max_grad_norm = self._max_grad_norm
        self._logs.supervision = self._max_grad_norm = None

    def _take_places(self, handler: Any) -> None:
        """The logs must be complete before any logger sees them, and any callback may ask for a
        save. So one part runs first, and the other last but for the console's."""
        others = [it for it in handler.callbacks if it not in (self, self._logs)]
        console = [it for it in others if isinstance(it, PrinterCallback | ProgressCallback)]
        rest = [it for it in others if it not in console]
        handler.callbacks = [self._logs, *rest, self, *console]


class _Logs(TrainerCallback):
    def __init__(self) -> None:
        self.supervision: Supervision | None = None
        self.tensor_keys: list[str] = []

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if self.supervision is not None and "loss" in logs:
            totals = guard_scalars(self.supervision.optimizer)
            state.log_history[-1].update(totals)
            tensors = self.supervision.new_tensor_scalars()
            logs.update(totals | tensors)
            self.tensor_keys = list(tensors)
