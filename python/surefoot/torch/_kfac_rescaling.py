"""Finds what gradients were multiplied by between `backward` and the step, as by a clip or an
unscaling. K-FAC's output gradients must follow, or its factors would belong to another loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

# About this many elements stand for each gradient.
_ELEMENTS = 64
# The sample may miss a multiple of itself by this part of its length, which allows for `bfloat16`.
_TOLERANCE = 0.02


class GradientSample:
    """A few elements of some weights' gradients, as they are now. Taking them waits for no GPU."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = [weight for weight in weights if weight.grad is not None]
        self._values = self._read()

    def multiplier(self) -> float | None:
        """The number that all of them have been multiplied by since, if there is one."""
        old, new = self._values, self._read()
        if old is None or new is None:
            return None
        ratio = new.dot(old) / old.dot(old)
        is_multiple = (new - ratio * old).norm() < _TOLERANCE * new.norm()
        return ratio.where(is_multiple, 0).item() or None

    def _read(self) -> Tensor | None:
        grads = [it.grad.detach().flatten() for it in self._weights if it.grad is not None]
        if not grads or len(grads) != len(self._weights):
            return None
        # An odd stride seldom keeps to one column.
        parts = [grad[:: len(grad) // _ELEMENTS | 1] for grad in grads]
        return torch.cat([part.to(parts[0].device, torch.float64) for part in parts])


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass is over."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Queued from a callback, it comes after the one in which replicas average their gradients.
    queue(partial(queue, callback))
