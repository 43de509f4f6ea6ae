"""The options of the gradient guard."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Literal

from surefoot import _native
from surefoot._checks import number


@dataclass(frozen=True)
class Guard:
    """Clips gradients by their joint norm, keeps non-finite ones out, and undoes a loss scale.

    It holds options only, so optimizers can share one. Gradients are never changed: the
    multiplier is applied inside the update.

    Attributes:
        max_norm: Gradients count as multiplied by `min(1, max_norm / (norm + eps))`. With `None`,
            only finiteness is checked.
        eps: See `max_norm`.
        nonfinite: Whether an infinity or NaN skips the step or raises `FloatingPointError`.
        max_skips: After this many steps in a row that were not finite, the next one raises. `None`
            sets no limit.
        loss_scale: A fixed scale, or `"dynamic"` for one that adapts as `GradScaler`'s does.
            Gradients must then come from `optimizer.scale(loss).backward()`.
        spike: Whether a step whose norm is far above the recent ones is skipped, or is scaled down
            to them. It needs no threshold, and it learns a lasting rise within 17 steps.
    """

    max_norm: float | None = 1.0
    eps: float = 1e-6
    nonfinite: Literal["skip", "raise"] = "skip"
    max_skips: int | None = 100
    loss_scale: float | Literal["dynamic"] | None = None
    spike: Literal["skip", "clip"] | None = None

    def __post_init__(self) -> None:
        # Checkpoints must hold Python's own numbers, which NumPy's and PyTorch's are not.
        keep = partial(object.__setattr__, self)
        keep("eps", number("eps", self.eps))
        if self.max_norm is not None:
            keep("max_norm", number("max_norm", self.max_norm))
        if isinstance(self.loss_scale, bool):
            raise TypeError(
                f"loss_scale must be None, a number or 'dynamic', got {self.loss_scale}"
            )
        if not isinstance(self.loss_scale, str | None):
            keep("loss_scale", number("loss_scale", self.loss_scale))
        _native.guard_counters(vars(self))
        for name, value in vars(self).items():
            if isinstance(value, str):
                keep(name, str.__str__(value))
        if self.max_skips is not None:
            keep("max_skips", int(self.max_skips))
        if self.max_norm == 0:
            warnings.warn(
                "max_norm=0 zeroes every gradient; max_norm=None turns clipping off", stacklevel=3
            )
