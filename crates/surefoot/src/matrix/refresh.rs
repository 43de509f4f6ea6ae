//! When a preconditioner is brought up to date, and how that work is shared out on the host.

use std::cmp::Reverse;

use surefoot_kernels::pool;
use surefoot_kernels::program::HostWorkspaces;

use super::blocking::{Blocking, Factors};
use super::prelude::*;

/// Whether to refresh at a step, counted from 1: at each of the first `warmup`, and then at
/// multiples of `frequency`. It depends on the step alone, so a resumed run keeps the same rhythm.
pub(crate) fn is_due(step: u64, frequency: u64, warmup: u64) -> bool {
    step <= warmup || step.is_multiple_of(frequency)
}

/// What came of each factor's refresh.
pub(super) type Outcomes<R> = Vec<(Factors, Option<R>)>;

/// Calls `refresh` on each factor in `packed`, in parallel. If it fails it must leave a usable
/// factor: the step goes on, and counts a fallback.
pub(super) fn each_factor<T: Real, R: Send>(
    blocking: &Blocking,
    mut packed: &mut [T],
    workspaces: HostWorkspaces<'_, T>,
    refresh: impl Fn(&Factors, &mut [T], &mut Workspace<T>) -> Result<R> + Sync,
) -> Outcomes<R> {
    let mut outcomes: Outcomes<R> = blocking.singles().map(|factor| (factor, None)).collect();
    let mut next = |len| packed.split_off_mut(..len).expect("the slot holds every factor");
    let mut tasks: Vec<_> =
        outcomes.iter_mut().map(|outcome| (next(outcome.0.entries.len()), outcome)).collect();
    // The largest first, so that the threads finish together.
    tasks.sort_by_key(|(entries, _)| Reverse(entries.len()));
    pool::for_each_with(workspaces, tasks, |workspace, (entries, (factor, result))| {
        *result = refresh(factor, entries, workspace).ok();
    });
    outcomes
}

/// For each factor, a decomposition of its side.
pub(super) fn decompositions(
    blocking: &Blocking,
    of: fn(usize) -> Decomposition,
) -> Vec<Decomposition> {
    blocking.singles().map(|factor| of(factor.side)).collect()
}

/// How many refreshes failed.
pub(super) fn fallbacks<R>(outcomes: &Outcomes<R>) -> usize {
    outcomes.iter().filter(|(_, result)| result.is_none()).count()
}

/// Multiplies every value, rounding once.
pub(super) fn scale<T: Real>(values: &mut [T], by: f64) {
    values.iter_mut().for_each(|value| *value = T::from_double(value.to_double() * by));
}

/// The position and value of the largest entry on a factor's diagonal. A NaN may be passed over.
pub(super) fn largest_on_diagonal<T: Real>(factor: &Factors, entries: &[T]) -> (usize, f64) {
    let spacing = if factor.is_diagonal { 1 } else { factor.side + 1 };
    let diagonal = entries.iter().step_by(spacing).map(|value| value.to_double()).enumerate();
    diagonal.fold((0, 0.0), |best, next| if next.1 > best.1 { next } else { best })
}
