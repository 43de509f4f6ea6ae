//! What a step tells its caller.

use std::sync::{Arc, Mutex, OnceLock};

use surefoot_kernels::Result;
use surefoot_kernels::pool::lock;
use surefoot_kernels::program::NonFiniteGradients;

use crate::GradStats;
use crate::guard::{GuardState, QueuedStats, Verdict};
use crate::state::Counters;

/// The kinds of warning. An engine gives each once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Warning {
    Zeroed,
    SkippedStep,
    SkippedEstimate,
}

impl Warning {
    pub fn text(self, parameter: Option<&str>) -> String {
        let what = match self {
            Warning::Zeroed => {
                "the gradient has elements that are not finite, which count as 0; a guard would skip \
                 such a step whole"
            }
            Warning::SkippedStep => "the gradient is not finite, so the step was skipped",
            Warning::SkippedEstimate => "the Hessian's estimate is not finite, so it was skipped",
        };
        let subject = parameter.map_or(String::new(), |name| format!("parameter {name:?}: "));
        format!("{subject}{what}. Only each step's report will tell of later ones.")
    }
}

/// A guarded step that a GPU judges by itself. Its front has counted it as applied, and must
/// [settle](crate::engine::Engine::settle) it before the guard or any counter is used again.
#[doc(hidden)]
pub struct QueuedStep {
    stats: Mutex<QueuedStats>,
    guard: GuardState,
    warns: bool,
    /// What its parameters' counters were, in the order of the plan. A skip restores them.
    pub earlier_counters: Vec<Counters>,
    outcome: OnceLock<(Report, Result<GuardState>)>,
}

impl QueuedStep {
    pub(crate) fn new(
        stats: QueuedStats,
        guard: GuardState,
        warns: bool,
        earlier_counters: Vec<Counters>,
    ) -> Self {
        Self { stats: stats.into(), guard, warns, earlier_counters, outcome: OnceLock::new() }
    }

    /// The report, and the guard after the step. This waits, and fails only if the device has.
    pub fn outcome(&self) -> &(Report, Result<GuardState>) {
        self.outcome.get_or_init(|| {
            let stats = lock(&self.stats).wait();
            match stats.and_then(|stats| Ok((self.guard.judge(&stats)?, stats))) {
                Ok(((verdict, next), stats)) => {
                    let mut report = Report::new(Some(verdict), Some(stats));
                    let name = report.nonfinite().first().filter(|_| self.warns);
                    report.warning = name.map(|name| Warning::SkippedStep.text(Some(name)));
                    (report, Ok(next))
                }
                Err(error) => (Report::new(Some(Verdict::Skip), None), Err(error)),
            }
        })
    }
}

impl std::fmt::Debug for QueuedStep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.outcome().fmt(f)
    }
}

/// What happened in one step. If that ran on a GPU, reading it may wait.
#[derive(Clone, Debug)]
pub struct Report {
    /// If there is one, its report takes the place of this.
    pub(crate) queued: Option<Arc<QueuedStep>>,
    verdict: Option<Verdict>,
    stats: Option<GradStats>,
    pub(crate) nonfinite: NonFiniteGradients,
    pub(crate) warning: Option<String>,
    pub(crate) fallbacks: usize,
    pub(crate) raised_damping: Vec<(String, f64)>,
    pub(crate) unobserved: Vec<String>,
}

impl PartialEq for Report {
    fn eq(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(Report::known).map(|it| {
            (
                it.verdict,
                &it.stats,
                &it.nonfinite,
                &it.warning,
                it.fallbacks,
                &it.raised_damping,
                &it.unobserved,
            )
        });
        own == other
    }
}

impl Report {
    fn known(&self) -> &Self {
        self.queued.as_ref().map_or(self, |step| &step.outcome().0)
    }

    /// The step, if its front has yet to settle it.
    #[doc(hidden)]
    pub fn queued(&self) -> Option<&Arc<QueuedStep>> {
        self.queued.as_ref()
    }

    /// Whether a front is to keep what the action has made. This never waits.
    #[doc(hidden)]
    pub fn counts_as_applied(&self) -> bool {
        self.verdict != Some(Verdict::Skip)
    }

    pub(crate) fn new(verdict: Option<Verdict>, stats: Option<GradStats>) -> Self {
        let nonfinite = stats.as_ref().map_or(&[][..], GradStats::nonfinite).to_vec().into();
        Self {
            queued: None,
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
        self.known().verdict == Some(Verdict::Skip)
    }

    /// The norm of all gradients, unscaled and before clipping. `None` without a guard.
    pub fn grad_norm(&self) -> Option<f64> {
        self.stats().map(GradStats::norm)
    }

    /// What the guard multiplied the gradients by: 1 if it did not clip, and 0 if it skipped.
    /// `None` without a guard.
    pub fn clip(&self) -> Option<f64> {
        self.known().verdict.map(|verdict| match verdict {
            Verdict::Apply(multiplier) => multiplier,
            Verdict::Skip => 0.0,
        })
    }

    /// The parameters whose gradients, or whose layers' observations, were not finite. Without
    /// a guard, each such element of a gradient has counted as zero, and on a GPU this call waits
    /// for the step to end.
    pub fn nonfinite(&self) -> &[String] {
        // A device that has failed is the next step's error.
        self.known().nonfinite.names().unwrap_or_default()
    }

    /// Whether [`nonfinite`](Self::nonfinite) would return without waiting.
    #[doc(hidden)]
    pub fn is_complete(&self) -> bool {
        self.queued.is_none() && self.nonfinite.is_known()
    }

    /// What the user should be told. An optimizer gives each kind of warning once, and also sends
    /// it to the `log` crate.
    pub fn warning(&self) -> Option<&str> {
        self.known().warning.as_deref()
    }

    /// All that the guard saw. `None` without a guard.
    pub fn stats(&self) -> Option<&GradStats> {
        self.known().stats.as_ref()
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
