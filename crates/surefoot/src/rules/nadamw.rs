//! NAdamW: Nesterov momentum (Dozat 2016) at a constant `beta1`, with decoupled decay, as in Optax.
//!
//! ```text
//! d = (beta1 * m / (1 - beta1^(t+1)) + (1 - beta1) * g / (1 - beta1^t)) / (sqrt(v^) + eps)
//! ```
//!
//! This is [`NAdam`]'s update with other coefficients.

use super::nadam::Coefficients;
use super::nadam::NAdam;
use super::prelude::*;

options! {
    /// AdamW with Nesterov momentum. Unlike [`NAdam`](crate::NAdam), it has no momentum schedule.
    pub struct NAdamW as "NAdamW(lr, betas, eps, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.01, NON_NEGATIVE;
    }
}

impl Rule for NAdamW {
    type Coefficients<T> = <NAdam as Rule>::Coefficients<T>;
    type State<T> = Moments<T>;

    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64> {
        let beta1 = self.betas.0;
        let of_average = beta1 / (1.0 - libm::pow(beta1, clock.step() + 1.0));
        let of_grad = (1.0 - beta1) / clock.bias_correction(beta1);
        (Coefficients { of_average, of_grad }, AdamCoefficients::new(self.betas, self.eps, clock))
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Self::Coefficients<L>, grad: L, s: &mut Moments<L>) -> L {
        NAdam::direction(k, grad, s)
    }
}
