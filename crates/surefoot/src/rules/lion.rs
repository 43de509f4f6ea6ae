//! Lion (Chen et al. 2023).
//!
//! ```text
//! d = sign(beta1 * m + (1 - beta1) * g)        sign(0) = 0
//! m = beta2 * m + (1 - beta2) * g
//! ```

use super::prelude::*;

options! {
    /// Lion (Chen et al. 2023): the sign of a momentum. It wants a rate 3 to 10 times lower than
    /// AdamW's, and a decay that much higher.
    pub struct Lion as "Lion(lr, betas, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-4, RATE;
        /// The momentum's share in the direction, and its decay rate.
        betas: (f64, f64) = (0.9, 0.99), DECAY;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { rate1, rate2 }
    pub(crate) struct State { exp_avg }
}

impl Rule for Lion {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn coefficients(&self, _: &mut Clock) -> Coefficients<f64> {
        Coefficients { rate1: 1.0 - self.betas.0, rate2: 1.0 - self.betas.1 }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        let direction = s.exp_avg.lerp(grad, k.rate1).sign();
        s.exp_avg = s.exp_avg.lerp(grad, k.rate2);
        direction
    }
}
