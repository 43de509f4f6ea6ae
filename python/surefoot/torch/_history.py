"""What a `Monitor` keeps."""

from typing import NamedTuple


class TensorNorms(NamedTuple):
    """One parameter in one step.

    Attributes:
        grad_norm: The norm of its gradient, unscaled and before clipping.
        weight_norm: Its own norm before the step.
        update_ratio: The norm of its change over `weight_norm`. The change includes the decay, and
            is measured before any rounding to half width.
    """

    grad_norm: float
    weight_norm: float
    update_ratio: float


class Sample(NamedTuple):
    """One monitored step. Steps count from 1, and skipped ones count too."""

    step: int
    tensors: dict[str | int, TensorNorms]


class StepSummary(NamedTuple):
    """What the guard made of one step."""

    step: int
    grad_norm: float | None
    skipped: bool
    is_spike: bool
    has_nonfinite: bool
