//! Rprop (Riedmiller and Braun 1993), as in PyTorch: each element has a step size of its own, and
//! takes only the sign of its gradient.
//!
//! ```text
//! s = clamp(s * eta, step_sizes)      eta is etas[1] if g kept its sign, etas[0] if it turned, else 1
//! w = w - s * sign(g)                 a g that turned counts as 0, in the next step too
//! ```

use super::prelude::*;

options! {
    /// Rprop (Riedmiller and Braun 1993), with PyTorch's options and defaults. It needs gradients
    /// without noise.
    pub struct Rprop as "Rprop(lr, etas, step_sizes)" {
        /// The step size that every element starts with. Changing it later has no effect.
        lr: f64 = 1e-2, RATE;
        /// What multiplies a step size when the gradient changes its sign, and when it keeps it.
        etas: (f64, f64) = (0.5, 1.2), POSITIVE;
        /// The least and the largest step size.
        step_sizes: (f64, f64) = (1e-6, 50.0), NON_NEGATIVE;
    }
}

fields! {
    pub(crate) struct Coefficients { shrink, grow, least, most }
    pub(crate) struct State { prev, step_size }
}

impl Rule for Rprop {
    type Coefficients<T> = Coefficients<T>;
    type State<T> = State<T>;

    const HAS_OWN_STEP_SIZES: bool = true;

    fn validate(&self) -> Result<()> {
        let ((shrink, grow), (least, most)) = (self.etas, self.step_sizes);
        ensure!(shrink < 1.0 && 1.0 < grow, InvalidOption, "etas must lie on either side of 1");
        ensure!(least <= most, InvalidOption, "step_sizes must have the least first");
        Ok(())
    }

    fn start(&self, step: &mut Recorder<'_>) {
        step.fill("step_size", step.lr);
    }

    fn coefficients(&self, _: &mut Clock) -> Coefficients<f64> {
        let ((shrink, grow), (least, most)) = (self.etas, self.step_sizes);
        Coefficients { shrink, grow, least, most }
    }

    #[inline(always)]
    fn direction<L: Lane>(k: &Coefficients<L>, grad: L, s: &mut State<L>) -> L {
        // The product of two small gradients would underflow.
        let (zero, agreement) = (grad.lit(0.0), grad.sign() * s.prev);
        let has_turned = agreement.lt(zero);
        let eta = L::select(agreement.gt(zero), k.grow, grad.lit(1.0));
        s.step_size = (s.step_size * L::select(has_turned, k.shrink, eta)).max(k.least).min(k.most);
        s.prev = grad.zero_unless(!has_turned);
        s.prev.sign() * s.step_size
    }
}
