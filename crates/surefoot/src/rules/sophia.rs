//! Sophia (Liu et al. 2024): momentum over an estimate of the Hessian's diagonal, clipped.
//!
//! ```text
//! now and then:  h = beta2 * h + (1 - beta2) * estimate
//! m = beta1 * m + (1 - beta1) * g
//! w = w * (1 - lr * weight_decay) - lr * clamp(m / max(rho * h, eps), -1, 1)
//! ```
//!
//! As in the paper, and unlike Optax, `m` has no bias correction.

use super::prelude::*;

options! {
    /// Sophia. Call [`Optimizer::update_hessian`](crate::Optimizer::update_hessian) or its sibling
    /// about every 10 steps. Without a Hessian it can only follow the momentum's sign, so the 20th
    /// such step is refused.
    pub struct Sophia {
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
    fn slots(&self, slots: &mut SlotList<'_>) -> Result<()> {
        slots.moment("exp_avg");
        slots.moment("hessian");
        Ok(())
    }

    fn supplied_slot(&self) -> Option<SuppliedSlot> {
        let advice = "sophia has no Hessian, so call update_hessian about every 10 steps";
        Some(SuppliedSlot { name: "hessian", due_at_step: 20, advice })
    }

    fn record(&self, step: &mut Step<'_>) {
        let (&Self { rho, eps, .. }, lr) = (self, step.clock.rate(self.lr));
        let k = Coefficients {
            rate: 1.0 - self.betas.0,
            rho,
            eps,
            keep: 1.0 - lr * self.weight_decay,
            lr,
        };
        step.sweep::<Update>(k, (Inputs::of(step), step.state()));
    }

    fn action_slots(&self, action: Action, slots: &mut SlotList<'_>) -> Result<()> {
        match action {
            Action::Hessian | Action::HessianFromGradient(_) => self.slots(slots),
            _ => Ok(()),
        }
    }

    fn record_action(&self, action: Action, step: &mut Step<'_>) {
        let (beta, rate) = (self.betas.1, 1.0 - self.betas.1);
        let k = match action {
            Action::HessianFromGradient(factor) => {
                Intake { beta, of_value: 0.0, of_square: rate * factor }
            }
            _ => Intake { beta, of_value: rate, of_square: 0.0 },
        };
        step.sweep::<Curvature>(k, Estimate { hessian: step.slot("hessian"), given: step.grad() });
    }
}

fields! {
    struct Coefficients { rate, rho, eps, keep, lr }
    struct State { exp_avg, hessian: Read }
    struct Intake { beta, of_value, of_square }
    struct Estimate { hessian, given: Gradient }
}

formulas! {
    fn Update<L>(k: Coefficients<L>, (x, s): (Inputs<L>, State<L>)) {
        s.exp_avg = s.exp_avg.lerp(x.grad, k.rate);
        // Callers also write the Hessian into the state themselves, past every check.
        let hessian = finite_or_zero(s.hessian);
        let (ratio, one) = (s.exp_avg / (hessian * k.rho).max(nonzero(k.eps)), k.lr.lit(1.0));
        x.weight = descend(x.weight, k.keep, k.lr, ratio.min(one).max(-one));
    }

    fn Curvature<L>(k: Intake<L>, x: Estimate<L>) {
        let kept = finite_or_zero(x.hessian) * k.beta;
        x.hessian = add_square(x.given.mul_add(k.of_value, kept), k.of_square, x.given);
    }
}
