//! Sums that have the same bits in any order: across lanes, threads, devices and shards.
//!
//! This is the binned summation of Demmel and Nguyen (2015). The range of exponents is cut into
//! fixed bins of [`BIN_BITS`] bits. Each term is split into a whole number of units for each bin,
//! and whole numbers add exactly. Only the bin of the largest term and the one or two below it are
//! kept. How a term is split depends on that term alone, so it does not matter when the largest
//! comes and the lower bins are dropped. `kernels/binned.cu` does the same on a GPU.

use fearless_simd::prelude::*;

use crate::dispatch;
use crate::dtype::Dtype;
use crate::fields::Role;
use crate::isa::{Isa, Simd, prefetch};
use crate::lane::Lane;
use crate::vector::{MAX_WIDTH, Real, Vector};

/// The width of a bin. It leaves an `f64` room to add [`MAX_TERMS`] parts exactly.
pub const BIN_BITS: i32 = 44;
/// The most terms in one call of [`BinnedSum::add`].
pub const MAX_TERMS: usize = 1024;
/// Adding this rounds a small number to a whole one.
const ROUNDER: f64 = 1.5 * power_of_two(52);

/// A sum in memory: its value, its `largest`, its `nonfinite`, and each bin's high and low part.
/// From the third on, the numbers of sums with the same `largest` can simply be added.
pub type StoredSum = [f64; 9];

/// What is being summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// The numbers themselves, in three bins.
    Values,
    /// The squares of `f64`, in three bins.
    DoubleSquares,
    /// The squares of `f32`, in two bins. The error of a term is under 2^-44 of the largest.
    SingleSquares,
}

impl Terms {
    /// For an operand of this role, in a sweep of this precision.
    pub fn of(role: Role, precision: Dtype) -> Self {
        match (role, precision) {
            (Role::Sum, _) => Self::Values,
            (_, Dtype::F64) => Self::DoubleSquares,
            _ => Self::SingleSquares,
        }
    }

    fn power(self) -> i32 {
        if self == Self::Values { 1 } else { 2 }
    }
}

/// A sum of any number of terms, of any size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BinnedSum {
    terms: Terms,
    /// The largest finite magnitude, before any squaring.
    largest: f64,
    /// The sum of the terms that are infinite or NaN.
    nonfinite: f64,
    /// From the top bin down, each in its own unit.
    bins: [i128; 3],
}

/// An array that is needed next, and can arrive from memory while terms are being added.
#[derive(Clone, Copy, Default)]
pub struct Upcoming {
    pub(crate) first: *const u8,
    pub(crate) element_size: usize,
}

impl Upcoming {
    #[inline(always)]
    fn prefetch(self, element: usize) {
        prefetch(self.first.wrapping_add(element * self.element_size));
    }
}

