//! The loops under the operations: over threads, over vectors, and sums in a fixed order.

use std::array;

use crate::isa::Simd;
use crate::isa::prefetch;
use crate::lane::Lane;
use crate::vector::{MAX_WIDTH, Real, Vector};
use crate::{Result, ensure, pool};

pub type Floats<S> = Vector<f32, S>;
pub type Doubles<S> = Vector<f64, S>;

/// Elements in one thread's piece of work: some tens of microseconds.
pub const TASK: usize = 1 << 16;

/// A reduction keeps this many partial results on every instruction set; element i goes to number
/// i % `LANES`.
pub const LANES: usize = MAX_WIDTH;

/// Checks that the argument called `name` has one element for each of `expected` things.
pub fn check_len(op: &str, name: &str, len: usize, expected: usize) -> Result<()> {
    ensure!(len == expected, InvalidInput, "{op}: {name} has {len} elements, expected {expected}");
    Ok(())
}

/// The number of rows of `width` elements in `x`.
pub fn count_rows(op: &str, x: &[f32], width: usize) -> Result<usize> {
    let len = x.len();
    ensure!(
        len.is_multiple_of(width),
        InvalidInput,
        "{op}: x has {len} elements, which is not a whole number of rows of {width}"
    );
    Ok(len.checked_div(width).unwrap_or(0))
}

/// Checks the lengths, then shares `x` and `out` among the threads in pieces of whole rows.
pub fn split_rows(
    op: &str,
    x: &[f32],
    width: usize,
    out: &mut [f32],
    task: &(dyn Fn(&[f32], &mut [f32]) + Sync),
) -> Result<()> {
    check_len(op, "out", out.len(), x.len())?;
    if count_rows(op, x, width)? > 0 {
        let piece = TASK.next_multiple_of(width);
        pool::for_each(x.chunks(piece).zip(out.chunks_mut(piece)), |(x, out)| task(x, out));
    }
    Ok(())
}

/// The end of a slice, filled up so that it can go through the same vector code as the rest.
#[inline(always)]
pub fn padded(tail: &[f32], filler: f32) -> [f32; LANES] {
    let mut block = [filler; LANES];
    block[..tail.len()].copy_from_slice(tail);
    block
}

/// Replaces each vector of `out` by `f` of it and of the vectors at the same place in `inputs`.
#[inline(always)]
pub fn update<S: Simd, const N: usize>(
    simd: S,
    out: &mut [f32],
    mut inputs: [&[f32]; N],
    f: impl Fn(Floats<S>, [Floats<S>; N]) -> Floats<S>,
) {
    let (len, width) = (out.len(), Floats::<S>::WIDTH);
    // Equal lengths spare the loop its bounds checks.
    for input in &mut inputs {
        *input = &input[..len];
    }
    let mut vectors = [Floats::splat(simd, 0.0); N];
    let mut at = 0;
    while at + width <= len {
        for (vector, input) in vectors.iter_mut().zip(inputs) {
            *vector = Floats::load(simd, &input[at..at + width]);
        }
        let out = &mut out[at..at + width];
        f(Floats::load(simd, out), vectors).store(out);
        at += width;
    }
    if at < len {
        for (vector, input) in vectors.iter_mut().zip(inputs) {
            *vector = Floats::load(simd, &padded(&input[at..], 0.0));
        }
        let result = f(Floats::load(simd, &padded(&out[at..], 0.0)), vectors);
        out[at..].copy_from_slice(&result.as_slice()[..len - at]);
    }
}

/// `LANES` partial results, in as many registers as that takes. The others compile to nothing.
#[derive(Clone, Copy)]
pub struct Partials<T: Real, S: Simd>([Vector<T, S>; LANES / 2]);

impl<T: Real, S: Simd> Partials<T, S> {
    #[inline(always)]
    pub fn splat(simd: S, value: T) -> Self {
        Self([Vector::splat(simd, value); LANES / 2])
    }

    /// The register that starts at `lane`.
    #[inline(always)]
    pub fn at(&mut self, lane: usize) -> &mut Vector<T, S> {
        &mut self.0[lane / Vector::<T, S>::WIDTH]
    }

    #[inline(always)]
    pub fn to_f64(self) -> [f64; LANES] {
        let (mut lanes, width) = ([T::from_double(0.0); LANES], Vector::<T, S>::WIDTH);
        for register in 0..LANES / width {
            self.0[register].store(&mut lanes[register * width..]);
        }
        array::from_fn(|lane| lanes[lane].to_double())
    }
}

/// Merges the lanes pairwise, half against half.
#[inline(always)]
pub fn merge(mut lanes: [f64; LANES], f: impl Fn(f64, f64) -> f64) -> f64 {
    for half in [LANES / 2, LANES / 4, LANES / 8, LANES / 16] {
        for lane in 0..half {
            lanes[lane] = f(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// The sum, in `f64`, of one term for each element. `add(sum, x)` adds x's term to `sum`.
#[inline(always)]
pub fn sum<S: Simd>(simd: S, x: &[f32], add: impl Fn(Doubles<S>, Doubles<S>) -> Doubles<S>) -> f64 {
    sum_ahead_of(simd, x, [], add)
}

/// As [`sum`], and meanwhile requests as many elements from each of the `upcoming`.
#[inline(always)]
pub fn sum_ahead_of<S: Simd, const N: usize>(
    simd: S,
    x: &[f32],
    upcoming: [*const f32; N],
    add: impl Fn(Doubles<S>, Doubles<S>) -> Doubles<S>,
) -> f64 {
    let (blocks, tail) = x.as_chunks::<LANES>();
    let mut lanes = sum_blocks(simd, blocks, upcoming, &add);
    if !tail.is_empty() {
        // The filler's term need not be zero, so its lanes are left out.
        let terms = sum_blocks(simd, &[padded(tail, 0.0)], [], &add);
        for (lane, term) in lanes.iter_mut().zip(&terms[..tail.len()]) {
            *lane += term;
        }
    }
    merge(lanes, |a, b| a + b)
}

#[inline(always)]
fn sum_blocks<S: Simd, const N: usize>(
    simd: S,
    blocks: &[[f32; LANES]],
    upcoming: [*const f32; N],
    add: &impl Fn(Doubles<S>, Doubles<S>) -> Doubles<S>,
) -> [f64; LANES] {
    let mut sums = Partials::splat(simd, 0.0);
    for (index, block) in blocks.iter().enumerate() {
        for first in upcoming {
            prefetch(first.wrapping_add(index * LANES));
        }
        for lane in (0..LANES).step_by(Floats::<S>::WIDTH) {
            f32::widen(
                Floats::load(simd, &block[lane..]),
                #[inline(always)]
                |offset, x| {
                    let sum = sums.at(lane + offset);
                    *sum = add(*sum, x);
                },
            );
        }
    }
    sums.to_f64()
}

/// The largest element that is not NaN, or minus infinity if there is none.
#[inline(always)]
pub fn maximum<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let (blocks, tail) = x.as_chunks::<LANES>();
    let mut maxima = Partials::splat(simd, f32::NEG_INFINITY);
    for block in blocks {
        for lane in (0..LANES).step_by(Floats::<S>::WIDTH) {
            let maximum = maxima.at(lane);
            *maximum = maximum.max(Floats::load(simd, &block[lane..]));
        }
    }
    let larger = |a: f64, b: f64| if b > a { b } else { a };
    tail.iter().fold(merge(maxima.to_f64(), larger), |a, &b| larger(a, b.into())) as f32
}
