//! Adan (Xie et al. 2022), as in Optax.
//!
//! ```text
//! c = g - last g        0 at first
//! m, v and n average g, c and (g + (1 - beta2) c)^2, and decay by beta1, beta2 and beta3
//! d = (m^ + (1 - beta2) v^) / (sqrt(n^ + eps_root) + eps)
//! ```
//!
//! Each beta is a decay rate, which the paper writes as `1 - beta`. Optax weights `c` by one less
//! that rate, as here; the authors' code weights it by the rate itself.

use super::prelude::*;

options! {
    /// Adaptive Nesterov momentum (Xie et al. 2022), with Optax's options and defaults. Each beta
    /// is a decay rate: the paper's `1 - beta`.
    pub struct Adan as "Adan(lr, betas, eps, eps_root, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient, of its change, and of the square.
        betas: (f64, f64, f64) = (0.98, 0.92, 0.99), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Added under the denominator's root.
        eps_root: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients {
        has_last, rate1, rate2, beta3, rate3, of_average, of_change, unbias, eps_root, eps,
    }
    pub(crate) struct State { exp_avg, exp_avg_diff, exp_avg_sq, last_grad }
}

impl Rule for Adan {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn coefficients(&self, clock: &mut Clock) -> Coefficients<f64> {
        let (beta1, beta2, beta3) = self.betas;
        Coefficients {
            has_last: flag(!clock.is_first),
            rate1: 1.0 - beta1,
            rate2: 1.0 - beta2,
            beta3,
            rate3: 1.0 - beta3,
            of_average: 1.0 / clock.bias_correction(beta1),
            of_change: (1.0 - beta2) / clock.bias_correction(beta2),
            unbias: 1.0 / clock.bias_correction(beta3),
            eps_root: self.eps_root,
            eps: self.eps,
        }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        let change = (grad - s.last_grad) * k.has_last;
        s.last_grad = grad;
        s.exp_avg = s.exp_avg.lerp(grad, k.rate1);
        s.exp_avg_diff = s.exp_avg_diff.lerp(change, k.rate2);
        s.exp_avg_sq = add_square(s.exp_avg_sq * k.beta3, k.rate3, change.mul_add(k.rate2, grad));
        let ahead = s.exp_avg.mul_add(k.of_average, s.exp_avg_diff * k.of_change);
        let root = s.exp_avg_sq.mul_add(k.unbias, k.eps_root).sqrt();
        ahead / (root + nonzero(k.eps))
    }
}
