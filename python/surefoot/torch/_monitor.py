"""Each tensor's norms, from the pass that updates it."""

from __future__ import annotations

import math
import operator
import os
from collections import deque

import torch

from surefoot import _native
from surefoot.torch._history import Sample, StepSummary, TensorNorms
from surefoot.torch._listener import StepListener
from surefoot.torch._optimizer import Optimizer


class Monitor(StepListener):
    """Shows which layer is dead or diverging. It changes no bit of the run.

    It samples the first step and then one in `every`. If that one is skipped, it takes the next.
    The norms are those of whole tensors, so where parameters are sharded, every rank needs one.

    Args:
        optimizer: One of Surefoot's, even inside accelerate's or Lightning's wrapper.
        every: The number of steps from one sample to the next.
        max_samples: How many samples `history` keeps. Older ones are dropped.

    Attributes:
        history: The samples, oldest first. Each has its `step`, and `tensors` as in `latest`.

    >>> import surefoot.torch as optim
    >>> model = torch.nn.Linear(4, 2)
    >>> optimizer = optim.SGD(model.named_parameters(), lr=0.1)
    >>> monitor = optim.Monitor(optimizer, every=10)
    >>> model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> round(monitor.latest["bias"].grad_norm, 3)
    1.414
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, every: int = 50, *, max_samples: int = 500
    ) -> None:
        self._every, max_samples = _count("every", every), _count("max_samples", max_samples)
        self.history: deque[Sample] = deque(maxlen=max_samples)
        self._summaries: deque[StepSummary] = deque(maxlen=max_samples * self._every)
        # The latest step stays unread, since reading it would wait for a GPU.
        self._unread: _native.Outcome | None = None
        self._step: int | None = None
        self._is_due = True
        # The parameters that should have gradients.
        self._names: list[str | int] = []
        super().__init__(optimizer)

    @property
    def latest(self) -> dict[str | int, TensorNorms]:
        """The `grad_norm`, `weight_norm` and `update_ratio` of each parameter that had a gradient
        in the latest sample, by name or else by position."""
        return self.history[-1].tensors if self.history else {}

    def scalars(self) -> dict[str, float]:
        """The latest figures, for TensorBoard or any logger. Each parameter has keys such as
        `"update_ratio/lm_head.weight"`. A guard adds `"grad_norm"`, `"grad_clip"` and
        `"skipped_steps"`."""
        optimizer = self._optimizer()
        return (guard_scalars(optimizer) if optimizer else {}) | tensor_scalars(self.latest)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the norm over time with the skips marked, and heat maps of tensors against steps.

        The file's suffix gives its format. This needs matplotlib: install `surefoot[plot]`.
        """
        from surefoot.torch._plot import draw

        self._read()
        if not self._summaries:
            raise ValueError("there is nothing to plot, since the monitor has seen no step")
        draw(list(self._summaries), list(self.history), self._names, path)

    def _wants_norms(self) -> bool:
        return self._is_due

    def _after_step(self, optimizer: Optimizer) -> None:
        assert optimizer._last_outcome is not None
        outcome, prefix = optimizer._last_outcome
        self._read()
        self._step = step = _steps_taken(optimizer) if self._step is None else self._step + 1
        self._unread = outcome
        if self._is_due and not outcome.skipped:
            found = [
                it for part in (*optimizer._earlier_outcomes, outcome) for it in part.monitored
            ]
            tensors = optimizer._own_names(prefix).as_dict(
                (name, TensorNorms(grad, weight, _ratio(update, weight)))
                for name, (grad, weight, update) in found
            )
            self.history.append(Sample(step, tensors))
            self._names, self._is_due = _trainable(optimizer), False
        self._is_due |= step % self._every == 0

    def _read(self) -> None:
        outcome, self._unread = self._unread, None
        if outcome is not None and self._step is not None:
            flags = outcome.skipped, bool(outcome.spikes), bool(outcome.nonfinite)
            summary = StepSummary(self._step, outcome.grad_norm, *flags)
            self._summaries.append(summary)


def guard_scalars(optimizer: Optimizer) -> dict[str, float]:
    """What the guard knows after the latest step. Without a guard, that is nothing."""
    if not (guarded := optimizer._guarded_groups()):
        return {}
    report = optimizer.last_step
    figures = {
        "grad_norm": report.grad_norm,
        "grad_clip": report.clip,
        "skipped_steps": guarded[0]["guard_counters"]["skipped"],
    }
    return {key: value for key, value in figures.items() if value is not None}


def tensor_scalars(tensors: dict[str | int, TensorNorms]) -> dict[str, float]:
    return {
        f"{figure}/{name}": value
        for name, norms in tensors.items()
        for figure, value in zip(TensorNorms._fields, norms, strict=True)
    }


def _trainable(optimizer: Optimizer) -> list[str | int]:
    names, first = [], 0
    for group in optimizer.param_groups:
        pairs = zip(optimizer._ranks.names(group, first), group["params"], strict=False)
        names += [name for name, param in pairs if param.requires_grad]
        first += len(group["params"])
    return optimizer._own_names("").select(names)


def _steps_taken(optimizer: Optimizer) -> int:
    """Those before a resume and the skipped ones count too."""
    applied = max((int(it.get("step", 0)) for it in optimizer.state.values() if it), default=0)
    skipped = sum(group["guard_counters"]["skipped"] for group in optimizer._guarded_groups()[:1])
    return max(applied + int(skipped), 1)


def _ratio(update: float, weight: float) -> float:
    return update / weight if weight else math.inf if update else 0.0


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return operator.index(value)
