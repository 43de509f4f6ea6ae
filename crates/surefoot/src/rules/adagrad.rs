//! Adagrad (Duchi et al. 2011), as in PyTorch.
//!
//! ```text
//! s += g^2
//! d  = g / (sqrt(s) + eps) / (1 + (t - 1) * lr_decay)
//! ```

use super::prelude::*;

options! {
    /// Adagrad, with PyTorch's options and defaults.
    pub struct Adagrad
        as "Adagrad(lr, lr_decay, weight_decay, initial_accumulator_value, eps, foreach)"
    {
        /// The learning rate.
        lr: f64 = 1e-2, RATE;
        /// Divides the learning rate by 1 plus this times the steps taken.
        lr_decay: f64 = 0.0, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// Where the sum of squared gradients starts.
        initial_accumulator_value: f64 = 0.0, NON_NEGATIVE;
        /// Added to the denominator.
        eps: f64 = 1e-10, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { eps, gain }
    pub(crate) struct State { sum }
}

impl Rule for Adagrad {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn has_l2_penalty(&self) -> bool {
        true
    }

    fn updates_rows(&self) -> bool {
        self.weight_decay == 0.0
    }

    fn start(&self, step: &mut Recorder<'_>) {
        if self.initial_accumulator_value != 0.0 {
            step.fill("sum", self.initial_accumulator_value);
        }
    }

    fn coefficients(&self, clock: &mut Clock) -> Coefficients<f64> {
        Coefficients { eps: self.eps, gain: 1.0 / (1.0 + (clock.step() - 1.0) * self.lr_decay) }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        s.sum = saturate(grad.mul_add(grad, s.sum));
        grad * k.gain / (s.sum.sqrt() + nonzero(k.eps))
    }
}
