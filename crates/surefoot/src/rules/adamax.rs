//! Adamax (Kingma and Ba 2015), as in PyTorch: Adam with a decaying maximum in place of the root
//! mean square.
//!
//! ```text
//! m = beta1 * m + (1 - beta1) * g
//! u = max(beta2 * u, |g| + eps)
//! d = m^ / u
//! ```

use super::prelude::*;

options! {
    /// Adamax, with PyTorch's options and defaults.
    pub struct Adamax as "Adamax(lr, betas, eps, weight_decay, foreach)" {
        /// The learning rate.
        lr: f64 = 2e-3, RATE;
        /// The decay rates of the gradient's average and of its largest magnitude.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the gradient's magnitude.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { rate1, beta2, eps, gain }
    pub(crate) struct State { exp_avg, exp_inf }
}

impl Rule for Adamax {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn has_l2_penalty(&self) -> bool {
        true
    }

    fn coefficients(&self, clock: &mut Clock) -> Coefficients<f64> {
        let (beta1, beta2) = self.betas;
        let gain = 1.0 / clock.bias_correction(beta1);
        Coefficients { rate1: 1.0 - beta1, beta2, eps: self.eps, gain }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        s.exp_avg = s.exp_avg.lerp(grad, k.rate1);
        s.exp_inf = (s.exp_inf * k.beta2).max(grad.abs() + k.eps);
        s.exp_avg * k.gain / nonzero(s.exp_inf)
    }
}
