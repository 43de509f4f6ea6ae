//! Adafactor (Shazeer and Stern 2018), as in PyTorch.
//!
//! ```text
//! R, C  average the row and column means of g^2 over the last two axes, at the rate t^beta2_decay
//! V     = R C / max(mean R, eps1)        a vector keeps V itself
//! u     = g / max(sqrt(V), eps1)
//! step  = max(rms w, eps2) * min(lr, 1 / sqrt(t)) * u / max(1, rms u / d)
//! ```
//!
//! `1 / sqrt(V)` is a row's factor times a column's, so no element needs a root or a division.

use super::lamb::{Measured, Squares};
use super::prelude::*;

options! {
    /// Adafactor, with PyTorch's options and defaults. A matrix's state is one row and one column.
    pub struct Adafactor as "Adafactor(lr, beta2_decay, eps, d, weight_decay)" {
        /// The largest step, relative to the weight's root mean square.
        lr: f64 = 1e-2, RATE;
        /// Step `t` enters the averages at the rate `t` to this power.
        beta2_decay: f64 = -0.8, NON_POSITIVE;
        /// The least denominator, by default the epsilon of the arithmetic's dtype, and the least
        /// root mean square that a weight counts as having.
        eps: (Option<f64>, f64) = (None, 1e-3), NON_NEGATIVE;
        /// The root mean square above which an update is scaled down.
        d: f64 = 1.0, AT_LEAST_ONE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
    }
}

impl Method for Adafactor {
    fn sharding(&self, _: &[usize]) -> Sharding {
        Sharding::AllReduce
    }

    fn ignores_shape(&self) -> bool {
        false
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        if let [outer @ .., rows, columns] = slots.shape {
            for (name, last) in [("row_var", [*rows, 1]), ("col_var", [1, *columns])] {
                slots.exact(name, &[outer, &last].concat()).is_replicated = true;
            }
        } else {
            slots.moment("variance");
        }
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let limits = step.dtype().limits();
        // Never so small that its reciprocal overflows.
        let eps = self.eps.0.unwrap_or(limits.epsilon).max(limits.min_normal);
        let rate = libm::pow(step.clock.step(), self.beta2_decay);
        let is_vector = step.weight.shape().len() < 2;
        let factors = if is_vector { unfactored(step, rate) } else { factored(step, rate, eps) };
        let scaling = Scaling { cap: 1.0 / eps, is_vector: flag(is_vector) };

        let [weight, direction] = step.sums_of_squares(|step, sums| {
            step.sweep::<Measure>(scaling, (Measured::of(step, sums), factors.clone()));
        });
        let k = Bounds {
            len: step.whole_shape().iter().product::<usize>() as f64,
            least: self.eps.1,
            d: self.d,
            lr_share: 1.0 / (step.lr * step.clock.step().sqrt()).max(1.0),
        };
        let gain = Operand::from(step.number());
        step.program.sweep::<Gain>(
            Dtype::F64,
            k,
            Squares { weight, direction, gain: gain.clone() },
        );
        step.finish::<Self>(scaling, (Scaled { grad: step.grad(), gain }, factors));
    }
}

fn unfactored(step: &mut Recorder<'_>, rate: f64) -> Factors<Operand> {
    let factor = step.program.scratch(step.dtype(), step.weight.shape());
    let x = Whole { variance: step.slot("variance"), grad: step.grad(), factor: (&factor).into() };
    step.sweep::<AverageWhole>(Rates { beta: 1.0 - rate, rate }, x);
    Factors { row: factor.into(), column: Operand::Absent }
}

fn factored(step: &mut Recorder<'_>, rate: f64, eps: f64) -> Factors<Operand> {
    let (dtype, row_var, col_var) = (step.dtype(), step.view("row_var"), step.view("col_var"));
    let [.., rows, columns] = *step.whole_shape() else { unreachable!("the weight is a matrix") };
    let [row, column] = step.gradient_margins();

    let program = &mut *step.program;
    let multiplier = program.gradient_multiplier();
    for (variance, margin, count) in [(row_var, &row, columns), (col_var, &column, rows)] {
        let rates = Rates { beta: 1.0 - rate, rate: rate / count as f64 * multiplier * multiplier };
        let x = Margin { variance: variance.into(), margin: margin.into() };
        let limits = dtype.limits();
        program.sweep::<AverageMargin>(
            Dtype::F64,
            (rates, Storable { least: limits.min_normal, most: limits.max }),
            x,
        );
    }

    // The margins now hold the averages' roots, whose squares add up to the sum of R.
    let (_, sum) = program.margins(&row);
    let [row, column] =
        [(row, sum.into(), eps), (column, Operand::Absent, 1.0)].map(|(root, sum, least)| {
            let factor = program.scratch(dtype, root.shape());
            let x = Inverse { factor: (&factor).into(), root: root.into(), sum };
            program.sweep::<Invert>(Dtype::F64, Mean { len: rows as f64, least }, x);
            factor
        });
    Factors { row: step.part(&row).into(), column: step.part(&column).into() }
}

fields! {
    struct Rates { beta, rate }
    struct Whole { variance, grad: Gradient, factor: Write }
    struct Storable { least, most }
    struct Margin { variance: Update, margin: Update }
    struct Mean { len, least }
    struct Inverse { factor: Write, root: Read, sum: Read }
    #[derive(Clone, Copy)]
    pub(crate) struct Scaling { cap, is_vector }
    #[derive(Clone)]
    pub(crate) struct Factors { row: Read, column: Read }
    struct Bounds { len, least, d, lr_share }
    pub(crate) struct Scaled { grad: Gradient, gain: Read }
}

formulas! {
    fn AverageWhole<L>(k: Rates<L>, x: Whole<L>) {
        x.variance = add_square(x.variance * k.beta, k.rate, x.grad);
        x.factor = k.rate.lit(1.0) / x.variance.sqrt();
    }

    fn AverageMargin<L>((k, storable): (Rates<L>, Storable<L>), x: Margin<L>) {
        let average = x.margin.mul_add(k.rate, x.variance * k.beta).min(storable.most);
        x.variance = L::select(average.lt(storable.least), average.lit(0.0), average);
        x.margin = x.variance.sqrt();
    }

    fn Invert<L>(k: Mean<L>, x: Inverse<L>) {
        x.factor = saturate(x.sum / k.len).max(k.least).sqrt() / x.root;
    }

    fn Measure<L>(k: Scaling<L>, (x, factors): (Measured<L>, Factors<L>)) {
        x.weight_square = x.weight;
        x.direction_square = k.direction(x.grad, factors);
    }

    fn Gain<L>(k: Bounds<L>, x: Squares<L>) {
        let excess = ((x.direction / k.len).sqrt() / k.d).max(k.d.lit(1.0));
        x.gain = (x.weight / k.len).sqrt().max(k.least) * k.lr_share / excess;
    }
}

impl Direction for Adafactor {
    type Coefficients<T> = Scaling<T>;
    type Operands<T> = (Scaled<T>, Factors<T>);

    #[inline(always)]
    fn direction<L: Lane>(k: &Scaling<L>, _: L, (x, factors): &mut Self::Operands<L>) -> L {
        k.direction(x.grad, factors) * x.gain
    }
}

impl<L: Lane> Scaling<L> {
    #[inline(always)]
    fn direction(&self, grad: L, factors: &Factors<L>) -> L {
        // A vector has no column factor, which reads as 0. Should the product be NaN, `cap` wins.
        grad * self.cap.min(factors.row * (factors.column + self.is_vector))
    }
}
