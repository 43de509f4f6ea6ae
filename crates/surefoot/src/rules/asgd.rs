//! Averaged SGD (Polyak and Juditsky 1992), as in PyTorch. The slot `ax` holds the average.
//!
//! ```text
//! w   = w * (1 - lambd * eta) - eta * g          eta starts as lr, and mu as 1
//! ax  = ax + mu * (w - ax)
//! eta = lr / (1 + lambd * lr * t)^alpha,   mu = 1 / max(1, t - t0)
//! ```
//!
//! So a new rate takes effect one step late.

use super::prelude::*;

options! {
    /// SGD with a falling rate and an average of the weights, with PyTorch's options and defaults.
    pub struct Asgd
        as "ASGD(lr, lambd, alpha, t0, weight_decay, foreach, maximize, differentiable, capturable)"
    {
        /// The first learning rate.
        lr: f64 = 1e-2, RATE;
        /// How soon the rate falls. Each step also shrinks the weight by this times the rate.
        lambd: f64 = 1e-4, NON_NEGATIVE;
        /// The power with which the rate falls.
        alpha: f64 = 0.75, NON_NEGATIVE;
        /// The step after which averaging begins.
        t0: f64 = 1e6, FINITE;
        /// An L2 penalty, added to the gradient.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

const FINITE: Range = Range { description: "finite", contains: f64::is_finite };

impl Method for Asgd {
    fn has_decoupled_decay(&self) -> bool {
        false
    }

    fn scalars(&self) -> &'static [(&'static str, f64)] {
        &[("eta", 0.0), ("mu", 1.0)]
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.exact("ax", slots.shape);
    }

    fn start(&self, step: &mut Recorder<'_>) {
        step.clock.set_rounded("eta", step.lr);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let (lr, t) = (step.lr, step.clock.step());
        let [eta, mu] = ["eta", "mu"].map(|name| *step.clock.scalar(name));
        let k = Coefficients { l2: self.weight_decay, keep: 1.0 - self.lambd * eta, eta, mu };
        step.update::<Self>(k, Operands { grad: step.grad(), ax: step.slot("ax") });
        step.clock.set_rounded("eta", lr / libm::pow(1.0 + self.lambd * lr * t, self.alpha));
        step.clock.set_rounded("mu", 1.0 / (t - self.t0).max(1.0));
    }
}

fields! {
    pub(crate) struct Coefficients { l2, keep, eta, mu }
    pub(crate) struct Operands { grad: Gradient, ax: Update }
}

impl Update for Asgd {
    type Coefficients<T> = Coefficients<T>;
    type Operands<T> = Operands<T>;

    /// As under SGD.
    const CLAMPS_GRADIENT: bool = false;

    #[inline(always)]
    fn new_weight<L: Lane>(k: &Coefficients<L>, weight: L, x: &mut Operands<L>) -> L {
        let grad = weight.zero_unless(k.l2.is_set()).mul_add(k.l2, x.grad);
        let weight = grad.mul_add(-k.eta, weight * k.keep);
        x.ax = L::select(k.mu.eq(k.mu.lit(1.0)), weight, x.ax.lerp(weight, k.mu));
        weight
    }
}
