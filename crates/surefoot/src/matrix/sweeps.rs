//! The element-wise steps between the matrix methods' products.

use super::prelude::*;

/// Writes the guarded gradient to `to`, held within the range where no sum of its squares
/// overflows. One infinity in an average of outer products would stay there for good.
pub(crate) fn load_gradient(step: &mut Recorder<'_>, to: &View) {
    let bound = 0.5 * (step.dtype().limits().max / to.len() as f64).sqrt();
    step.sweep::<Load>(Value { value: bound }, Loaded { to: to.into(), grad: step.grad() });
}

/// Takes the gradient in `x` into the slots `exp_avg` and `exp_avg_sq`, and replaces it with Adam's
/// direction.
pub(crate) fn adapt(step: &mut Recorder<'_>, x: &View, k: AdamCoefficients<f64>) {
    step.sweep::<Adapt>(k, (step.state(), InPlace { value: x.into() }));
}

/// `to = from * by`, where `by` is broadcast.
pub(crate) fn multiply(program: &mut Program, to: &View, from: &View, by: &View) {
    let x = Multiplied { to: to.into(), from: from.into(), by: by.into() };
    program.sweep::<Multiply>(to.dtype(), (), x);
}

/// `x /= by`, where `by` is broadcast. The reciprocal is an `f64`, so that it cannot overflow.
pub(super) fn divide(program: &mut Program, x: &View, by: &View) {
    program.sweep::<DivideInPlace>(Dtype::F64, (), Scaled { value: x.into(), by: by.into() });
}

/// Keeps each average within this multiple of the root of its mean square.
pub(super) fn clamp_average(program: &mut Program, average: &View, square: &View, value: f64) {
    let x = Clamped { average: average.into(), square: square.into() };
    program.sweep::<Clamp>(average.dtype(), Value { value }, x);
}

/// Sets every element.
pub(crate) fn fill(program: &mut Program, x: &View, value: f64) {
    program.sweep::<Fill>(x.dtype(), Value { value }, Filled { to: x.into() });
}

/// Adds to every element, and stores subnormal sums as zero.
pub(super) fn add(program: &mut Program, x: &View, value: f64) {
    program.sweep::<Add>(x.dtype(), Value { value }, InPlace { value: x.into() });
}

/// Zeroes the subnormals that a product has left in state, where they would slow every later step.
pub(crate) fn flush(program: &mut Program, x: &View) {
    add(program, x, 0.0);
}

/// The squared Frobenius norm of each matrix of a stack, as `[stack, 1, 1]` in `f64`.
pub(super) fn squared_norms(program: &mut Program, matrices: &View) -> View {
    let (rows, _) = program.margins(matrices);
    program.sweep::<Root>(Dtype::F64, (), InPlace { value: (&rows).into() });
    program.margins(&rows).1
}

/// `sqrt(above + added) / max(sqrt(below), least)` for each element, capped so that it is finite
/// in `dtype`.
pub(super) fn ratio_of_roots(
    program: &mut Program,
    dtype: Dtype,
    (above, added): (Operand, f64),
    below: &View,
    least: f64,
) -> View {
    let ratio = program.scratch(dtype, below.shape());
    let k = Bounds { added, least, most: dtype.limits().max };
    program.sweep::<Divide>(
        Dtype::F64,
        k,
        Ratio { to: (&ratio).into(), above, below: below.into() },
    );
    ratio
}

fields! {
    struct Value { value }
    struct Bounds { added, least, most }

    struct InPlace { value: Moment }
    struct Filled { to: Write }
    struct Loaded { to: Write, grad: Gradient }
    struct Multiplied { to: Write, from: Read, by: Read }
    struct Scaled { value: Update, by: Read }
    struct Clamped { average: Moment, square: Read }
    struct Ratio { to: Write, above: Read, below: Read }
}

formulas! {
    fn Load<L>(bound: Value<L>, x: Loaded<L>) {
        x.to = x.grad.min(bound.value).max(-bound.value);
    }

    fn Adapt<L>(k: AdamCoefficients<L>, (s, x): (Moments<L>, InPlace<L>)) {
        s.take_in(k, x.value);
        x.value = s.direction(k);
    }

    fn Multiply<L>(_: (), x: Multiplied<L>) {
        x.to = x.from * x.by;
    }

    fn DivideInPlace<L>(_: (), x: Scaled<L>) {
        x.value = x.value * (x.by.lit(1.0) / x.by);
    }

    fn Clamp<L>(k: Value<L>, x: Clamped<L>) {
        let bound = x.square.sqrt() * k.value;
        x.average = x.average.min(bound).max(-bound);
    }

    fn Fill<L>(k: Value<L>, x: Filled<L>) {
        x.to = k.value;
    }

    fn Add<L>(k: Value<L>, x: InPlace<L>) {
        x.value = x.value + k.value;
    }

    fn Root<L>(_: (), x: InPlace<L>) {
        x.value = x.value.sqrt();
    }

    fn Divide<L>(k: Bounds<L>, x: Ratio<L>) {
        x.to = (saturate(x.above + k.added).sqrt() / nonzero(x.below.sqrt().max(k.least))).min(k.most);
    }
}
