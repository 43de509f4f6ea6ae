"""A callback that tells transformers' `Trainer` what the optimizer knows."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from surefoot.torch._listener import require_optimizer
from surefoot.torch._monitor import Monitor
from surefoot.torch._ranks import callers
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

    It runs after your other callbacks, wherever you list it.

    Args:
        monitor_every: Adds a `Monitor`, whose figures go to the loggers of `report_to`.

    Attributes:
        monitor: That monitor, once training has begun.
    """

    def __init__(self, monitor_every: int | None = None) -> None:
        self._monitor_every = monitor_every
        self.monitor: Monitor | None = None
        self._undo = ExitStack()
        self._logs: _Logs | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # An earlier run may have ended with an exception.
        self._undo.close()
        optimizer = require_optimizer(kwargs["optimizer"])
        self._supervision = Supervision(optimizer, kwargs["model"], self._monitor_every)
        self._undo.callback(self._supervision.end)
        self.monitor = self._supervision.monitor
        scheduler = kwargs["lr_scheduler"]
        # A scheduler that follows a metric steps after an evaluation.
        if not hasattr(getattr(scheduler, "scheduler", scheduler), "patience"):
            pause_on_skip(scheduler)

        # A callback is not given its trainer.
        trainer = next(it for it, _ in callers("transformers.trainer") if isinstance(it, Trainer))
        self._order_callbacks(trainer.callback_handler)
        # DeepSpeed clips inside its own step, by its own configuration.
        if not args.deepspeed:
            accelerator = trainer.accelerator
            accelerator.clip_grad_norm_ = partial(self._clip, accelerator.clip_grad_norm_)
            self._undo.callback(vars(accelerator).pop, "clip_grad_norm_", None)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._supervision.expect_step()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._supervision.conclude_step()
        # The trainer itself calls `eval` before it evaluates, and `train` before every batch.
        if control.should_save:
            self._supervision.optimizer.eval()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # At the end of training it would be too late: the best model may have been loaded by then.
        self._supervision.optimizer.eval()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Only the console comes after this, and each tensor's figures would flood it.
        for key in self._logs.tensor_keys if self._logs else ():
            kwargs["logs"].pop(key, None)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._undo.close()

    def _clip(self, usual: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        if self._supervision.clips_at(max_norm):
            return None
        return usual(parameters, max_norm, *args, **kwargs)

    def _order_callbacks(self, handler: Any) -> None:
        """The logs must be complete before any logger sees them, and any callback may ask for a
        save. So one part runs first, and the other last but for the console's."""
        others = [it for it in handler.callbacks if it is not self]
        console = [it for it in others if isinstance(it, PrinterCallback | ProgressCallback)]
        self._logs = logs = _Logs(self._supervision)
        handler.callbacks = [logs, *(it for it in others if it not in console), self, *console]
        # A new list, since the handler is going through the old one.
        self._undo.callback(
            lambda: setattr(
                handler, "callbacks", [it for it in handler.callbacks if it is not logs]
            )
        )


class _Logs(TrainerCallback):
    def __init__(self, supervision: Supervision) -> None:
        self._supervision = supervision
        self.tensor_keys: list[str] = []

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "loss" in (logs := kwargs["logs"]):
            totals, tensors = self._supervision.totals(), self._supervision.new_tensor_scalars()
            state.log_history[-1].update(totals)
            logs.update(totals | tensors)
            self.tensor_keys = list(tensors)
