//! LAMB (You et al. 2020), as in Optax: Adam's direction, at a length set by the weight's own.
//!
//! ```text
//! u = m^ / (sqrt(v^) + eps) + weight_decay * w
//! d = |w| / |u| * u        the ratio is 1 if either norm is 0
//! ```
//!
//! `u` is computed twice rather than stored, which moves as many bytes and needs no scratch.

use super::prelude::*;

options! {
    /// Layer-wise adaptive moments (You et al. 2020), for very large batches, as in Optax.
    pub struct Lamb as "Lamb(lr, betas, eps, weight_decay)" {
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
    fn sharding(&self, _: &[usize]) -> Sharding {
        Sharding::AllReduce
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.moment("exp_avg");
        slots.moment("exp_avg_sq");
    }

    /// The decay is part of the direction.
    fn has_decoupled_decay(&self) -> bool {
        false
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let adam = AdamCoefficients::new(self.betas, self.eps, step.clock);
        let k = (adam, Decay { decay: self.weight_decay });
        let [weight, direction] = step.sums_of_squares(|step, sums| {
            step.sweep::<Measure>(k, (Measured::of(step, sums), step.state()));
        });
        let trust = Operand::from(step.number());
        step.program.sweep::<Trust>(
            Dtype::F64,
            (),
            Squares { weight, direction, gain: trust.clone() },
        );
        step.finish::<Self>(k, Operands { trust, ..step.state() });
    }
}

fields! {
    #[derive(Clone, Copy)]
    pub(crate) struct Decay { decay }
    pub(super) struct Measured { weight: Read, grad: Gradient, weight_square: SumOfSquares, direction_square: SumOfSquares }
    pub(super) struct Squares { weight: Read, direction: Read, gain: Write }
    pub(crate) struct Operands { exp_avg: Read, exp_avg_sq: Read, trust: Read }
}

impl Measured<Operand> {
    pub(super) fn of(step: &Recorder<'_>, [weight_square, direction_square]: [Operand; 2]) -> Self {
        Self { weight: step.weight(), grad: step.grad(), weight_square, direction_square }
    }
}

formulas! {
    fn Measure<L>((adam, k): (AdamCoefficients<L>, Decay<L>), (x, s): (Measured<L>, Moments<L>)) {
        s.take_in(adam, x.grad);
        x.weight_square = x.weight;
        x.direction_square = x.weight.mul_add(k.decay, s.direction(adam));
    }

    fn Trust<L>(_: (), x: Squares<L>) {
        let has_zero = x.weight.eq(x.weight.lit(0.0)) | x.direction.eq(x.weight.lit(0.0));
        x.gain = L::select(has_zero, x.weight.lit(1.0), x.weight.sqrt() / x.direction.sqrt());
    }
}

impl Direction for Lamb {
    type Coefficients<T> = (AdamCoefficients<T>, Decay<T>);
    type Operands<T> = Operands<T>;

    #[inline(always)]
    fn direction<L: Lane>((adam, k): &Self::Coefficients<L>, weight: L, x: &mut Operands<L>) -> L {
        let moments = Moments { exp_avg: x.exp_avg, exp_avg_sq: x.exp_avg_sq };
        // A vanishing direction can give a ratio that overflows on its way down from f64.
        weight.mul_add(k.decay, moments.direction(adam)) * saturate(x.trust)
    }
}
