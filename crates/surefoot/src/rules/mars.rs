//! MARS-AdamW (Yuan et al. 2025), in the approximate form that needs one gradient per step.
//!
//! ```text
//! c = g + gamma * beta1 / (1 - beta1) * (g - last g),   then   c /= max(1, |c|)  per tensor
//! m and v average c as Adam's do g
//! w = w * (1 - lr * weight_decay) - lr * m^ * sqrt(1 - beta2^t) / (sqrt(v) + eps)
//! ```
//!
//! Vectors are treated like matrices. The authors give them plain AdamW, which a group can do.

use super::prelude::*;

options! {
    /// AdamW on gradients whose variance is reduced by the previous one.
    pub struct Mars {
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
    fn reach(&self, _: &[usize]) -> Reach {
        Reach::Sums
    }

    fn slots(&self, slots: &mut SlotList<'_>) -> Result<()> {
        ["exp_avg", "exp_avg_sq", "last_grad"].into_iter().for_each(|name| slots.moment(name));
        Ok(())
    }

    fn record(&self, step: &mut Step<'_>) {
        let ((beta1, beta2), lr) = (self.betas, step.clock.rate(self.lr));
        let lookahead = self.gamma * beta1 / (1.0 - beta1);
        let (square, shrink) = (step.number(), step.number());

        let x = Measured {
            grad: step.grad(),
            last_grad: step.slot("last_grad"),
            corrected: (&square).into(),
        };
        step.sweep::<Measure>(Lookahead { lookahead }, x);
        let [square] = step.totals([square]);
        step.program.sweep::<Shrink>(
            Dtype::F64,
            (),
            Norm { square: square.into(), shrink: (&shrink).into() },
        );

        let stride = lr * step.clock.filled(beta2).sqrt() / step.clock.filled(beta1);
        let k =
            Coefficients { lookahead, keep: 1.0 - lr * self.weight_decay, stride, eps: self.eps };
        let extra = Correction { last_grad: step.slot("last_grad"), shrink: shrink.into() };
        step.sweep::<Update>(
            (k, Averaging::new(self.betas)),
            (Inputs::of(step), (step.state(), extra)),
        );
    }
}

fields! {
    struct Lookahead { lookahead }
    struct Measured { grad: Gradient, last_grad: Read, corrected: SumOfSquares }
    struct Norm { square: Read, shrink: Write }
    struct Coefficients { lookahead, keep, stride, eps }
    struct Correction { last_grad, shrink: Read }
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

    fn Update<L>((k, averaging): (Coefficients<L>, Averaging<L>), (x, (s, c)): (Inputs<L>, (Moments<L>, Correction<L>))) {
        s.take_in(averaging, corrected(x.grad, c.last_grad, k.lookahead) * c.shrink);
        c.last_grad = x.grad;
        x.weight = descend(x.weight, k.keep, k.stride, s.exp_avg / (s.exp_avg_sq.sqrt() + nonzero(k.eps)));
    }
}
