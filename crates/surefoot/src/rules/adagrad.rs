//! Adagrad (Duchi et al. 2011), as in PyTorch.
//!
//! ```text
//! g += weight_decay * w
//! s += g^2
//! w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
//! ```

use super::prelude::*;

options! {
    /// Adagrad, with PyTorch's options and defaults.
    pub struct Adagrad {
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
    pub(crate) struct Coefficients { l2, head_start, eps, lr }
    pub(crate) struct State { sum }
}

impl Rule for Adagrad {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn coefficients(&self, clock: &mut Clock) -> Coefficients<f64> {
        Coefficients {
            l2: self.weight_decay,
            head_start: self.initial_accumulator_value * flag(clock.fresh),
            eps: self.eps,
            lr: clock.rate(self.lr) / (1.0 + (clock.step() - 1.0) * self.lr_decay),
        }
    }

    #[inline(always)]
    fn update<L: Lane>(k: &Coefficients<L>, weight: L, grad: L, s: &mut State<L>) -> L {
        let grad = weight.mul_add(k.l2, grad);
        s.sum = saturate(grad.mul_add(grad, s.sum.max(k.head_start)));
        (grad / (s.sum.sqrt() + nonzero(k.eps))).mul_add(-k.lr, weight)
    }
}
