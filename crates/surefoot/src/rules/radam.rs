//! RAdam (Liu et al. 2020): Adam, once its second moment has seen enough gradients to be trusted.
//!
//! ```text
//! rho = rho_max - 2 t beta2^t / (1 - beta2^t),   rho_max = 2 / (1 - beta2) - 1
//! r   = sqrt((rho - 4) (rho - 2) rho_max / ((rho_max - 4) (rho_max - 2) rho))
//! w  -= lr * m^ * r * sqrt(1 - beta2^t) / (sqrt(v) + eps)   if rho > 5,   else   lr * m^
//! ```
//!
//! As in PyTorch, the threshold is 5 where the paper has 4, and `eps` is added before the correction.

use super::prelude::*;

options! {
    /// Rectified Adam, which needs no warm-up, with PyTorch's options and defaults.
    pub struct RAdam {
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

fields! {
    pub(crate) struct Coefficients { stride, adaptive, eps }
}

impl Rule for RAdam {
    type Coefficients<T> = (Coefficients<T>, (Averaging<T>, Decay<T>));
    type State<T> = Moments<T>;

    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64> {
        let ((beta1, beta2), lr) = (self.betas, clock.rate(self.lr));
        let (filled, rho_max) = (clock.filled(beta2), 2.0 / (1.0 - beta2) - 1.0);
        let rho = rho_max - 2.0 * clock.step() * libm::pow(beta2, clock.step()) / filled;
        let stride = lr / clock.filled(beta1);
        let own = if rho > 5.0 {
            let rectifier =
                (rho - 4.0) * (rho - 2.0) * rho_max / ((rho_max - 4.0) * (rho_max - 2.0) * rho);
            Coefficients {
                stride: stride * (rectifier * filled).sqrt(),
                adaptive: 1.0,
                eps: self.eps,
            }
        } else {
            // A denominator of exactly 1.
            Coefficients { stride, adaptive: 0.0, eps: 1.0 }
        };
        (
            own,
            (
                Averaging::new(self.betas),
                Decay::new(lr, self.weight_decay, self.decoupled_weight_decay),
            ),
        )
    }

    #[inline(always)]
    fn update<L: Lane>(
        (k, (averaging, decay)): &Self::Coefficients<L>,
        weight: L,
        grad: L,
        s: &mut Moments<L>,
    ) -> L {
        s.take_in(averaging, weight.mul_add(decay.l2, grad));
        descend(
            weight,
            decay.keep,
            k.stride,
            s.exp_avg / denominator(s.exp_avg_sq, k.adaptive, k.eps),
        )
    }
}
