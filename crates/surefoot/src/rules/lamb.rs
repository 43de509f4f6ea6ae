//! LAMB (You et al. 2020), as in Optax: Adam's direction, at a length set by the weight's own.
//!
//! ```text
//! u  = m^ / (sqrt(v^) + eps) + weight_decay * w
//! w -= lr * |w| / |u| * u        the ratio is 1 if either norm is 0
//! ```
//!
//! `u` is computed twice rather than stored, which moves as many bytes and needs no scratch.

use surefoot_kernels::program::View;

use super::prelude::*;

options! {
    /// Layer-wise adaptive moments, for very large batches.
    pub struct Lamb {
        /// The learning rate: the length of a step over the length of the weight.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-6, NON_NEGATIVE;
        /// The weight's share in the direction.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

impl Method for Lamb {
    fn reach(&self, _: &[usize]) -> Reach {
        Reach::Sums
    }

    fn slots(&self, slots: &mut SlotList<'_>) -> Result<()> {
        slots.moment("exp_avg");
        slots.moment("exp_avg_sq");
        Ok(())
    }

    fn record(&self, step: &mut Step<'_>) {
        let k = Direction {
            of_average: 1.0 / step.clock.filled(self.betas.0),
            unbias: 1.0 / step.clock.filled(self.betas.1).sqrt(),
            eps: self.eps,
            l2: self.weight_decay,
        };
        let (x, squares) = Measured::of(step);
        step.sweep::<Measure>((k, Averaging::new(self.betas)), (x, step.state()));
        let squares = Squares::of_whole(step, squares);
        let (rate, stride) = (Rate { lr: step.clock.rate(self.lr) }, squares.stride.clone());
        step.program.sweep::<Trust>(Dtype::F64, rate, squares);
        let x = Moved {
            weight: step.weight(),
            exp_avg: step.slot("exp_avg"),
            exp_avg_sq: step.slot("exp_avg_sq"),
            stride,
        };
        step.sweep::<Update>(k, x);
    }
}

fields! {
    #[derive(Clone, Copy)]
    struct Direction { of_average, unbias, eps, l2 }
    pub(super) struct Measured { weight: Read, grad: Gradient, weight_square: SumOfSquares, direction_square: SumOfSquares }
    struct Rate { lr }
    pub(super) struct Squares { weight: Read, direction: Read, stride: Write }
    struct Moved { weight: Update, exp_avg: Read, exp_avg_sq: Read, stride: Read }
}

impl Measured<Operand> {
    /// The operands, and where the two sums of squares will be.
    pub(super) fn of(step: &mut Step<'_>) -> (Self, [View; 2]) {
        let squares = [step.number(), step.number()];
        let [weight_square, direction_square] = squares.each_ref().map(Operand::from);
        (
            Self { weight: step.weight(), grad: step.grad(), weight_square, direction_square },
            squares,
        )
    }
}

impl Squares<Operand> {
    /// Those sums over all shards, and a place for the stride.
    pub(super) fn of_whole(step: &mut Step<'_>, squares: [View; 2]) -> Self {
        let [weight, direction] = step.totals(squares).map(Operand::from);
        Self { weight, direction, stride: step.number().into() }
    }
}

impl<L: Lane> Direction<L> {
    #[inline(always)]
    fn at(&self, weight: L, exp_avg: L, exp_avg_sq: L) -> L {
        (exp_avg / denominator(exp_avg_sq, self.unbias, self.eps))
            .mul_add(self.of_average, weight * self.l2)
    }
}

formulas! {
    fn Measure<L>((direction, averaging): (Direction<L>, Averaging<L>), (x, s): (Measured<L>, Moments<L>)) {
        s.take_in(averaging, x.grad);
        x.weight_square = x.weight;
        x.direction_square = direction.at(x.weight, s.exp_avg, s.exp_avg_sq);
    }

    fn Trust<L>(k: Rate<L>, x: Squares<L>) {
        let zero = k.lr.lit(0.0);
        let trusted = k.lr * x.weight.sqrt() / x.direction.sqrt();
        x.stride = L::select(x.weight.eq(zero) | x.direction.eq(zero), k.lr, trusted);
    }

    fn Update<L>(direction: Direction<L>, x: Moved<L>) {
        // A vanishing direction can give a ratio that overflows on its way down from f64.
        x.weight = direction.at(x.weight, x.exp_avg, x.exp_avg_sq).mul_add(-saturate(x.stride), x.weight);
    }
}
