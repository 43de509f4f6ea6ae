//! RAdam (Liu et al. 2020): Adam, once its second moment has seen enough gradients to be trusted.
//!
//! ```text
//! rho = rho_max - 2 t beta2^t / (1 - beta2^t),   rho_max = 2 / (1 - beta2) - 1
//! r   = sqrt((rho - 4) (rho - 2) rho_max / ((rho_max - 4) (rho_max - 2) rho))
//! d   = m^ * r * sqrt(1 - beta2^t) / (sqrt(v) + eps)   if rho > 5,   else   m^
//! ```
//!
//! As in PyTorch, the threshold is 5 where the paper has 4, and `eps` is added before the correction.

use super::prelude::*;

options! {
    /// Rectified Adam, which needs no warm-up, with PyTorch's options and defaults.
    pub struct RAdam as "RAdam(lr, betas, eps, weight_decay, decoupled_weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient unless it is decoupled.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// Shrinks the weight directly, as [`AdamW`](crate::AdamW) does.
        decoupled_weight_decay: bool = false;
    }
}

impl Rule for RAdam {
    type Coefficients<T> = AdamCoefficients<T>;
    type State<T> = Moments<T>;

    fn has_l2_penalty(&self) -> bool {
        !self.decoupled_weight_decay
    }

    fn coefficients(&self, clock: &mut Clock) -> AdamCoefficients<f64> {
        let (adam, beta2) = (AdamCoefficients::new(self.betas, self.eps, clock), self.betas.1);
        let (correction, rho_max) = (clock.bias_correction(beta2), 2.0 / (1.0 - beta2) - 1.0);
        let rho = rho_max - 2.0 * clock.step() * libm::pow(beta2, clock.step()) / correction;
        if rho <= 5.0 {
            // A denominator of exactly 1.
            return AdamCoefficients { unbias: 0.0, eps: 1.0, ..adam };
        }
        let rectifier =
            (rho - 4.0) * (rho - 2.0) * rho_max / ((rho_max - 4.0) * (rho_max - 2.0) * rho);
        AdamCoefficients { gain: adam.gain * (rectifier * correction).sqrt(), unbias: 1.0, ..adam }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &AdamCoefficients<L>, grad: L, s: &mut Moments<L>) -> L {
        s.take_in(k, grad);
        s.direction(k)
    }
}
