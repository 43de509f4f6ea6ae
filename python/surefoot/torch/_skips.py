"""What else must stand still when a step is skipped: the schedule, and BatchNorm's statistics."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from surefoot import _native
from surefoot._checks import require
from surefoot.torch._listener import StepListener, require_optimizer
from surefoot.torch._optimizer import Optimizer

_Scheduler = TypeVar("_Scheduler")


def pause_on_skip(scheduler: _Scheduler) -> _Scheduler:
    """Has a scheduler's `step` do nothing after a skipped step, and returns that scheduler.

    It is for a scheduler that you step after each step of the optimizer, and not once an epoch. It
    may be inside accelerate's wrapper. Its state dict stays the same.
    """
    inner: Any = getattr(scheduler, "scheduler", scheduler)
    if not (hasattr(inner, "optimizer") and hasattr(inner, "step")):
        raise TypeError(f"scheduler must be a scheduler, got {type(scheduler).__name__}")
    require_optimizer(inner.optimizer)
    if not isinstance(inner, _Pausing):
        # A scheduler's state dict is its attributes, so a new `step` cannot be one of them.
        inner.__class__ = _pausing(inner.__class__)
    return scheduler


class _Pausing:
    optimizer: object

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not require_optimizer(self.optimizer).last_step.skipped:
            super().step(*args, **kwargs)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_pausing, (type(self).__bases__[1],), vars(self)


@cache
def _pausing(scheduler: type) -> type:
    return type(scheduler.__name__, (_Pausing, scheduler), {})


def _new_pausing(scheduler: type) -> object:
    return object.__new__(_pausing(scheduler))


# Each layer's statistics after its last good batch. Optimizers that train one model share them.
_SAVED: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()


class RestoreBatchNorm(StepListener):
    """Puts the running statistics of a model's BatchNorm and InstanceNorm layers back after a bad
    batch, which has changed them before the optimizer sees its gradients.

    They return to what they were after the last good step, or after the last `load_state_dict`. A
    batch is bad if its step is skipped or a spike, or if it leaves a statistic that is not finite.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        require("model", model, nn.Module, "a module")
        super().__init__(optimizer)
        self._layers: list[Any] = [
            it for it in model.modules() if isinstance(it, _NormBase) and it.track_running_stats
        ]
        self._engine = _native.Engine()
        self._hooks = [it.register_load_state_dict_post_hook(_save) for it in self._layers]
        for layer in self._layers:
            _save(layer)

    def remove(self) -> None:
        """Stops following the optimizer and the model."""
        super().remove()
        for hook in self._hooks:
            hook.remove()

    def _after_step(self, optimizer: Optimizer) -> None:
        if not self._layers:
            return
        report, layers = optimizer.last_step, self._layers
        is_bad = report.skipped or bool(report.spikes)
        for layer in layers:
            if len(_SAVED[layer]) != len(_statistics(layer)):
                # A lazy layer has only now got its shape.
                _SAVED[layer] = _first_statistics(layer)
        current = [it for layer in layers for it in _statistics(layer)]
        saved = [it for layer in layers for it in _SAVED[layer]]
        if not (is_bad or self._are_finite(current)):
            # A layer that was spoilt from the start says nothing about this batch.
            is_bad = any(
                self._are_finite(_SAVED[it]) and not self._are_finite(_statistics(it))
                for it in layers
            )
        if current:
            torch._foreach_copy_(*((current, saved) if is_bad else (saved, current)))

    def _are_finite(self, statistics: list[Tensor]) -> bool:
        return self._engine.measure([it for it in statistics if it.is_floating_point()]) is not None


def _save(layer: nn.Module, _: object = None) -> None:
    _SAVED[layer] = [it.clone() for it in _statistics(layer)]


def _statistics(layer: nn.Module) -> list[Tensor]:
    # Through `data`, since a backward pass that is still to come would refuse a new version.
    return [it.data for it in layer.buffers(recurse=False) if not nn.parameter.is_lazy(it)]


def _first_statistics(layer: nn.Module) -> list[Tensor]:
    buffers = layer.named_buffers(recurse=False)
    return [torch.full_like(it, name == "running_var") for name, it in buffers]
