"""A callback that tells Lightning's `Trainer` what the optimizer knows."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from surefoot.torch._listener import find_optimizer, require_optimizer
from surefoot.torch._monitor import Monitor, guard_scalars
from surefoot.torch._skips import pause_on_skip
from surefoot.torch._supervision import Supervision

__all__ = ["SurefootCallback"]


class SurefootCallback(Callback):
    """Give this to a `Trainer` whose optimizers include one of Surefoot's.

    - The logs have the guard's `grad_norm`, `grad_clip` and `skipped_steps`, with a prefix such as
      `optimizer_0/` if there are several. Reports and warnings call the parameters by their names.
    - The guard clips in the trainer's place, to the lower of `gradient_clip_val` and `max_norm`.
    - A skipped step leaves BatchNorm's statistics where they were, and any schedule whose interval
      is a step.
    - Validation, checkpoints and the final model get the averaged weights, if there are any.

    Args:
        monitor_every: Adds a `Monitor` to each optimizer, whose figures go to the loggers.

    Attributes:
        monitors: Those monitors, once training has begun.
    """

    def __init__(self, monitor_every: int | None = None) -> None:
        self._monitor_every = monitor_every
        self.monitors: list[Monitor] = []
        # By the prefixes of their keys in the logs.
        self._supervisions: dict[str, Supervision] = {}
        self._undo = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()
        found = dict(enumerate(map(find_optimizer, trainer.optimizers)))
        if not any(found.values()):
            require_optimizer(next(iter(trainer.optimizers), None))
        for index, optimizer in found.items():
            if optimizer is not None:
                it = Supervision(optimizer, pl_module, self._monitor_every)
                self._supervisions[f"optimizer_{index}/" if len(found) > 1 else ""] = it
                self._undo.callback(it.end)
        self._undo.callback(self._supervisions.clear)
        self.monitors = [it.monitor for it in self._supervisions.values() if it.monitor]

        # Lightning clips only when it has one optimizer.
        is_by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        if len(found) == 1 and is_by_norm and it.take_over_clipping(trainer.gradient_clip_val):
            self._undo.callback(setattr, trainer, "gradient_clip_val", trainer.gradient_clip_val)
            trainer.gradient_clip_val = None
        for config in trainer.lr_scheduler_configs:
            is_stepwise = config.interval == "step" and config.frequency == 1
            if is_stepwise and find_optimizer(config.scheduler.optimizer):
                pause_on_skip(config.scheduler)
        # No hook comes before the weights are read for a checkpoint.
        vars(trainer)["save_checkpoint"] = partial(self._save, trainer.save_checkpoint)
        self._undo.callback(vars(trainer).pop, "save_checkpoint", None)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        for it in self._supervisions.values():
            it.optimizer.train()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        for prefix, it in self._supervisions.items():
            totals = guard_scalars(it.optimizer)
            pl_module.log_dict({prefix + key: float(value) for key, value in totals.items()})
            if tensors := {prefix + key: value for key, value in it.new_tensor_scalars().items()}:
                for logger in trainer.loggers:
                    logger.log_metrics(tensors, step=trainer.global_step - 1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for it in self._supervisions.values():
            it.optimizer.eval()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)
        self._undo.close()

    def _save(self, save: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as swaps:
            for it in self._supervisions.values():
                if it.optimizer._has_average():
                    swaps.enter_context(it.optimizer.averaged())
            save(*args, **kwargs)