const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl BinnedSum {
    /// Zero.
    pub const fn new(terms: Terms) -> Self {
        Self { terms, largest: 0.0, nonfinite: 0.0, bins: [0; 3] }
    }

    /// The largest finite magnitude, before any squaring.
    pub fn largest(&self) -> f64 {
        self.largest
    }

    /// Whether every number that went in was finite.
    pub fn is_finite(&self) -> bool {
        self.nonfinite == 0.0
    }

    /// The sum of just those that were.
    pub fn finite_part(self) -> Self {
        Self { nonfinite: 0.0, ..self }
    }

    /// The top bin's unit is `2^(BIN_BITS * top)`. Every term is under half the next bin's unit.
    fn top(&self) -> i32 {
        // A subnormal has to be lifted to show its exponent.
        let lift = if self.largest < 1.0 { 64 } else { 0 };
        let exponent = ((self.largest * power_of_two(lift)).to_bits() >> 52) as i32 - 1022 - lift;
        (exponent * self.terms.power()).div_euclid(BIN_BITS)
    }

    /// Makes room for a number of this magnitude.
    pub fn make_room_for(&mut self, largest: f64) {
        if largest > self.largest {
            let old = self.top();
            self.largest = largest;
            for _ in 0..(self.top() - old).min(3) {
                self.bins = [0, self.bins[0], self.bins[1]];
            }
            if self.terms == Terms::SingleSquares {
                self.bins[2] = 0;
            }
        }
    }

    /// With another sum of such terms added.
    #[must_use]
    pub fn merged(mut self, mut other: Self) -> Self {
        self.make_room_for(other.largest);
        other.make_room_for(self.largest);
        self.nonfinite += other.nonfinite;
        self.bins.iter_mut().zip(other.bins).for_each(|(bin, other)| *bin += other);
        self
    }

    /// The sum in the top bin's unit, and the fourth root of that unit, which is always a number.
    fn scaled(&self) -> (f64, f64) {
        let rounded = |&bin| split(bin)[0] * power_of_two(32) + split(bin)[1];
        let bins = self.bins.iter().rev().map(rounded);
        let sum = bins.fold(0.0, |lower, bin| lower * power_of_two(-BIN_BITS) + bin);
        (sum, power_of_two(BIN_BITS / 4 * self.top()))
    }

    /// The sum, rounded.
    pub fn value(&self) -> f64 {
        let (sum, by) = self.scaled();
        sum * by * by * by * by + self.nonfinite
    }

    /// The root of a sum of finite squares. It is in range even where the sum is not.
    pub fn root(&self) -> f64 {
        let (sum, by) = self.scaled();
        sum.sqrt() * by * by
    }

    /// As memory holds it.
    pub fn store(&self) -> StoredSum {
        let [[a, b], [c, d], [e, f]] = self.bins.map(split);
        [self.value(), self.largest, self.nonfinite, a, b, c, d, e, f]
    }

    /// Undoes [`store`](Self::store).
    pub fn load(terms: Terms, &[_, largest, nonfinite, a, b, c, d, e, f]: &StoredSum) -> Self {
        let join = |[high, low]: [f64; 2]| (i128::from(high as i64) << 32) + i128::from(low as i64);
        Self { terms, largest, nonfinite, bins: [[a, b], [c, d], [e, f]].map(join) }
    }

    /// Adds up to [`MAX_TERMS`] numbers, or their squares, and may overwrite them. Their count must
    /// be a multiple of twice the widest vector.
    pub fn add<T: Real>(&mut self, isa: Isa, numbers: &mut [T], upcoming: Upcoming) {
        assert!(numbers.len() <= MAX_TERMS && numbers.len().is_multiple_of(2 * MAX_WIDTH));
        while !dispatch!(isa, simd => self.add_if_finite(simd, numbers, upcoming)) {
            for number in numbers.iter_mut().filter(|number| !number.to_double().is_finite()) {
                let number = std::mem::take(number).to_double();
                self.nonfinite += if self.terms == Terms::Values { number } else { number.abs() };
            }
        }
    }

    #[inline(always)]
    fn add_if_finite<T: Real, S: Simd>(
        &mut self,
        simd: S,
        numbers: &[T],
        upcoming: Upcoming,
    ) -> bool {
        // The bins are a guess from the terms so far, and a pass is repeated if it outgrows them.
        let mut largest = self.largest;
        if largest == 0.0 {
            let first = Vector::load(simd, numbers);
            largest = first.lit(0.0).max(first.abs()).largest_magnitude().to_double();
        }
        let mut found = None;
        let parts = loop {
            if largest.is_infinite() {
                return false;
            }
            self.make_room_for(largest);
            let top = self.top();
            if let Some((_, parts)) = found.filter(|&(guess, _)| guess == top) {
                break parts;
            }
            let (magnitudes, parts) = match self.terms {
                Terms::SingleSquares if T::DTYPE == Dtype::F32 => {
                    split_squares(simd, numbers, top, upcoming)
                }
                Terms::Values if T::DTYPE == Dtype::F32 => {
                    split_singles(simd, numbers, top, upcoming)
                }
                terms => split_terms(simd, numbers, terms, top, upcoming),
            };
            // This has passed over any NaN, which shows in the parts.
            largest = magnitudes.largest_magnitude().to_double();
            found = Some((top, parts));
        };
        if !parts[0].is_nan() {
            self.bins.iter_mut().zip(parts).for_each(|(bin, part)| *bin += i128::from(part as i64));
        }
        !parts[0].is_nan()
    }
}

