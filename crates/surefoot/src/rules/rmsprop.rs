//! RMSprop (Tieleman and Hinton 2012), centred as by Graves (2013) on request, as in PyTorch.
//!
//! ```text
//! v = alpha * v + (1 - alpha) * g^2,   centred:  a = alpha * a + (1 - alpha) * g
//! d = momentum * d + g / (sqrt(v - a^2) + eps)
//! ```
//!
//! Rounding can make `v - a^2` negative. It counts as zero here, where PyTorch gives NaN.

use super::prelude::*;

options! {
    /// RMSprop, with PyTorch's options and defaults.
    pub struct RmsProp
        as "RMSprop(lr, alpha, eps, weight_decay, momentum, centered, capturable, foreach, maximize, differentiable)"
    {
        /// The learning rate.
        lr: f64 = 1e-2, RATE;
        /// The decay rate of the average of the squared gradient.
        alpha: f64 = 0.99, FRACTION;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// The share of the last direction that is kept. More than 0 costs a slot.
        momentum: f64 = 0.0, NON_NEGATIVE;
        /// Divides by the gradient's standard deviation, at the cost of a slot.
        centered: bool = false;
    }
}

fields! {
    pub(crate) struct Coefficients { alpha, rate, centring_rate, eps, momentum }
    pub(crate) struct State { square_avg, momentum_buffer, grad_avg }
}

impl Rule for RmsProp {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn has_l2_penalty(&self) -> bool {
        true
    }

    fn keeps(&self, slot: &str) -> bool {
        match slot {
            "momentum_buffer" => self.momentum > 0.0,
            "grad_avg" => self.centered,
            _ => true,
        }
    }

    /// The variance is a small difference of the two averages, which `bf16` would round to nothing.
    fn needs_full_precision(&self, slot: &str) -> bool {
        self.centered && slot != "momentum_buffer"
    }

    fn coefficients(&self, _: &mut Clock) -> Coefficients<f64> {
        let &Self { alpha, eps, momentum, .. } = self;
        let rate = 1.0 - alpha;
        Coefficients { alpha, rate, centring_rate: rate * flag(self.centered), eps, momentum }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        s.square_avg = add_square(s.square_avg * k.alpha, k.rate, grad);
        s.grad_avg = s.grad_avg.lerp(grad, k.centring_rate);
        let variance = s.grad_avg.mul_add(-s.grad_avg, s.square_avg).max(grad.lit(0.0));
        s.momentum_buffer =
            s.momentum_buffer.mul_add(k.momentum, grad / (variance.sqrt() + nonzero(k.eps)));
        s.momentum_buffer
    }
}
