"""What a step tells its caller."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """What happened in one step.

    Attributes:
        grad_norm: The norm of all gradients, unscaled and before clipping: infinite if any is not
            finite, and `None` without a guard.
        clip: What the guard multiplied them by: 1 if it did not clip, 0 if it skipped, and `None`
            without a guard.
        skipped: Whether weights and state were left as they were, as after a step that raised.
        nonfinite: The parameters whose gradients were not finite: their names if the optimizer
            was given names, else their positions, counted through all groups. Without a guard,
            those elements have counted as 0.
        fallbacks: How many decompositions failed, so that a matrix method kept its last good one.
        raised_damping: The layers of `KFAC` in which that happened, each with its damping now.
    """

    grad_norm: float | None = None
    clip: float | None = None
    skipped: bool = False
    nonfinite: list[str | int] = field(default_factory=list)
    fallbacks: int = 0
    raised_damping: dict[str, float] = field(default_factory=dict)
