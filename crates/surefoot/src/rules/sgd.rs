//! Stochastic gradient descent with momentum, as in PyTorch.
//!
//! ```text
//! g += weight_decay * w
//! b  = momentum * b + (1 - dampening) * g        the first b is g itself
//! w -= lr * b,  or with Nesterov  w -= lr * (g + momentum * b)
//! ```

use super::prelude::*;

options! {
    /// Stochastic gradient descent, with PyTorch's options and defaults.
    pub struct Sgd {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The share of the last direction that is kept. With 0 there is no state.
        momentum: f64 = 0.0, NON_NEGATIVE;
        /// The share of each gradient that is kept out of the momentum.
        dampening: f64 = 0.0, FRACTION;
        /// An L2 penalty, added to the gradient.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// Nesterov's form of momentum (Sutskever et al. 2013).
        nesterov: bool = false;
    }
}

fields! {
    pub(crate) struct Coefficients { l2, momentum, intake, of_grad, of_buffer, lr }
    pub(crate) struct State { momentum_buffer }
}

impl Rule for Sgd {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    /// It squares nothing, and a rate can make up for a gradient of any size.
    const CLAMPS_GRADIENT: bool = false;

    fn validate(&self) -> Result<()> {
        let suited = self.momentum > 0.0 && self.dampening == 0.0;
        ensure!(
            suited || !self.nesterov,
            InvalidOption,
            "nesterov needs momentum and no dampening"
        );
        Ok(())
    }

    fn keeps(&self, _: &str) -> bool {
        self.momentum != 0.0
    }

    fn coefficients(&self, clock: &mut Clock) -> Coefficients<f64> {
        let undamped = clock.fresh || self.momentum == 0.0;
        Coefficients {
            l2: self.weight_decay,
            momentum: self.momentum,
            intake: if undamped { 1.0 } else { 1.0 - self.dampening },
            of_grad: flag(self.nesterov),
            of_buffer: if self.nesterov { self.momentum } else { 1.0 },
            lr: clock.rate(self.lr),
        }
    }

    #[inline(always)]
    fn update<L: Lane>(k: &Coefficients<L>, weight: L, grad: L, s: &mut State<L>) -> L {
        let grad = weight.mul_add(k.l2, grad);
        s.momentum_buffer = grad.mul_add(k.intake, s.momentum_buffer * k.momentum);
        s.momentum_buffer.mul_add(k.of_buffer, grad * k.of_grad).mul_add(-k.lr, weight)
    }
}
