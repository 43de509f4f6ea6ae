//! The product of one row with a matrix, in which a tile would waste five of its six rows.
//!
//! Each element of the matrix is used once, so it is read where it lies. The sums are the chains
//! that a tile would make.

use super::copy::{load, store, transposed};
use super::line::line;
use super::view::Raw;
use crate::dispatch;
use crate::isa::{Isa, Simd};
use crate::lane::Lane;
use crate::vector::{MAX_WIDTH, Real, Vector};

/// Rows that are added to the sums in one pass over them.
const ROWS: usize = 8;
/// Vectors of sums that take turns, so that one's multiply-add need not wait for the last.
const CHAINS: usize = 2;
/// The lines by which each trails the one before, since their columns may share a cache set.
const LAG: usize = 4;

/// Whether [`row_times`] takes these operands, and has whole vectors of outputs to work on.
pub(super) fn suits<T>(row: Raw<T>, matrix: Raw<T>) -> bool {
    let by_columns = matrix.row_stride == 1 && row.col_stride == 1;
    row.rows == 1 && (matrix.col_stride == 1 || by_columns) && matrix.cols >= CHAINS * MAX_WIDTH
}

/// Sets `sums` to the product of a row and a matrix, if it [`suits`] them.
///
/// # Safety
/// The operands are readable and fit, and `sums` has room for twice the matrix's columns.
pub(super) unsafe fn row_times<T: Real>(isa: Isa, sums: *mut T, row: Raw<T>, matrix: Raw<T>) {
    // SAFETY: the caller's promise.
    dispatch!(isa, simd => unsafe {
        match matrix.col_stride {
            1 => by_rows(simd, sums, row, matrix),
            _ => by_columns(simd, sums, row, matrix),
        }
    })
}

/// # Safety
/// As for [`row_times`], where the matrix's rows are contiguous.
#[inline(always)]
unsafe fn by_rows<T: Real, S: Simd>(simd: S, sums: *mut T, row: Raw<T>, matrix: Raw<T>) {
    let (width, whole) = (Vector::<T, S>::WIDTH, matrix.rows - matrix.rows % ROWS);
    // The last vector overlaps the one before it, so its sums wait beyond the others.
    let (last, ragged) = (matrix.cols - width, matrix.cols % width);
    // SAFETY: every vector lies within a row of the matrix, and within `sums`.
    unsafe {
        sums.write_bytes(0, matrix.cols + width);
        for top in (0..whole).step_by(ROWS) {
            add_rows::<T, S, ROWS>(simd, sums, row, matrix, top);
        }
        for top in whole..matrix.rows {
            add_rows::<T, S, 1>(simd, sums, row, matrix, top);
        }
        if ragged > 0 {
            store(load(simd, sums.add(matrix.cols - ragged)), sums.add(last));
        }
    }
}

/// # Safety
/// As for [`by_rows`], where the matrix has `COUNT` rows from `top`.
#[inline(always)]
unsafe fn add_rows<T: Real, S: Simd, const COUNT: usize>(
    simd: S,
    sums: *mut T,
    row: Raw<T>,
    matrix: Raw<T>,
    top: usize,
) {
    let width = Vector::<T, S>::WIDTH;
    let mut factors = [Vector::splat(simd, T::default()); COUNT];
    // SAFETY: the caller's promise.
    unsafe {
        for (index, factor) in factors.iter_mut().enumerate() {
            *factor = Vector::splat(simd, *row.at(0, top + index));
        }
        for place in (0..matrix.cols).step_by(width) {
            let (col, mut sum) = (place.min(matrix.cols - width), load(simd, sums.add(place)));
            for (index, factor) in factors.iter().enumerate() {
                let first = matrix.start.add((top + index) * matrix.row_stride);
                sum = factor.mul_add(load(simd, first.add(col)), sum);
            }
            store(sum, sums.add(place));
        }
    }
}

/// A vector holds the sums of several columns, so squares of the matrix are transposed on their way.
///
/// # Safety
/// As for [`row_times`], where the row and the matrix's columns are contiguous.
#[inline(always)]
unsafe fn by_columns<T: Real, S: Simd>(simd: S, sums: *mut T, row: Raw<T>, matrix: Raw<T>) {
    let (width, stride) = (Vector::<T, S>::WIDTH, matrix.col_stride);
    let (whole, lag) = (matrix.rows - matrix.rows % width, LAG * line::<T>());
    for start in (0..matrix.cols).step_by(CHAINS * width) {
        // The last group repeats some columns of the one before it.
        let start = start.min(matrix.cols - CHAINS * width);
        let mut chains = [Vector::splat(simd, T::default()); CHAINS];
        // SAFETY: the squares and the remaining elements lie within the matrix.
        unsafe {
            for lead in (0..whole + (CHAINS - 1) * lag).step_by(width) {
                for (chain, sum) in chains.iter_mut().enumerate() {
                    let top = lead.wrapping_sub(chain * lag);
                    if top < whole {
                        let first = matrix.start.add((start + chain * width) * stride + top);
                        let square = transposed(simd, first, stride);
                        for (index, &elements) in square[..width].iter().enumerate() {
                            let factor = Vector::splat(simd, *row.start.add(top + index));
                            *sum = factor.mul_add(elements, *sum);
                        }
                    }
                }
            }
            for (first, mut sum) in (start..).step_by(width).zip(chains) {
                for at in whole..matrix.rows {
                    let mut elements = [T::default(); MAX_WIDTH];
                    for (index, element) in elements[..width].iter_mut().enumerate() {
                        *element = *matrix.at(at, first + index);
                    }
                    let factor = Vector::splat(simd, *row.at(0, at));
                    sum = factor.mul_add(Vector::load(simd, &elements), sum);
                }
                store(sum, sums.add(first));
            }
        }
    }
}
