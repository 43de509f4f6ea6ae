//! What a step tells its caller.

use surefoot_kernels::program::NonFiniteGradients;

use crate::GradStats;
use crate::guard::Verdict;

/// What happened in one step.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    verdict: Option<Verdict>,
    stats: Option<GradStats>,
    pub(crate) nonfinite: NonFiniteGradients,
    pub(crate) warning: Option<String>,
    pub(crate) fallbacks: usize,
    pub(crate) raised_damping: Vec<(String, f64)>,
    pub(crate) unobserved: Vec<String>,
}

impl Report {
    pub(crate) fn new(verdict: Option<Verdict>, stats: Option<GradStats>) -> Self {
        let nonfinite = stats.as_ref().map_or(&[][..], GradStats::nonfinite).to_vec().into();
        Self {
            verdict,
            stats,
            nonfinite,
            warning: None,
            fallbacks: 0,
            raised_damping: Vec::new(),
            unobserved: Vec::new(),
        }
    }

    /// Whether the guard skipped the step, which leaves weights and state as they were.
    pub fn skipped(&self) -> bool {
        self.verdict == Some(Verdict::Skip)
    }

    /// The norm of all gradients, unscaled and before clipping. `None` without a guard.
    pub fn grad_norm(&self) -> Option<f64> {
        self.stats.as_ref().map(GradStats::norm)
    }

    /// What the guard multiplied the gradients by: 1 if it did not clip, and 0 if it skipped.
    /// `None` without a guard.
    pub fn clip(&self) -> Option<f64> {
        self.verdict.map(|verdict| match verdict {
            Verdict::Apply(multiplier) => multiplier,
            Verdict::Skip => 0.0,
        })
    }

    /// The parameters whose gradients, or whose layers' observations, were not finite. Without
    /// a guard, each such element of a gradient has counted as zero, and on a GPU this call waits
    /// for the step to end.
    pub fn nonfinite(&self) -> &[String] {
        // A device that has failed is the next step's error.
        self.nonfinite.names().unwrap_or_default()
    }

    /// Whether [`nonfinite`](Self::nonfinite) would return without waiting.
    #[doc(hidden)]
    pub fn is_complete(&self) -> bool {
        self.nonfinite.is_known()
    }

    /// What the user should be told. An optimizer gives each kind of warning once, and also sends
    /// it to the `log` crate.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// All that the guard saw. `None` without a guard.
    pub fn stats(&self) -> Option<&GradStats> {
        self.stats.as_ref()
    }

    /// How many decompositions failed, so that a matrix method kept its last good one.
    pub fn fallbacks(&self) -> usize {
        self.fallbacks
    }

    /// The layers of [`Kfac`](crate::Kfac) in which that happened, each by the name of its weight
    /// and with its damping from now on.
    pub fn raised_damping(&self) -> &[(String, f64)] {
        &self.raised_damping
    }

    /// The layers of [`Kfac`](crate::Kfac) that took AdamW's step, since nothing has ever been
    /// observed of them.
    pub fn unobserved(&self) -> &[String] {
        &self.unobserved
    }
}
