//! Without a guard, an element that is not finite counts as zero. A run in which that happens at
//! every step is going nowhere, so such steps are counted.

use std::collections::VecDeque;

use surefoot_kernels::Result;
use surefoot_kernels::program::NonFiniteGradients;

use super::MAX_BAD_STEPS;

/// The latest unguarded steps whose gradients were not all finite.
#[derive(Debug, Default)]
pub(crate) struct BadSteps {
    in_a_row: u64,
    /// The findings of steps that a GPU had not finished, oldest first, each with whether the step
    /// was skipped all the same.
    unread: VecDeque<(NonFiniteGradients, bool)>,
    /// The first parameter in which an element has counted as zero.
    first: Option<String>,
}

impl BadSteps {
    /// Takes in a step that has been queued.
    pub fn push(&mut self, findings: NonFiniteGradients, was_skipped: bool) {
        self.unread.push_back((findings, was_skipped));
        // The step has been taken, so a device that has failed is the next one's error.
        self.catch_up(u64::MAX).ok();
    }

    /// Whether one more is too many. This waits for a GPU only if the answer could be yes.
    pub fn is_at_limit(&mut self) -> Result<bool> {
        self.catch_up(MAX_BAD_STEPS)?;
        Ok(self.in_a_row >= MAX_BAD_STEPS)
    }

    /// The parameter to warn of.
    pub fn first(&self) -> Option<&str> {
        self.first.as_deref()
    }

    /// Reads the steps that have ended, and waits for others while they could make `limit` in a row.
    fn catch_up(&mut self, limit: u64) -> Result<()> {
        loop {
            let is_needed = self.in_a_row + self.unread.len() as u64 >= limit;
            let next = self.unread.pop_front_if(|(findings, _)| is_needed || findings.is_known());
            let Some((findings, was_skipped)) = next else {
                return Ok(());
            };
            let name = findings.names()?.first();
            self.in_a_row = if name.is_some() { self.in_a_row + 1 } else { 0 };
            self.first = self.first.take().or_else(|| name.filter(|_| !was_skipped).cloned());
        }
    }
}
