"""The options of the gradient guard."""

import warnings
from dataclasses import dataclass
from typing import Literal

from surefoot import _native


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
        max_skips: After this many skips in a row, the next one raises.
        loss_scale: A fixed scale, or `"dynamic"` for one that adapts as `GradScaler`'s does.
            Gradients must then come from `optimizer.scale(loss).backward()`.
    """

    max_norm: float | None = 1.0
    eps: float = 1e-6
    nonfinite: Literal["skip", "raise"] = "skip"
    max_skips: int | None = None
    loss_scale: float | Literal["dynamic"] | None = None

    def __post_init__(self) -> None:
        _native.guard_counters(vars(self))
        # Checkpoints must hold Python's own numbers, which NumPy's and PyTorch's are not.
        for name, value in vars(self).items():
            if not (value is None or isinstance(value, str)):
                object.__setattr__(self, name, int(value) if name == "max_skips" else float(value))
        if self.max_norm == 0:
            warnings.warn(
                "max_norm=0 zeroes every gradient; max_norm=None turns clipping off", stacklevel=3
            )
