//! K-FAC (Martens and Grosse 2015), for convolutions and sequences as in Grosse and Martens (2016),
//! with the trust region of Ba et al. (2017). For a layer `y = W a`, where the bias is a last column
//! of `W` and `a` ends in 1,
//!
//! ```text
//! A  averages  sum(a a') / rows               the sums are over the rows of a batch
//! S  averages  sum(dy dy') * examples         dy is the gradient of the loss, over u
//! p  = sqrt(mean(diag A) / mean(diag S))
//! M  = momentum * M + (1 - momentum) * G / u
//! D  = (S + sqrt(damping) / p)^-1 M^ (A + sqrt(damping) * p)^-1
//! c  = min(1, sqrt(kl_clip / sum(lr^2 <D, M^>)))      the sum is over all layers
//! W  = W * (1 - lr * weight_decay) - lr * c * D
//! ```
//!
//! The unit `u` gives the largest of the first `S` a trace of 1, so the scale of the loss cancels.
//! Momentum comes before the preconditioner, where the papers' comes after, so the trust region
//! bounds the step that is really taken. Nothing is sampled here: `S` is the empirical Fisher's
//! factor, unless the caller's `dy` come from sampled labels. Damping adapts only to failure.

mod averaging;
mod factor;
mod layer;
mod step;
mod sums;

pub(crate) use averaging::{Prior, agree_on_unit};
pub use layer::Form;
pub(crate) use layer::check_bias;
pub(crate) use step::{Member, conclude, record, record_traces};
pub use sums::{Observation, Sums};

use crate::AdamW;
use crate::rules::prelude::*;

options! {
    /// The natural gradient, with each layer's curvature taken as a Kronecker product of two
    /// factors (Martens and Grosse 2015). Parameters outside the observed layers go to AdamW.
    ///
    /// While `kl_clip` binds, it sets the length of the step and `lr` does not. It goes by the
    /// weight's rate. A bias may be in another group, with its own rate, momentum and decay. Observing
    /// is most of the cost, so try a `factor_frequency` of 5 or 10.
    ///
    /// The loss may have any scale. It is measured in a unit, saved as `loss_unit`, which rises if the
    /// output gradients outgrow it. As the loss vanishes, the observations are scaled up to keep the
    /// largest output factor at a trace of 0.03, or a run that had converged would spike.
    ///
    /// - A step whose observations are not finite is skipped, even without a guard. A skip drops the
    ///   batch's observations, and a checkpoint never holds any.
    /// - A guard clips observations with their gradients, and they count for at most 16 times their
    ///   factor. A layer's first one is replaced if the second differs in size by that much.
    /// - A block without an inverse keeps its last. The layer's damping then rises 100 times, and
    ///   each success halves it. The report has `fallbacks` and `raised_damping`.
    /// - A layer without a new observation uses the factors that it has. One that has never had any
    ///   takes AdamW's step, and is reported.
    ///
    /// An m x n layer has 2mn + 2m² + 2n² numbers of state, of which the factors are never narrow.
    /// Observations take m² + n² more, and a step 3mn + m² + n² of scratch, which under `kl_clip` all
    /// layers hold at once.
    ///
    /// # Example
    /// ```
    /// use surefoot::{Kfac, Layer, Optimizer, Param, Tensor};
    ///
    /// let mut optimizer = Optimizer::new(Kfac::new().lr(0.1))?
    ///     .with_layer(Layer::new("fc.weight").bias("fc.bias"))?;
    /// let (mut weight, mut bias) = ([0.5_f32, -0.5], [0.0_f32]);
    ///
    /// // A batch of three: what went into the layer, and the loss's gradient at what came out.
    /// let inputs = Tensor::from_slice(&[3, 2], &[1.0_f32, 0.0, 0.0, 2.0, 1.0, 1.0])?;
    /// let output_grads = Tensor::from_slice(&[3, 1], &[0.1_f32, -0.2, 0.3])?;
    /// optimizer.observe("fc.weight", inputs, output_grads, 3)?;
    /// optimizer.step([
    ///     Param::new("fc.weight", &[1, 2], &mut weight, &[0.4_f32, -0.1]),
    ///     Param::new("fc.bias", &[1], &mut bias, &[0.2_f32]),
    /// ])?;
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub struct Kfac as "KFAC(lr, damping, momentum, weight_decay)" {
        /// The learning rate of the layers.
        lr: f64 = 0.1, RATE;
        /// What is added to the curvature's eigenvalues, roughly: each factor gets a share.
        damping: f64 = 3e-3, POSITIVE;
        /// The decay rate of the average of the gradient.
        momentum: f64 = 0.9, DECAY;
        /// Each step shrinks a weight by this times its learning rate, under AdamW too.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// The most that the step of all layers together may measure, squared, in the curvature.
        kl_clip: Option<f64> = Some(1e-2), POSITIVE;
        /// The decay rate of the factors, for each step that has observations.
        factor_decay: f64 = 0.95, DECAY;
        /// The number of steps from one that takes observations to the next.
        factor_frequency: u64 = 1, AT_LEAST_ONE;
        /// The number of steps from one refresh of the inverses to the next.
        precondition_frequency: u64 = 10, AT_LEAST_ONE;
        /// Each of this many first steps takes observations and has a refresh.
        precondition_warmup: u64 = 10;
        /// Cuts a longer factor into as few diagonal blocks as this allows, of about equal length.
        block_size: Option<usize> = Some(1024), AT_LEAST_ONE;
        /// AdamW's learning rate. Schedules scale it as they do `lr`.
        adamw_lr: f64 = 1e-3, RATE;
        /// AdamW's decay rates.
        adamw_betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to AdamW's denominator.
        adamw_eps: f64 = 1e-8, NON_NEGATIVE;
    }
}

