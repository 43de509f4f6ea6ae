"""What the callbacks for transformers and Lightning have in common."""

from __future__ import annotations

import math

from torch import nn

from surefoot import _native
from surefoot.torch._monitor import Monitor, guard_scalars, tensor_scalars
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._skips import RestoreBatchNorm


class Supervision:
    """All that a callback attaches to one optimizer, from the start of training to its end."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, monitor_every: int | None) -> None:
        self.optimizer = optimizer
        optimizer._name_parameters(model)
        self.monitor = None if monitor_every is None else Monitor(optimizer, monitor_every)
        self._batch_norm = RestoreBatchNorm(model, optimizer)
        self._expected: _native.Outcome | None = None
        # The steps that the framework skipped by itself, as a `GradScaler` does.
        self._missed = 0
        self.logged_step = 0

    def clips_at(self, max_norm: float) -> bool:
        """Has any guard clip in the framework's place, since it cannot see a spike that has been
        clipped already. Returns whether there is one."""
        if max_norm < math.inf:
            self.optimizer._outer_max_norm = float(max_norm)
        return bool(self.optimizer._guarded_groups())

    def expect_step(self) -> None:
        """The step that is due counts as skipped, unless it reaches the optimizer."""
        self.optimizer._settle()
        self._expected = _native.Outcome()
        self.optimizer._last_outcome = (self._expected, "")

    def conclude_step(self) -> None:
        expected, self._expected = self._expected, None
        if expected is not None and (self.optimizer._last_outcome or (None,))[0] is expected:
            self._missed += 1
            self._batch_norm._after_step(self.optimizer)

    def totals(self) -> dict[str, float]:
        totals = guard_scalars(self.optimizer)
        if self._missed:
            totals["skipped_steps"] = totals.get("skipped_steps", 0) + self._missed
        return totals

    def new_tensor_scalars(self) -> dict[str, float]:
        """The monitor's latest sample, unless this has returned it before."""
        history = self.monitor.history if self.monitor else None
        if not history or history[-1].step == self.logged_step:
            return {}
        self.logged_step = history[-1].step
        return tensor_scalars(history[-1].tensors)

    def end(self) -> None:
        self.optimizer._outer_max_norm = math.inf
        self._batch_norm.remove()
        if self.monitor is not None:
            self.monitor.remove()
