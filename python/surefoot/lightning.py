"""A callback that tells Lightning's `Trainer` what the optimizer knows."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from surefoot.torch._listener import find_optimizer, require_optimizer
from surefoot.torch._monitor import Monitor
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

        self._wrap(trainer.precision_plugin, "clip_grad_by_norm", self._clip)
        for config in trainer.lr_scheduler_configs:
            is_stepwise = config.interval == "step" and config.frequency == 1
            if is_stepwise and find_optimizer(config.scheduler.optimizer):
                pause_on_skip(config.scheduler)
        # No hook comes before the weights are read for a checkpoint.
        self._wrap(trainer, "save_checkpoint", self._save)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        for it in self._supervisions.values():
            it.optimizer.train()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: object
    ) -> None:
        # DeepSpeed may call this in a batch after which it takes no step.
        if (it := self._supervision_of(optimizer)) and it.optimizer._ranks.deepspeed is None:
            it.expect_step()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        for prefix, it in self._supervisions.items():
            it.conclude_step()
            totals = it.totals()
            pl_module.log_dict({prefix + key: float(value) for key, value in totals.items()})
            if tensors := {prefix + key: value for key, value in it.new_tensor_scalars().items()}:
                for logger in trainer.loggers:
                    logger.log_metrics(tensors, step=it.logged_step - 1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in_averages()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in_averages()
        self._undo.close()

    def on_exception(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    def _swap_in_averages(self) -> None:
        for it in self._supervisions.values():
            it.optimizer.eval()

    def _supervision_of(self, optimizer: object) -> Supervision | None:
        found = find_optimizer(optimizer)
        return next((it for it in self._supervisions.values() if it.optimizer is found), None)

    def _wrap(self, owner: object, method: str, wrapper: Any) -> None:
        """Until training ends, `wrapper` gets the method and its arguments."""
        setattr(owner, method, partial(wrapper, getattr(owner, method)))
        self._undo.callback(vars(owner).pop, method, None)

    def _clip(self, usual: Any, optimizer: object, clip_val: float) -> None:
        if not ((it := self._supervision_of(optimizer)) and it.clips_at(clip_val)):
            usual(optimizer, clip_val)

    def _save(self, save: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as swaps:
            for it in self._supervisions.values():
                if it.optimizer._has_average():
                    swaps.enter_context(it.optimizer.averaged())
            save(*args, **kwargs)
