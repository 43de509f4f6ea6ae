//! The gradient guard: one look at all gradients, and one verdict on the step.

mod control;
mod loss_scale;
mod spike;
mod state;
mod stats;
mod unguarded;

use surefoot_kernels::{Result, ensure};

pub(crate) use control::Control;
pub use loss_scale::DynamicLossScale;
pub use spike::{NormHistory, Spike, spike_sources};
pub(crate) use state::Verdict;
pub use state::{GuardCounters, GuardState};
pub use stats::GradStats;
pub(crate) use stats::{Inspector, QueuedStats};
pub(crate) use unguarded::BadSteps;

use crate::options::Range;
use crate::{Element, Tensor};
use loss_scale::LossScale;

/// Clips gradients by their joint norm, keeps spikes and non-finite ones out, and undoes a loss scale.
///
/// The guard reads the gradients once and never changes them: its multiplier is applied inside the
/// update.
///
/// ```
/// use surefoot::{Guard, Optimizer, Param, Sgd};
///
/// let mut optimizer = Optimizer::new(Sgd::new().lr(1.0))?.with_guard(Guard::new().max_norm(1.0))?;
/// let mut weight = [0.0_f32; 2];
///
/// let report = optimizer.step([Param::new("w", &[2], &mut weight, &[3.0_f32, 4.0])])?;
/// assert_eq!(report.grad_norm(), Some(5.0));
///
/// let report = optimizer.step([Param::new("w", &[2], &mut weight, &[f32::NAN, 4.0])])?;
/// assert!(report.skipped());
/// assert_eq!(report.nonfinite(), ["w"]);
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Guard {
    max_norm: Option<f64>,
    eps: f64,
    nonfinite: NonFinite,
    max_skips: u64,
    loss_scale: LossScale,
    spike: Option<Spike>,
}

/// What the guard does about a gradient that is infinite or NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NonFinite {
    /// Skips the step, and says so in the report.
    #[default]
    Skip,
    /// Refuses the step with an error of kind [`NonFinite`](crate::ErrorKind::NonFinite).
    Raise,
}

/// How many steps in a row may have gradients that are not finite, unless a guard says otherwise.
pub(crate) const MAX_BAD_STEPS: u64 = 100;

// The guard works in f64, so unlike an algorithm's options these may be of any finite size.
const LIMIT: Range =
    Range { description: "finite and 0 or more", contains: |x| x >= 0.0 && x.is_finite() };
const EPS: Range =
    Range { description: "finite and more than 0", contains: |x| x > 0.0 && x.is_finite() };
const NORM: Range = Range { description: "0 or more", contains: |x| x >= 0.0 };

impl Guard {
    /// A guard that checks finiteness alone, and skips steps that fail.
    pub fn new() -> Self {
        Self {
            max_norm: None,
            eps: 1e-6,
            nonfinite: NonFinite::Skip,
            max_skips: MAX_BAD_STEPS,
            loss_scale: LossScale::Static(1.0),
            spike: None,
        }
    }

    /// Multiplies gradients by `min(1, max_norm / (norm + eps))`. A limit of 0 zeroes them.
    pub fn max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// The `eps` of [`max_norm`](Self::max_norm). The default is `1e-6`.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Chooses between skipping and refusing. The default is to skip.
    pub fn nonfinite(self, nonfinite: NonFinite) -> Self {
        Self { nonfinite, ..self }
    }

    /// Skips at most this many steps in a row, and refuses the next that is not finite. The
    /// default is 100. A dynamic loss scale needs room to shrink: 16 skips, with its defaults.
    pub fn max_skips(self, max_skips: u64) -> Self {
        Self { max_skips, ..self }
    }

    /// Skips or clips a step whose norm is far above the recent ones.
    pub fn spike(self, spike: Spike) -> Self {
        Self { spike: Some(spike), ..self }
    }

    /// Takes gradients to be those of the loss times this fixed number.
    pub fn loss_scale(self, scale: f64) -> Self {
        Self { loss_scale: LossScale::Static(scale), ..self }
    }

    /// Takes gradients to be those of the loss times
    /// [`Optimizer::loss_scale`](crate::Optimizer::loss_scale), and adjusts that after each step.
    pub fn dynamic_loss_scale(self, scale: DynamicLossScale) -> Self {
        Self { loss_scale: LossScale::Dynamic(scale), ..self }
    }

    fn validate(&self) -> Result<()> {
        LIMIT.check("max_norm", &self.max_norm)?;
        EPS.check("the guard's eps", &self.eps)?;
        ensure!(
            !(self.loss_scale.is_dynamic() && self.nonfinite == NonFinite::Raise),
            InvalidOption,
            "a dynamic loss_scale shrinks by skipping steps, so nonfinite cannot be \"raise\""
        );
        self.loss_scale.validate()
    }
}

impl Default for Guard {
    fn default() -> Self {
        Self::new()
    }
}

/// `min(1, max_norm / (norm + eps))`: what clipping multiplies gradients by.
///
/// Gradients with a norm of 0 have nothing to clip, so they get 1 whatever the limit.
pub fn clip_multiplier(norm: f64, max_norm: f64, eps: f64) -> Result<f64> {
    NORM.check("the norm", &norm)?;
    LIMIT.check("max_norm", &max_norm)?;
    EPS.check("eps", &eps)?;
    Ok(if norm == 0.0 { 1.0 } else { (max_norm / (norm + eps)).min(1.0) })
}

/// The Euclidean norm of the finite entries. No square overflows or underflows on the way.
pub fn l2_norm<T: Element>(values: &[T]) -> Result<f64> {
    let tensor = Tensor::from_slice(&[values.len()], values)?;
    Ok(Inspector::default().inspect([("", tensor)], 1.0)?.finite_norm())
}