/// The largest magnitude in each lane, and what the terms add to each bin.
type Split<T, S> = (Vector<T, S>, [f64; 3]);

#[inline(always)]
fn split_terms<T: Real, S: Simd>(
    simd: S,
    numbers: &[T],
    terms: Terms,
    top: i32,
    upcoming: Upcoming,
) -> Split<T, S> {
    // Applied twice, this brings a term into the top bin's unit.
    let by = power_of_two(-BIN_BITS / 2 / terms.power() * top);
    let mut largest = Vector::splat(simd, T::default());
    let mut sums = [Vector::splat(simd, 0.0); 3];
    let width = Vector::<T, S>::WIDTH;
    for (turn, numbers) in numbers.chunks_exact(width).enumerate() {
        upcoming.prefetch(turn * width);
        let numbers = Vector::load(simd, numbers);
        largest = largest.max(numbers.abs());
        T::widen(
            numbers,
            #[inline(always)]
            |_, number| {
                let number = number * number.lit(by) * number.lit(by);
                let mut rest = if terms == Terms::Values { number } else { number * number };
                for sum in &mut sums {
                    let part = (rest + rest.lit(ROUNDER)) - rest.lit(ROUNDER);
                    *sum = *sum + part;
                    rest = (rest - part) * rest.lit(power_of_two(BIN_BITS));
                }
            },
        );
    }
    (largest, [total(sums[0]), total(sums[1]), total(sums[2])])
}

/// [`split_terms`] for the values of `f32`, whose range leaves an `f64` room to scale the units in
/// place of the terms. Some sums are written as multiply-adds, since those have units of their own.
#[inline(always)]
fn split_singles<T: Real, S: Simd>(
    simd: S,
    numbers: &[T],
    top: i32,
    upcoming: Upcoming,
) -> Split<T, S> {
    // Only zeros lie lower.
    let top = top.max(-4);
    let unit = |bin: usize| power_of_two(BIN_BITS * (top - bin as i32));
    let rounders = [0, 1, 2].map(|bin| ROUNDER * unit(bin));
    let (mut largest, zero) = (Vector::splat(simd, T::default()), Vector::splat(simd, 0.0));
    let (mut sums, one) = ([[zero; 3]; 2], zero.lit(std::hint::black_box(1.0)));
    let width = Vector::<T, S>::WIDTH;
    for (turn, numbers) in numbers.chunks_exact(width).enumerate() {
        upcoming.prefetch(turn * width);
        let numbers = Vector::load(simd, numbers);
        largest = largest.max(numbers.abs());
        T::widen(
            numbers,
            #[inline(always)]
            |offset, mut rest| {
                for (sum, rounder) in sums[usize::from(offset > 0)].iter_mut().zip(rounders) {
                    let part = rest.mul_add(one, rest.lit(rounder)) - rest.lit(rounder);
                    *sum = part.mul_add(one, *sum);
                    rest = rest - part;
                }
            },
        );
    }
    let [low, high] = sums;
    let totals = [total(low[0] + high[0]), total(low[1] + high[1]), total(low[2] + high[2])];
    (largest, [0, 1, 2].map(|bin| totals[bin] / unit(bin)))
}

/// [`split_terms`] in four operations. The square of an `f32` is exact in `f64`, and its lowest bit is
/// an even power of two, so it never lies halfway between two multiples of a unit. It is
/// therefore rounded alike whatever it is added to, and the running sum can do the rounding.
#[inline(always)]
fn split_squares<T: Real, S: Simd>(
    simd: S,
    numbers: &[T],
    top: i32,
    upcoming: Upcoming,
) -> Split<T, S> {
    // Only zeros lie lower.
    let top = top.max(-8);
    let mut largest = [Vector::splat(simd, T::default()); 2];
    let start = |bin| Vector::splat(simd, ROUNDER * power_of_two(BIN_BITS * bin));
    let (mut highs, mut lows) = ([start(top); 4], [start(top - 1); 4]);
    let width = Vector::<T, S>::WIDTH;
    for (turn, pair) in numbers.chunks_exact(2 * width).enumerate() {
        for half in 0..2 {
            upcoming.prefetch((2 * turn + half) * width);
            largest[half] = largest[half].max(Vector::load(simd, &pair[half * width..]).abs());
            T::widen(
                Vector::load(simd, &pair[half * width..]),
                #[inline(always)]
                |offset, number| {
                    let at = 2 * half + usize::from(offset > 0);
                    let high = number.mul_add(number, highs[at]);
                    lows[at] = lows[at] + number.mul_add(number, highs[at] - high);
                    highs[at] = high;
                },
            );
        }
    }
    let mut parts = [0.0; 3];
    for (part, ([a, b, c, d], bin)) in parts.iter_mut().zip([(highs, top), (lows, top - 1)]) {
        let start = start(bin);
        let sum = ((a - start) + (b - start)) + ((c - start) + (d - start));
        *part = total(sum) * power_of_two(-BIN_BITS * bin);
    }
    (largest[0].max(largest[1]), parts)
}

