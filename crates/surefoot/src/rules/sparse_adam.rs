//! Adam for sparse gradients, as in PyTorch. A row that the gradient does not list keeps its
//! moments and its weights, while the step count goes on.
//!
//! ```text
//! d = m^ / (sqrt(v) + eps) * sqrt(1 - beta2^t)
//! ```
//!
//! `m` and `v` are Adam's.

use super::prelude::*;

options! {
    /// Adam on just the rows that a sparse gradient lists, with PyTorch's options and defaults. A
    /// dense gradient lists them all.
    pub struct SparseAdam as "SparseAdam(lr, betas, eps, maximize)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator, before its correction for bias.
        eps: f64 = 1e-8, NON_NEGATIVE;
    }
}

impl Rule for SparseAdam {
    type Coefficients<T> = AdamCoefficients<T>;
    type State<T> = Moments<T>;

    fn updates_rows(&self) -> bool {
        true
    }

    fn coefficients(&self, clock: &mut Clock) -> AdamCoefficients<f64> {
        let adam = AdamCoefficients::new(self.betas, self.eps, clock);
        AdamCoefficients { gain: adam.gain / adam.unbias, unbias: 1.0, ..adam }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &AdamCoefficients<L>, grad: L, s: &mut Moments<L>) -> L {
        s.take_in(k, grad);
        s.direction(k)
    }
}
