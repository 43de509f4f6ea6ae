//! AdEMAMix (Pagliardini et al. 2024): AdamW with a second, much slower average of the gradient.
//!
//! ```text
//! s = beta3 * s + (1 - beta3) * g        with no bias correction
//! d = (m^ + alpha * s) / (sqrt(v^) + eps)
//! ```
//!
//! During the warm-up `alpha` rises linearly from 0, and the half-life of `s` rises linearly from
//! that of `beta1`.

use super::prelude::*;

options! {
    /// AdamW that also remembers very old gradients (Pagliardini et al. 2024).
    pub struct AdEMAMix as "AdEMAMix(lr, betas, alpha, t_alpha_beta3, eps, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the fast average, of the square's, and of the slow one.
        betas: (f64, f64, f64) = (0.9, 0.999, 0.9999), DECAY;
        /// The weight of the slow average.
        alpha: f64 = 5.0, NON_NEGATIVE;
        /// The steps over which `alpha` and the third beta warm up, usually the whole run.
        t_alpha_beta3: Option<u64> = None, POSITIVE;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { rate3, alpha }
    pub(crate) struct Slow { exp_avg_slow }
}

impl Rule for AdEMAMix {
    type Coefficients<T> = (Coefficients<T>, AdamCoefficients<T>);
    type State<T> = (Moments<T>, Slow<T>);

    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64> {
        let (beta1, beta2, mut beta3) = self.betas;
        let progress =
            self.t_alpha_beta3.map_or(1.0, |steps| (clock.step() / steps as f64).min(1.0));
        if progress < 1.0 {
            // A half-life goes as 1 / ln(beta), which is 0 for a beta of 0.
            let life = (1.0 - progress) / libm::log(beta1) + progress / libm::log(beta3);
            beta3 = libm::exp(1.0 / life).min(beta3);
        }
        let own = Coefficients { rate3: 1.0 - beta3, alpha: self.alpha * progress };
        (own, AdamCoefficients::new((beta1, beta2), self.eps, clock))
    }

    #[inline(always)]
    fn direction<L: Lane>(
        (k, adam): &Self::Coefficients<L>,
        grad: L,
        (s, slow): &mut Self::State<L>,
    ) -> L {
        s.take_in(adam, grad);
        slow.exp_avg_slow = slow.exp_avg_slow.lerp(grad, k.rate3);
        adam.divide(s.exp_avg.mul_add(adam.gain, slow.exp_avg_slow * k.alpha), s.exp_avg_sq)
    }
}
