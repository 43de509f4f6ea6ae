//! Sophia (Liu et al. 2024): momentum over an estimate of the Hessian's diagonal, clipped.
//!
//! ```text
//! now and then:  h = beta2 * h + (1 - beta2) * estimate
//! m = beta1 * m + (1 - beta1) * g
//! d = clamp(m / max(rho * h, eps), -1, 1)
//! ```
//!
//! As in the paper, and unlike Optax, `m` has no bias correction.

use super::prelude::*;

options! {
    /// Sophia (Liu et al. 2024): momentum over `rho` times the Hessian's diagonal, clipped to 1.
    ///
    /// Call [`update_hessian`](crate::Optimizer::update_hessian) about every 10 steps. Without a
    /// Hessian it can only follow the momentum's sign, so the 20th such step is refused.
    pub struct Sophia as "Sophia(lr, betas, rho, eps, weight_decay)" {
        /// The learning rate, which is also the most that a step moves any weight.
        lr: f64 = 1e-4, RATE;
        /// The decay rates of the averages of the gradient and of the Hessian's diagonal.
        betas: (f64, f64) = (0.965, 0.99), DECAY;
        /// Multiplies the Hessian. The larger it is, the fewer updates are clipped.
        rho: f64 = 0.04, NON_NEGATIVE;
        /// The least denominator.
        eps: f64 = 1e-15, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

impl Method for Sophia {
    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.moment("exp_avg");
        slots.moment("hessian");
    }

    fn supplied_slot(&self) -> Option<SuppliedSlot> {
        let advice = "sophia has no Hessian, so call update_hessian about every 10 steps";
        Some(SuppliedSlot { name: "hessian", due_at_step: 20, advice })
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let k = Coefficients { rate: 1.0 - self.betas.0, rho: self.rho, eps: self.eps };
        step.finish::<Self>(k, Operands { grad: step.grad(), ..step.state() });
    }

    fn takes_hessian(&self) -> bool {
        true
    }

    fn record_action(&self, action: Action, step: &mut Recorder<'_>) {
        let (beta, rate) = (self.betas.1, 1.0 - self.betas.1);
        let k = match action {
            Action::HessianFromGradient(factor) => {
                Shares { beta, of_value: 0.0, of_square: rate * factor }
            }
            _ => Shares { beta, of_value: rate, of_square: 0.0 },
        };
        step.sweep::<Curvature>(k, Estimate { hessian: step.slot("hessian"), given: step.grad() });
    }
}

fields! {
    pub(crate) struct Coefficients { rate, rho, eps }
    pub(crate) struct Operands { grad: Gradient, exp_avg, hessian: Read }
    struct Shares { beta, of_value, of_square }
    struct Estimate { hessian, given: Gradient }
}

impl Direction for Sophia {
    type Coefficients<T> = Coefficients<T>;
    type Operands<T> = Operands<T>;

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, _: L, x: &mut Operands<L>) -> L {
        x.exp_avg = x.exp_avg.lerp(x.grad, k.rate);
        // Callers also write the Hessian into the state themselves, past every check.
        let ratio = x.exp_avg / (finite_or_zero(x.hessian) * k.rho).max(nonzero(k.eps));
        ratio.min(ratio.lit(1.0)).max(ratio.lit(-1.0))
    }
}

formulas! {
    fn Curvature<L>(k: Shares<L>, x: Estimate<L>) {
        let kept = finite_or_zero(x.hessian) * k.beta;
        x.hessian = add_square(x.given.mul_add(k.of_value, kept), k.of_square, x.given);
    }
}
