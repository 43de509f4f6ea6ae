//! Adam (Kingma and Ba 2015), AdamW (Loshchilov and Hutter 2019) and AMSGrad (Reddi et al. 2018).
//!
//! ```text
//! m = beta1 * m + (1 - beta1) * g
//! v = beta2 * v + (1 - beta2) * g^2        AMSGrad divides by the largest v so far
//! d = m^ / (sqrt(v^) + eps)
//! ```
//!
//! As in PyTorch, AdamW's decay is scaled by the learning rate, which the paper's is not.

use super::prelude::*;

options! {
    /// Adam (Kingma and Ba 2015), with PyTorch's options and defaults.
    pub struct Adam as "Adam(lr, betas, eps, weight_decay, amsgrad)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient unless it is decoupled.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// Divides by the largest second moment so far, at the cost of a third slot.
        amsgrad: bool = false;
        /// Shrinks the weight directly, as [`AdamW`] does.
        decoupled_weight_decay: bool = false;
    }
}

options! {
    /// Adam with decoupled weight decay (Loshchilov and Hutter 2019), with PyTorch's options and
    /// defaults.
    pub struct AdamW as "AdamW(lr, betas, eps, weight_decay, amsgrad)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.01, NON_NEGATIVE;
        /// Divides by the largest second moment so far, at the cost of a third slot.
        amsgrad: bool = false;
    }
}

fields! {
    pub(crate) struct Peak { max_exp_avg_sq }
}

impl Rule for Adam {
    type Coefficients<T> = AdamCoefficients<T>;
    type State<T> = (Moments<T>, Peak<T>);

    const FUSES_TRACKED_HALVES: bool = true;

    fn has_l2_penalty(&self) -> bool {
        !self.decoupled_weight_decay
    }

    fn keeps(&self, slot: &str) -> bool {
        self.amsgrad || slot != "max_exp_avg_sq"
    }

    fn coefficients(&self, clock: &mut Clock) -> AdamCoefficients<f64> {
        AdamCoefficients::new(self.betas, self.eps, clock)
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &AdamCoefficients<L>, grad: L, (s, peak): &mut Self::State<L>) -> L {
        s.take_in(k, grad);
        // Without AMSGrad the peak reads as zero, so this is the second moment itself.
        peak.max_exp_avg_sq = s.exp_avg_sq.max(peak.max_exp_avg_sq);
        k.divide(s.exp_avg * k.gain, peak.max_exp_avg_sq)
    }
}

impl AdamW {
    /// AdamW for the tensors that another method does not take, with the options that all share.
    pub(crate) fn beside(method: &dyn Options, lr: f64, betas: (f64, f64), eps: f64) -> Self {
        let Common { weight_decay, cautious_weight_decay, average, maximize, .. } = method.common();
        Self {
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad: false,
            cautious_weight_decay,
            average,
            maximize,
        }
    }

    fn as_adam(&self) -> Adam {
        let &Self {
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            cautious_weight_decay,
            average,
            maximize,
        } = self;
        Adam {
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            decoupled_weight_decay: true,
            cautious_weight_decay,
            average,
            maximize,
        }
    }
}

/// It runs Adam's kernels, so that they are compiled once.
impl Method for AdamW {
    fn slots(&self, slots: &mut SlotList<'_>) {
        self.as_adam().slots(slots);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        self.as_adam().record(step);
    }
}
