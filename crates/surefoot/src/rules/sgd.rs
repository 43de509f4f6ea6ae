//! Stochastic gradient descent with momentum, as in PyTorch.
//!
//! ```text
//! b = momentum * b + (1 - dampening) * g        the first b is g itself
//! d = b,  or with Nesterov  d = g + momentum * b
//! ```

use super::prelude::*;

options! {
    /// Stochastic gradient descent, with PyTorch's options and defaults.
    pub struct Sgd as "SGD(lr, momentum, dampening, weight_decay, nesterov)" {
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
    pub(crate) struct Coefficients { momentum, undampened, of_grad, of_buffer }
    pub(crate) struct State { momentum_buffer }
}

impl Rule for Sgd {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    /// It squares nothing, and a rate can make up for a gradient of any size.
    const CLAMPS_GRADIENT: bool = false;

    fn validate_start(&self) -> Result<()> {
        let suited = self.momentum > 0.0 && self.dampening == 0.0;
        ensure!(
            suited || !self.nesterov,
            InvalidOption,
            "nesterov needs momentum and no dampening"
        );
        Ok(())
    }

    fn has_l2_penalty(&self) -> bool {
        true
    }

    fn updates_rows(&self) -> bool {
        self.momentum == 0.0 && self.weight_decay == 0.0
    }

    fn keeps(&self, _: &str) -> bool {
        self.momentum != 0.0
    }

    fn coefficients(&self, clock: &mut Clock) -> Coefficients<f64> {
        let undamped = clock.is_first || self.momentum == 0.0;
        Coefficients {
            momentum: self.momentum * flag(!clock.is_first),
            undampened: if undamped { 1.0 } else { 1.0 - self.dampening },
            of_grad: flag(self.nesterov),
            of_buffer: if self.nesterov { self.momentum } else { 1.0 },
        }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        s.momentum_buffer = grad.mul_add(k.undampened, s.momentum_buffer * k.momentum);
        s.momentum_buffer.mul_add(k.of_buffer, grad * k.of_grad)
    }
}
