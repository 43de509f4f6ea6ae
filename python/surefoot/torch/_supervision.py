"""What the callbacks for transformers and Lightning have in common."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from surefoot.torch._monitor import Monitor, tensor_scalars
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._skips import RestoreBatchNorm


class Supervision:
    """All that a callback attaches to one optimizer, from the start of training to its end."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, monitor_every: int | None) -> None:
        self.optimizer = optimizer
        # Not as `param_names`, which every group that is added later would then need too.
        names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        optimizer._ranks, optimizer._assignment = replace(optimizer._ranks, model_names=names), None
        self.monitor = None if monitor_every is None else Monitor(optimizer, monitor_every)
        self._batch_norm = RestoreBatchNorm(model, optimizer)
        self._own_guard, self._has_taken_over = optimizer.guard, False
        self._logged_step = 0

    def take_over_clipping(self, max_norm: float | None) -> bool:
        """Has any guard clip in the framework's place, since it cannot see a spike that has been
        clipped already. Returns whether it does."""
        guard = self._own_guard
        if guard is None or not max_norm or max_norm < 0:
            return False
        if guard.max_norm is None or max_norm < guard.max_norm:
            self.optimizer.guard, self._has_taken_over = replace(guard, max_norm=max_norm), True
        return True

    def new_tensor_scalars(self) -> dict[str, float]:
        """The monitor's latest sample, unless this has returned it before."""
        history = self.monitor.history if self.monitor else None
        if not history or history[-1].step == self._logged_step:
            return {}
        self._logged_step = history[-1].step
        return tensor_scalars(history[-1].tensors)

    def end(self) -> None:
        self._batch_norm.remove()
        if self.monitor is not None:
            self.monitor.remove()
        if self._has_taken_over:
            self.optimizer.guard, self._has_taken_over = self._own_guard, False
