//! What a step tells its caller.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use surefoot_kernels::Result;
use surefoot_kernels::pool::lock;
use surefoot_kernels::program::NonFiniteGradients;

use crate::GradStats;
use crate::guard::{GuardState, QueuedStats, Verdict, spike_sources};
use crate::state::Counters;

/// The kinds of warning. An engine gives each once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Warning {
    Zeroed,
    SkippedStep,
    SkippedSpike,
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
            Warning::SkippedSpike => {
                "the gradient is far larger than of late, so the step was skipped"
            }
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
    /// The warnings that have been given before it.
    warned: Vec<Warning>,
    /// What its parameters' counters were, in the order of the plan. A skip restores them.
    pub earlier_counters: Vec<Counters>,
    outcome: OnceLock<(Report, Result<GuardState>)>,
}

impl QueuedStep {
    pub(crate) fn new(
        stats: QueuedStats,
        guard: GuardState,
        warned: Vec<Warning>,
        earlier_counters: Vec<Counters>,
    ) -> Self {
        Self { stats: stats.into(), guard, warned, earlier_counters, outcome: OnceLock::new() }
    }

    /// The report, and the guard after the step. This waits, and fails only if the device has.
    pub fn outcome(&self) -> &(Report, Result<GuardState>) {
        self.outcome.get_or_init(|| {
            let stats = lock(&self.stats).wait();
            match stats.and_then(|stats| Report::judged(&self.guard, stats)) {
                Ok((mut report, next)) => {
                    let warning = report.skip_warning(self.guard.is_finding_scale());
                    report.warning = warning
                        .filter(|(kind, _)| !self.warned.contains(kind))
                        .map(|(kind, name)| kind.text(name));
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

/// Why a step was skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// A gradient, or something that K-FAC observed, was infinite or NaN.
    NonFinite,
    /// The norm was a [`Spike`](crate::Spike).
    Spike,
}

/// The Euclidean norms of one parameter in a [monitored](crate::Optimizer::set_monitoring) step.
/// The squares are added in the weight's arithmetic, so in `f32` an element under 1e-22 counts as 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorNorms {
    /// The parameter's name.
    pub name: String,
    /// Of its gradient, unscaled and before clipping.
    pub grad_norm: f64,
    /// Of its weight before the step.
    pub weight_norm: f64,
    /// Of the change of its weight, decay included, before any rounding to half width.
    pub update_norm: f64,
}

impl TensorNorms {
    /// The norm of the change over that of the weight. It is 0 if nothing changed.
    pub fn update_ratio(&self) -> f64 {
        if self.update_norm == 0.0 { 0.0 } else { self.update_norm / self.weight_norm }
    }
}

/// What happened in one step. If that ran on a GPU, reading it may wait.
#[derive(Clone, Debug)]
pub struct Report {
    /// If there is one, its report takes the place of this.
    pub(crate) queued: Option<Arc<QueuedStep>>,
    verdict: Option<Verdict>,
    stats: Option<GradStats>,
    /// The limit that the norm has passed, if it is a spike.
    spike_limit: Option<f64>,
    pub(crate) monitored: Vec<TensorNorms>,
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
                it.spike_limit,
                &it.monitored,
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
            spike_limit: None,
            monitored: Vec::new(),
            nonfinite,
            warning: None,
            fallbacks: 0,
            raised_damping: Vec::new(),
            unobserved: Vec::new(),
        }
    }

    /// The report of a guard's verdict, and the guard as it will be once that has been carried out.
    pub(crate) fn judged(guard: &GuardState, stats: GradStats) -> Result<(Self, GuardState)> {
        let ((verdict, next), spike_limit) = (guard.judge(&stats)?, guard.passed_limit(&stats));
        Ok((Self { spike_limit, ..Self::new(Some(verdict), Some(stats)) }, next))
    }

    /// Takes in what was found while some of the step's parameters were updated.
    pub(crate) fn add_part(&mut self, part: Self) {
        self.nonfinite = std::mem::take(&mut self.nonfinite).and(part.nonfinite);
        self.fallbacks += part.fallbacks;
        self.monitored.extend(part.monitored);
    }

    /// Without a guard, the monitor's sums have seen 0 in place of what was not finite.
    pub(crate) fn mark_nonfinite_gradients(&mut self) {
        if self.monitored.is_empty() {
            return;
        }
        let names = HashSet::<_>::from_iter(self.nonfinite.names().unwrap_or_default());
        let marked = self.monitored.iter_mut().filter(|it| names.contains(&it.name));
        marked.for_each(|it| it.grad_norm = f64::INFINITY);
    }

    /// The warning that a skip calls for, with the parameter to name. An overflow may be explained by
    /// a loss scale that is still too high.
    pub(crate) fn skip_warning(&self, explains_overflow: bool) -> Option<(Warning, Option<&str>)> {
        match self.skip_reason()? {
            SkipReason::Spike => Some((Warning::SkippedSpike, self.spikes().first().copied())),
            SkipReason::NonFinite if explains_overflow => None,
            SkipReason::NonFinite => {
                Some((Warning::SkippedStep, self.nonfinite().first().map(|it| &**it)))
            }
        }
    }

    /// Whether the guard skipped the step, which leaves weights and state as they were.
    pub fn skipped(&self) -> bool {
        self.known().verdict == Some(Verdict::Skip)
    }

    /// Why it did.
    pub fn skip_reason(&self) -> Option<SkipReason> {
        let reason = self.spike_limit().map_or(SkipReason::NonFinite, |_| SkipReason::Spike);
        self.skipped().then_some(reason)
    }

    /// If the norm was a [`Spike`](crate::Spike), the largest that would not have been one.
    pub fn spike_limit(&self) -> Option<f64> {
        self.known().spike_limit
    }

    /// The fewest parameters without whose gradients there would have been no spike, largest first.
    pub fn spikes(&self) -> Vec<&str> {
        self.spike_limit().map_or(Vec::new(), |limit| spike_sources(self.grad_norms(), limit))
    }

    /// The name and the norm of each gradient that the guard saw, unscaled and before clipping.
    pub fn grad_norms(&self) -> impl Iterator<Item = (&str, f64)> {
        self.stats().into_iter().flat_map(GradStats::norms)
    }

    /// Each parameter's norms, if the step was [monitored](crate::Optimizer::set_monitoring) and
    /// applied.
    pub fn monitored(&self) -> &[TensorNorms] {
        &self.monitored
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
