//! A Kronecker factor, kept as a stack of diagonal blocks.
//!
//! The blocks are equally long, so that one product or inverse serves them all. Zeros fill up the
//! last, and damping makes it invertible.

use surefoot_kernels::device::ProductForm;
use surefoot_kernels::program::{Program, View};

use crate::matrix::sweeps::flush;
use crate::rules::prelude::*;

/// The furthest that the split of the damping leans to one factor, as when the other is zero.
const MAX_SPLIT: f64 = (1 << 30) as f64;

/// `[count, side, side]`, for a factor of side `len`.
pub(super) fn stack_shape(len: usize, block_size: Option<usize>) -> [usize; 3] {
    let count = block_size.map_or(1, |size| len.div_ceil(size)).max(1);
    let side = len.div_ceil(count);
    [count, side, side]
}

/// Whether some `block_size` cuts a factor of side `len` into a stack of this shape.
pub(super) fn is_stack_for(len: usize, shape: &[usize]) -> bool {
    matches!(*shape, [count, side, same]
        if side == same && count > 0 && side > 0 && side == len.div_ceil(count))
}

/// The side of the whole factor, with the zeros that fill up its last block.
pub(super) fn padded_len(stack: &[usize]) -> usize {
    stack[0] * stack[1]
}

/// The columns of a matrix that belong to each block, as `[count, rows, side]`.
pub(super) fn columns_by_block(matrix: &View, stack: &View) -> View {
    matrix.reshape(&[matrix.shape()[0], stack.shape()[0], stack.shape()[1]]).permute(&[1, 0, 2])
}

/// `to = from * stack`, with the stack as one block-diagonal matrix.
pub(super) fn multiply_columns(program: &mut Program, to: &View, from: &View, stack: &View) {
    let [to, from] = [to, from].map(|matrix| columns_by_block(matrix, stack));
    program.product(&to, &from, stack, ProductForm::PLAIN);
}

/// `factor = keep * factor + rate * sum`.
pub(super) fn fold(program: &mut Program, factor: &View, sum: &View, keep: f64, rate: f64) {
    let x = Folded { factor: factor.into(), sum: sum.into() };
    // Infinity times a sum of zero would be NaN.
    let rate = rate.min(factor.dtype().limits().max);
    program.sweep::<Fold>(factor.dtype(), Shares { keep, rate }, x);
}

/// Makes `sum` the trace of a stack, over `count`.
pub(super) fn trace(program: &mut Program, sum: Operand, stack: &View, count: f64) {
    program.sweep::<Mean>(
        Dtype::F64,
        Count { count },
        Summed { entry: stack.diagonal().into(), sum },
    );
}

/// Damps a layer's two factors, of sides `lens`, and inverts them. Each block's status becomes an
/// output of the program, and a block that fails keeps the inverse that it had.
pub(super) fn invert(
    program: &mut Program,
    inverses: [&View; 2],
    factors: [&View; 2],
    lens: [usize; 2],
    damping: f64,
) {
    let means = [0, 1].map(|which| {
        let mean = program.sum();
        trace(program, mean.clone(), factors[which], lens[which] as f64);
        mean
    });
    for (which, (inverse, factor)) in inverses.into_iter().zip(factors).enumerate() {
        let damped = program.scratch(factor.dtype(), factor.shape());
        program.copy(&damped, factor);
        let [own, other] = [which, 1 - which].map(|which| means[which].clone());
        let x = Damped { entry: damped.diagonal().into(), own, other };
        program.sweep::<Damp>(Dtype::F64, Ridge { ridge: damping.sqrt() }, x);

        let statuses = program.output(&factor.shape()[..1]);
        program.invert_blocks(inverse, &statuses, &damped, 0.0);
        flush(program, inverse);
    }
}

fields! {
    struct Shares { keep, rate }
    struct Count { count }
    struct Ridge { ridge }

    struct Folded { factor: Moment, sum: Read }
    struct Summed { entry: Read, sum: Sum }
    struct Damped { entry: Update, own: Read, other: Read }
}

formulas! {
    fn Fold<L>(k: Shares<L>, x: Folded<L>) {
        // An infinity would stay in the average for good.
        x.factor = -saturate(-saturate(x.sum.mul_add(k.rate, x.factor * k.keep)));
    }

    fn Mean<L>(k: Count<L>, x: Summed<L>) {
        x.sum = x.entry / k.count;
    }

    fn Damp<L>(k: Ridge<L>, x: Damped<L>) {
        let split = (nonzero(x.own) / nonzero(x.other)).sqrt();
        let split = split.min(split.lit(MAX_SPLIT)).max(split.lit(1.0 / MAX_SPLIT));
        x.entry = split.mul_add(k.ridge, x.entry);
    }
}
