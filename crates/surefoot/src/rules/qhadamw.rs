//! Quasi-hyperbolic Adam (Ma and Yarats 2019), with decoupled decay.
//!
//! ```text
//! d = ((1 - nu1) g + nu1 m) / (sqrt((1 - nu2) g^2 + nu2 v) + eps)
//! ```
//!
//! As in the authors' code, `m` and `v` are stored corrected: each gradient enters with the
//! reciprocal of the average's total weight, which stays right when the betas change.

use super::prelude::*;

options! {
    /// AdamW that mixes the plain gradient into both averages. With the default `nus` it is AdamW.
    pub struct QHAdamW as "QHAdamW(lr, betas, nus, eps, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// The share of each average in its mix with the gradient. The paper suggests `(0.7, 1.0)`.
        nus: (f64, f64) = (1.0, 1.0), FRACTION;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { nu1, rest1, nu2, rest2 }
}

impl Rule for QHAdamW {
    type Coefficients<T> = (Coefficients<T>, AdamCoefficients<T>);
    type State<T> = Moments<T>;

    const SCALARS: &[(&str, f64)] = &[("beta1_weight", 0.0), ("beta2_weight", 0.0)];

    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64> {
        let mut corrected = |name, beta: f64| {
            let total = clock.scalar(name);
            *total = 1.0 + beta * *total;
            1.0 - 1.0 / *total
        };
        let betas =
            (corrected("beta1_weight", self.betas.0), corrected("beta2_weight", self.betas.1));
        let (nu1, nu2) = self.nus;
        let adam =
            AdamCoefficients { unbias: 1.0, ..AdamCoefficients::new(betas, self.eps, clock) };
        (Coefficients { nu1, rest1: 1.0 - nu1, nu2, rest2: 1.0 - nu2 }, adam)
    }

    #[inline(always)]
    fn direction<L: Lane>((k, adam): &Self::Coefficients<L>, grad: L, s: &mut Moments<L>) -> L {
        s.take_in(adam, grad);
        let mean = s.exp_avg.mul_add(k.nu1, grad * k.rest1);
        adam.divide(mean, add_square(s.exp_avg_sq * k.nu2, k.rest2, grad))
    }
}
