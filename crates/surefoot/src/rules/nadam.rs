//! NAdam (Dozat 2016), with the momentum schedule of PyTorch.
//!
//! ```text
//! mu(t) = beta1 * (1 - 0.96^(t * momentum_decay) / 2),   P(t) = mu(1) * ... * mu(t)
//! d = (mu(t+1) * m / (1 - P(t+1)) + (1 - mu(t)) * g / (1 - P(t))) / (sqrt(v^) + eps)
//! ```
//!
//! `m`, `v` and weight decay are Adam's.

use super::prelude::*;

options! {
    /// Adam with Nesterov momentum, with PyTorch's options and defaults.
    pub struct NAdam
        as "NAdam(lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay)"
    {
        /// The learning rate.
        lr: f64 = 2e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// An L2 penalty, added to the gradient unless it is decoupled.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// How fast the momentum rises from half of `beta1` to all of it.
        momentum_decay: f64 = 4e-3, NON_NEGATIVE;
        /// Shrinks the weight directly, as [`AdamW`](crate::AdamW) does.
        decoupled_weight_decay: bool = false;
    }
}

fields! {
    pub(crate) struct Coefficients { of_average, of_grad }
}

impl Rule for NAdam {
    type Coefficients<T> = (Coefficients<T>, AdamCoefficients<T>);
    type State<T> = Moments<T>;

    const SCALARS: &[(&str, f64)] = &[("mu_product", 1.0)];

    fn has_l2_penalty(&self) -> bool {
        !self.decoupled_weight_decay
    }

    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64> {
        let mu =
            |step: f64| self.betas.0 * (1.0 - 0.5 * libm::pow(0.96, step * self.momentum_decay));
        let (now, next) = (mu(clock.step()), mu(clock.step() + 1.0));
        let product = *clock.scalar("mu_product") * now;
        clock.set_rounded("mu_product", product);
        let (of_average, of_grad) = (next / (1.0 - product * next), (1.0 - now) / (1.0 - product));
        (Coefficients { of_average, of_grad }, AdamCoefficients::new(self.betas, self.eps, clock))
    }

    #[inline(always)]
    fn direction<L: Lane>((k, adam): &Self::Coefficients<L>, grad: L, s: &mut Moments<L>) -> L {
        s.take_in(adam, grad);
        adam.divide(s.exp_avg.mul_add(k.of_average, grad * k.of_grad), s.exp_avg_sq)
    }
}
