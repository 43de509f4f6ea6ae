//! Loops over rows that are padded with zeros to whole cache lines.
//!
//! A line is the same number of elements on every instruction set, so a sum kept as one partial sum
//! per element of a line has the same bits on all of them.

use crate::dispatch;
use crate::isa::Simd;
use crate::lane::Lane;
use crate::settings::isa;
use crate::vector::{MAX_WIDTH, Real, Vector};

/// The elements in a line.
pub(super) const fn line<T>() -> usize {
    64 / size_of::<T>()
}

/// The start of the line that holds element `index`.
pub(super) const fn line_start<T>(index: usize) -> usize {
    index - index % line::<T>()
}

/// The stride for rows of `len` elements: an odd number of lines, which spreads a column over all
/// of the cache's sets.
pub(super) const fn padded<T>(len: usize) -> usize {
    (len.div_ceil(line::<T>()) | 1).saturating_mul(line::<T>())
}

/// One partial sum for each element of a line.
#[derive(Clone, Copy)]
pub(super) struct Sums<T: Real, S: Simd>(pub [Vector<T, S>; 4]);

impl<T: Real, S: Simd> Sums<T, S> {
    /// The vectors in a line. Only that many of the sums are used.
    pub const PARTS: usize = line::<T>() / Vector::<T, S>::WIDTH;

    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([Vector::splat(simd, T::default()); 4])
    }

    /// Adds the upper half to the lower until one number is left.
    #[inline(always)]
    pub fn total(self) -> T {
        let mut values = [T::default(); MAX_WIDTH];
        for part in 0..Self::PARTS {
            self.0[part].store(&mut values[part * Vector::<T, S>::WIDTH..]);
        }
        for level in (0..line::<T>().ilog2()).rev() {
            for index in 0..1 << level {
                values[index] += values[index + (1 << level)];
            }
        }
        values[0]
    }
}

#[inline(always)]
pub(super) fn dot<T: Real, S: Simd>(simd: S, x: &[T], y: &[T]) -> T {
    let mut sums = Sums::new(simd);
    for (x, y) in x.chunks_exact(line::<T>()).zip(y.chunks_exact(line::<T>())) {
        for part in 0..Sums::<T, S>::PARTS {
            let at = part * Vector::<T, S>::WIDTH;
            let (x, y) = (Vector::load(simd, &x[at..]), Vector::load(simd, &y[at..]));
            sums.0[part] = x.mul_add(y, sums.0[part]);
        }
    }
    sums.total()
}

/// `y += factor * x`.
#[inline(always)]
pub(super) fn add_multiple<T: Real, S: Simd>(simd: S, y: &mut [T], factor: T, x: &[T]) {
    let (width, factor) = (Vector::<T, S>::WIDTH, Vector::splat(simd, factor));
    for (y, x) in y.chunks_exact_mut(width).zip(x.chunks_exact(width)) {
        Vector::load(simd, x).mul_add(factor, Vector::load(simd, y)).store(y);
    }
}

#[inline(always)]
pub(super) fn scale<T: Real>(values: &mut [T], factor: T) {
    for value in values {
        *value *= factor;
    }
}

/// The largest magnitude, unless some element is not finite.
pub(super) fn largest_magnitude<T: Real>(values: &[T]) -> Option<f64> {
    dispatch!(isa(), simd => largest_magnitude_on(simd, values))
}

#[inline(always)]
fn largest_magnitude_on<T: Real, S: Simd>(simd: S, values: &[T]) -> Option<f64> {
    let zero = Vector::splat(simd, T::default());
    // Zero times anything finite is zero, and times anything else is NaN.
    let (mut largest, mut probe) = (zero, zero);
    for values in values.chunks_exact(Vector::<T, S>::WIDTH) {
        let values = Vector::load(simd, values);
        (largest, probe) = (largest.max(values.abs()), probe + values * zero);
    }
    let finite = probe.as_slice().iter().all(|&probe| probe == T::default());
    finite.then(|| largest.as_slice().iter().fold(0.0, |max, value| value.to_double().max(max)))
}

/// Multiplies by the power of two that brings the largest magnitude near 1, and returns that power,
/// unless some element is not finite. It is exact, and makes every later threshold a relative one.
pub(super) fn normalize<T: Real>(values: &mut [T]) -> Option<f64> {
    let (_, exponent) = libm::frexp(largest_magnitude(values)?);
    let smallest = T::LIMITS.min_normal;
    let factor = libm::ldexp(1.0, -exponent).clamp(smallest, 1.0 / smallest);
    scale(values, T::from_double(factor));
    Some(factor)
}
