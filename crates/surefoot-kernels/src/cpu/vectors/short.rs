//! A pass over vectors with at most one element for each lane, where streaming would cost more than
//! the arithmetic. It follows the same order.

use super::{elements, pointer};
use crate::device::{SPAN_LANES, Work};
use crate::vector::Real;
use crate::{dispatch, settings};

/// # Safety
/// Every vector must hold `len` elements, and nothing else may use those of an output.
pub(super) unsafe fn run<T: Real>(work: &Work, len: usize, results: &mut [f64]) {
    // SAFETY: the caller's contract.
    unsafe {
        dispatch!(
            settings::isa(),
            _simd => run_with::<T>(work, len, results, #[inline(always)] |a, b, c| a.mul_add(b, c)),
            else run_with::<T>(work, len, results, f64::fused)
        )
    }
}

#[inline(always)]
unsafe fn run_with<T: Real>(
    work: &Work,
    len: usize,
    results: &mut [f64],
    fused: impl Fn(f64, f64, f64) -> f64,
) {
    // SAFETY: the caller's contract. No loan lasts over a write.
    let at = |vector: usize, i: usize| unsafe { elements::<T>(vector, &(0..len))[i].to_double() };
    for (out, terms) in work.combinations() {
        for i in 0..len {
            let mut sum = -0.0;
            for &(coefficient, vector) in terms {
                sum = fused(coefficient, at(vector, i), sum);
            }
            // SAFETY: the caller's contract.
            unsafe { *pointer::<T>(out).add(i) = T::from_double(sum) };
        }
    }

    let mut results = results.iter_mut();
    for &row in &work.rows {
        for (&column, result) in work.columns.iter().zip(&mut results) {
            *result = total(
                len,
                #[inline(always)]
                |i| at(row, i) * at(column, i),
            );
        }
    }
    for (&vector, [sum, max]) in work.measured.iter().zip(results.into_slice().as_chunks_mut().0) {
        *sum = total(
            len,
            #[inline(always)]
            |i| at(vector, i).abs(),
        );
        *max = (0..len).fold(0.0, |max, i| at(vector, i).abs().max(max));
    }
}

/// Folds the lanes in halves. A lane's only product is rounded once, fused or not.
#[inline(always)]
fn total(len: usize, term: impl Fn(usize) -> f64) -> f64 {
    const { assert!(SPAN_LANES == 16) };
    let lane = |i: usize| if i < len { term(i) } else { 0.0 };
    let of_two = |i: usize| lane(i) + lane(i + 8);
    let of_four = |i: usize| of_two(i) + of_two(i + 4);
    0.0 + ((of_four(0) + of_four(2)) + (of_four(1) + of_four(3)))
}
