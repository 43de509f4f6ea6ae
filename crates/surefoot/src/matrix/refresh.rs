//! When a preconditioner is brought up to date.

/// Whether to refresh at a step, counted from 1: at each of the first `warmup`, and then at
/// multiples of `frequency`. It depends on the step alone, so a resumed run keeps the same rhythm.
pub(crate) fn is_due(step: u64, frequency: u64, warmup: u64) -> bool {
    step <= warmup || step.is_multiple_of(frequency)
}
