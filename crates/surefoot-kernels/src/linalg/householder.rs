//! Householder reflectors H = I - tau v v^T, one at a time and in blocks.
//!
//! A block is H_1 H_2 ... H_b = I - V^T T V, where the rows of V are the vectors and T is upper
//! triangular (Schreiber and Van Loan, 1989), so it is applied by matrix products. Vectors are
//! stored as whole rows, with their leading zeros and their 1 written out.

use super::line::{dot, line_start, scale};
use super::product::{Outputs, multiply};
use super::view::{MatMut, MatRef, pieces};
use crate::isa::Simd;
use crate::vector::Real;

/// Reflectors in a block: whole lines, and whole tiles of the product.
pub(super) const BLOCK: usize = 48;

/// A reflector's tau, and what it leaves in the one element that it does not zero.
pub(super) struct Reflection<T> {
    pub tau: T,
    pub head: T,
}

/// Overwrites `row` with the vector whose reflector zeroes all that follows `row[lead]`.
///
/// The row comes from data that was normalized, so a tail below epsilon squared is dropped. That
/// keeps squares from underflowing, and the residue of a singular matrix from going subnormal.
#[inline(always)]
pub(super) fn make_reflector<T: Real, S: Simd>(
    simd: S,
    row: &mut [T],
    lead: usize,
) -> Reflection<T> {
    let first = row[lead].to_double();
    row[..=lead].fill(T::default());
    let tail = &mut row[line_start::<T>(lead)..];
    let squares = dot(simd, tail, tail).to_double();
    let negligible = T::LIMITS.epsilon * T::LIMITS.epsilon;
    let (tau, head) = if squares <= negligible * negligible {
        tail.fill(T::default());
        (0.0, first)
    } else {
        let head = -(first * first + squares).sqrt().copysign(first);
        scale(tail, T::from_double(1.0 / (first - head)));
        ((head - first) / head, head)
    };
    row[lead] = T::from(true);
    Reflection { tau: T::from_double(tau), head: T::from_double(head) }
}

/// The scratch for applying blocks from among `reflectors` to at most `rows` rows.
pub(super) fn scratch_len(reflectors: usize, rows: usize) -> usize {
    let block = reflectors.min(BLOCK);
    rows.saturating_add(block).saturating_mul(2 * block)
}

/// The order in which a block's reflectors act.
#[derive(Clone, Copy)]
pub(super) enum Order {
    FirstToLast,
    LastToFirst,
}

/// Reflects each row of `rows` by a block of reflectors.
pub(super) fn apply_block<T: Real>(
    rows: MatMut<'_, T>,
    vectors: MatRef<'_, T>,
    taus: &[T],
    order: Order,
    scratch: &mut [T],
) {
    let (count, block) = (rows.rows(), taus.len());
    if count == 0 {
        return;
    }
    let (zero, one) = (T::default(), T::from(true));
    let (squares, scratch) = scratch.split_at_mut(2 * block * block);
    let (gram, triangle) = squares.split_at_mut(block * block);
    multiply(
        Outputs::Lower,
        MatMut::of(gram, block, block, block),
        one,
        vectors,
        vectors.t(),
        zero,
    );
    // Row i of the transpose of T is -tau_i (v_i . v_j) times row j, summed over j < i.
    triangle.fill(zero);
    for (index, &tau) in taus.iter().enumerate() {
        let (earlier, row) = triangle.split_at_mut(index * block);
        for (earlier, &overlap) in earlier.chunks_exact(block).zip(&gram[index * block..]) {
            for (value, &earlier) in row.iter_mut().zip(earlier) {
                *value -= tau * overlap * earlier;
            }
        }
        row[index] = tau;
    }
    let triangle = MatRef::of(triangle, block, block, block);
    let triangle = match order {
        Order::FirstToLast => triangle.t(),
        Order::LastToFirst => triangle,
    };

    let (overlaps, weights) = scratch.split_at_mut(count * block);
    let mut overlaps = MatMut::of(overlaps, count, block, block);
    let mut weights = MatMut::of(weights, count, block, block);
    multiply(Outputs::All, overlaps.reborrow(), one, rows.share(), vectors.t(), zero);
    multiply(Outputs::All, weights.reborrow(), one, overlaps.share(), triangle, zero);
    multiply(Outputs::All, rows, -one, weights.share(), vectors, one);
}

/// Writes, as rows `stride` apart, the first columns of the product of all the reflectors. Vector
/// `i` has its leading 1 at `i`.
pub(super) fn accumulate<T: Real>(
    basis: &mut [T],
    stride: usize,
    vectors: MatRef<'_, T>,
    taus: &[T],
    scratch: &mut [T],
) {
    let (count, len) = (vectors.rows(), vectors.cols());
    basis.fill(T::default());
    for index in 0..count {
        basis[index * stride + index] = T::from(true);
    }
    // From the last block, so that each meets only the corner that is no longer the identity.
    for block in pieces(0..count, BLOCK).rev() {
        let start = block.start;
        let corner = MatMut::of(basis, count, len, stride).part(start..count, start..len);
        let vectors = vectors.part(block.clone(), start..len);
        apply_block(corner, vectors, &taus[block], Order::LastToFirst, scratch);
    }
}