/// The slots of a layer's weight, each for its inputs and then for its outputs.
const FACTORS: [&str; 2] = ["input_factor", "output_factor"];
const INVERSES: [&str; 2] = ["input_inverse", "output_inverse"];

/// How many steps' observations are in the factors.
const OBSERVATIONS: &str = "observations";
/// The unit of the loss, in which the output factor is kept. It is 0 until there is a factor. A
/// factor without a unit comes from a release that had none, and its unit stays 1.
const UNIT: &str = "loss_unit";
/// What stands in for a smaller `damping` since an inverse failed, or 0.
const RAISED_DAMPING: &str = "raised_damping";
/// How many blocks had no inverse at the last refresh.
const FAILED_BLOCKS: &str = "failed_blocks";
/// The [`Form`] that the factors were made for, as 0 or 1. Their shapes need not tell.
const HAS_BIAS: &str = "has_bias";
const TRANSPOSED: &str = "transposed";

/// The numbers that only the weight of a layer keeps.
pub(crate) const LAYER_SCALARS: [&str; 6] =
    [OBSERVATIONS, UNIT, RAISED_DAMPING, FAILED_BLOCKS, HAS_BIAS, TRANSPOSED];

impl Fallback for Kfac {
    type Rule = AdamW;

    fn takes(&self, _: &[usize], is_layer: bool) -> Result<bool> {
        Ok(is_layer)
    }

    fn fallback(&self) -> AdamW {
        AdamW::beside(self, self.adamw_lr, self.adamw_betas, self.adamw_eps)
    }
}

impl Method for Kfac {
    /// A layer has AdamW's slots, to which its [`Form`] adds. So it can take either update at any
    /// step, and its slots do not depend on what has been observed.
    fn slots(&self, slots: &mut SlotList<'_>) {
        self.fallback().slots(slots);
    }

    fn record(&self, _: &mut Recorder<'_>) {
        unreachable!("a layer's weight is recorded together with its bias");
    }
}
