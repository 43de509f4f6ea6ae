//! Adadelta (Zeiler 2012), as in PyTorch.
//!
//! ```text
//! v = rho * v + (1 - rho) * g^2
//! d = sqrt(u + eps) / sqrt(v + eps) * g
//! u = rho * u + (1 - rho) * d^2
//! ```

use super::prelude::*;

options! {
    /// Adadelta (Zeiler 2012), with PyTorch's options and defaults.
    pub struct Adadelta as "Adadelta(lr, rho, eps, weight_decay, foreach)" {
        /// The learning rate.
        lr: f64 = 1.0, RATE;
        /// The decay rate of the averages of the squared gradient and the squared direction.
        rho: f64 = 0.9, FRACTION;
        /// Added to both averages. It sets the size of the first steps.
        eps: f64 = 1e-6, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { rho, rate, eps }
    pub(crate) struct State { square_avg, acc_delta }
}

impl Rule for Adadelta {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    fn has_l2_penalty(&self) -> bool {
        true
    }

    fn coefficients(&self, _: &mut Clock) -> Coefficients<f64> {
        Coefficients { rho: self.rho, rate: 1.0 - self.rho, eps: self.eps }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        s.square_avg = add_square(s.square_avg * k.rho, k.rate, grad);
        let normalised = grad / (s.square_avg + nonzero(k.eps)).sqrt();
        let direction = (s.acc_delta + k.eps).sqrt() * normalised;
        s.acc_delta = add_square(s.acc_delta * k.rho, k.rate, direction);
        direction
    }
}