/// A bin as two numbers that an `f64` holds exactly.
fn split(bin: i128) -> [f64; 2] {
    [(bin >> 32) as i64 as f64, f64::from(bin as u32)]
}

/// Exact for the parts of one bin, so its order does not matter.
#[inline(always)]
fn total<S: Simd>(parts: Vector<f64, S>) -> f64 {
    parts.0.reduce_sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::uniform;

    /// In pieces of this length, each through memory.
    fn sum_of<T: Real>(terms: Terms, isa: Isa, numbers: &[T], piece: usize) -> BinnedSum {
        numbers.chunks(piece).fold(BinnedSum::new(terms), |total, piece| {
            let (mut sum, mut padded) = (BinnedSum::new(terms), piece.to_vec());
            padded.resize(MAX_TERMS, T::default());
            sum.add(isa, &mut padded, Upcoming::default());
            total.merged(BinnedSum::load(terms, &sum.store()))
        })
    }

    fn check<T: Real>(terms: Terms, exponents: std::ops::Range<i32>, tolerance: f64) {
        for (seed, exponent) in (0..).zip(exponents.step_by(7)) {
            let spread = uniform::<f64>(seed + 1000, 700).into_iter().map(|x| (30.0 * x) as i32);
            let scaled = uniform::<f64>(seed, 700).into_iter().zip(spread);
            let mut numbers: Vec<T> =
                scaled.map(|(x, by)| T::from_double(libm::ldexp(x, exponent + by))).collect();
            let expected = sum_of(terms, Isa::available().next().unwrap(), &numbers, 512);
            numbers.sort_by(|a, b| a.to_double().abs().total_cmp(&b.to_double().abs()));
            for (isa, piece) in Isa::available().zip([3, 100, 511]) {
                assert_eq!(sum_of(terms, isa, &numbers, piece), expected, "2^{exponent}");
            }

            let numbers = numbers.iter().map(|x| libm::ldexp(x.to_double(), -exponent));
            let (found, plain) = match terms {
                Terms::Values => (expected.value(), numbers.sum()),
                _ => (expected.root(), numbers.map(|x| x * x).sum::<f64>().sqrt()),
            };
            let error = (libm::ldexp(found, -exponent) / plain - 1.0).abs();
            assert!(error < tolerance, "{terms:?} at 2^{exponent} are off by {error}");
        }
    }

    #[test]
    fn a_sum_is_accurate_and_the_same_in_any_order_at_any_scale() {
        check::<f32>(Terms::SingleSquares, -150..97, 1e-12);
        check::<f64>(Terms::DoubleSquares, -1050..990, 1e-15);
        check::<f64>(Terms::Values, -1050..990, 1e-13);
    }

    #[test]
    fn numbers_that_are_not_finite_are_kept_apart() {
        for (isa, bad) in Isa::available().flat_map(|isa| [(isa, f32::NAN), (isa, -f32::INFINITY)])
        {
            let sum = sum_of(Terms::SingleSquares, isa, &[3.0, bad, -4.0], 3);
            assert!(!sum.is_finite() && !sum.value().is_finite());
            assert_eq!((sum.root(), sum.largest(), sum.finite_part().value()), (5.0, 4.0, 25.0));
            assert!(!sum_of(Terms::SingleSquares, isa, &[bad], 1).is_finite());
        }
    }
}
