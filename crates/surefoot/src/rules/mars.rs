//! MARS-AdamW (Yuan et al. 2025), in the approximate form that needs one gradient per step.
//!
//! ```text
//! c = g + gamma * beta1 / (1 - beta1) * (g - last g),   then   c /= max(1, |c|)  per tensor
//! m and v average c as Adam's do g
//! d = m^ * sqrt(1 - beta2^t) / (sqrt(v) + eps)
//! ```
//!
//! Vectors are treated like matrices. The authors give them plain AdamW, which a group can do.

use super::prelude::*;

options! {
    /// MARS-AdamW (Yuan et al. 2025): AdamW on gradients whose variance is reduced by the previous
    /// one. Vectors are treated like matrices.
    pub struct Mars as "MARS(lr, betas, gamma, eps, weight_decay)" {
        /// The learning rate.
        lr: f64 = 3e-3, RATE;
        /// The decay rates of the averages of the corrected gradient and of its square.
        betas: (f64, f64) = (0.95, 0.99), DECAY;
        /// The strength of the correction.
        gamma: f64 = 0.025, NON_NEGATIVE;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

impl Method for Mars {
    fn sharding(&self, _: &[usize]) -> Sharding {
        Sharding::AllReduce
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        ["exp_avg", "exp_avg_sq", "last_grad"].into_iter().for_each(|name| _ = slots.moment(name));
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let k = Lookahead { lookahead: self.gamma * self.betas.0 / (1.0 - self.betas.0) };
        let [square] = step.sums_of_squares(|step, [corrected]| {
            step.sweep::<Measure>(k, Measured { grad: step.grad(), corrected, ..step.state() });
        });
        let shrink = Operand::from(step.number());
        step.program.sweep::<Shrink>(Dtype::F64, (), Norm { square, shrink: shrink.clone() });

        let adam = AdamCoefficients::new(self.betas, self.eps, step.clock);
        let adam = AdamCoefficients { gain: adam.gain / adam.unbias, unbias: 1.0, ..adam };
        let x = Correction { grad: step.grad(), shrink, ..step.state() };
        step.finish::<Self>((k, adam), (x, step.state()));
    }
}

fields! {
    #[derive(Clone, Copy)]
    pub(crate) struct Lookahead { lookahead }
    struct Measured { grad: Gradient, last_grad: Read, corrected: SumOfSquares }
    struct Norm { square: Read, shrink: Write }
    pub(crate) struct Correction { grad: Gradient, last_grad, shrink: Read }
}

#[inline(always)]
fn corrected<L: Lane>(grad: L, last_grad: L, lookahead: L) -> L {
    (grad - last_grad).mul_add(lookahead, grad)
}

formulas! {
    fn Measure<L>(k: Lookahead<L>, x: Measured<L>) {
        x.corrected = corrected(x.grad, x.last_grad, k.lookahead);
    }

    fn Shrink<L>(_: (), x: Norm<L>) {
        let one = x.square.lit(1.0);
        x.shrink = one / x.square.sqrt().max(one);
    }
}

impl Direction for Mars {
    type Coefficients<T> = (Lookahead<T>, AdamCoefficients<T>);
    type Operands<T> = (Correction<T>, Moments<T>);

    #[inline(always)]
    fn direction<L: Lane>(
        (k, adam): &Self::Coefficients<L>,
        _: L,
        (x, s): &mut Self::Operands<L>,
    ) -> L {
        s.take_in(adam, corrected(x.grad, x.last_grad, k.lookahead) * x.shrink);
        x.last_grad = x.grad;
        s.direction(adam)
    }
}
