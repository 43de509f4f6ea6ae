//! Moving elements between layouts: copies, transposes and mirror images.

use std::ops::Range;

use fearless_simd::SimdBase;

use super::line::line;
use super::view::{MatMut, MatRef, Raw, pieces};
use crate::isa::{Isa, Simd, prefetch};
use crate::settings::isa;
use crate::vector::{MAX_WIDTH, Real, Vector};
use crate::{Result, dispatch};

/// Short rows that lie far apart come as a surprise to the hardware, so they are fetched this many
/// ahead. That runs past the end too, where the next part of a larger matrix often is.
pub(super) const ROWS_AHEAD: usize = 8;

/// Copies a matrix into another of its shape, whatever their layouts, on the calling thread.
pub fn copy<T: Real>(target: MatMut<'_, T>, source: MatRef<'_, T>) -> Result<()> {
    target.raw.expect_shape("the copy", source.rows(), source.cols())?;
    target.assign(source);
    Ok(())
}

impl<T: Real> MatMut<'_, T> {
    /// Copies in a matrix that is known to have this shape.
    pub(super) fn assign(self, source: MatRef<'_, T>) {
        assert_eq!((self.rows(), self.cols()), (source.rows(), source.cols()));
        let copy = precompiled!(copy_raw::<T> as unsafe fn(Isa, Raw<T>, Raw<T>));
        // SAFETY: the views grant the access, and a `MatMut` overlaps nothing.
        unsafe { copy(isa(), self.raw, source.raw) };
    }

    /// Makes a square symmetric by copying its lower triangle over the upper.
    pub(super) fn mirror(self) {
        assert_eq!(self.rows(), self.cols());
        // SAFETY: the view grants the access to a square.
        unsafe { mirror(isa(), self.raw, 0..self.rows(), 0..self.rows()) };
    }
}

/// # Safety
/// `source` is readable, and `target` is writable, of the same shape and apart from it.
#[inline(never)]
pub(super) unsafe fn copy_raw<T: Real>(isa: Isa, target: Raw<T>, source: Raw<T>) {
    if target.rows == 0 || target.cols == 0 {
        return;
    }
    let (target, source) =
        if target.col_stride == 1 { (target, source) } else { (target.t(), source.t()) };
    // SAFETY: the caller's promise holds for the transposes too.
    dispatch!(isa, simd => unsafe { copy_rows(simd, target, source) })
}

/// # Safety
/// As for [`copy_raw`].
#[inline(always)]
unsafe fn copy_rows<T: Real, S: Simd>(simd: S, target: Raw<T>, source: Raw<T>) {
    let width = Vector::<T, S>::WIDTH;
    let Raw { rows, cols, .. } = target;
    let (mut done_rows, mut done_cols) = (0, cols - cols % width);
    // SAFETY: every index is within the common shape, and vectors run along unit strides.
    unsafe {
        if target.col_stride == 1 && source.col_stride == 1 {
            done_rows = rows;
            for row in 0..rows {
                for col in (0..cols).step_by(line::<T>()) {
                    prefetch(source.at(row + ROWS_AHEAD, col));
                }
                for col in (0..done_cols).step_by(width) {
                    store(load(simd, source.at(row, col)), target.at(row, col));
                }
            }
        } else if target.col_stride == 1 && source.row_stride == 1 {
            done_rows = rows - rows % width;
            // Strips as wide as a cache line or two, so that neither side's lines are fetched twice.
            for strip in pieces(0..done_cols, MAX_WIDTH) {
                for row in (0..done_rows).step_by(width) {
                    for col in strip.clone().step_by(width) {
                        let (from, to) = (source.at(row, col), target.at(row, col));
                        transpose_square(simd, to, target.row_stride, from, source.col_stride);
                    }
                }
            }
        } else {
            done_cols = 0;
        }
        for row in (if done_cols == cols { done_rows } else { 0 })..rows {
            for col in (if row < done_rows { done_cols } else { 0 })..cols {
                *target.at(row, col) = *source.at(row, col);
            }
        }
    }
}

/// Transposes a square whose side is one vector.
///
/// # Safety
/// That many vectors, a stride apart, are readable at `source` and writable at `target`.
#[inline(always)]
unsafe fn transpose_square<T: Real, S: Simd>(
    simd: S,
    target: *mut T,
    target_stride: usize,
    source: *const T,
    source_stride: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let rows = transposed(simd, source, source_stride);
        for (index, &row) in rows[..Vector::<T, S>::WIDTH].iter().enumerate() {
            store(row, target.add(index * target_stride));
        }
    }
}

/// The columns of a square whose side is one vector.
///
/// # Safety
/// That many vectors, a stride apart, are readable at `source`.
#[inline(always)]
pub(super) unsafe fn transposed<T: Real, S: Simd>(
    simd: S,
    source: *const T,
    stride: usize,
) -> [Vector<T, S>; MAX_WIDTH] {
    let width = Vector::<T, S>::WIDTH;
    let mut rows = [Vector::splat(simd, T::default()); MAX_WIDTH];
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4 && width == 8 {
        // SAFETY: the caller's promise. Such a vector is that register, and proves that the CPU has it.
        let columns = unsafe { transposed_by_avx(source.cast(), stride) };
        for (row, column) in rows.iter_mut().zip(&columns) {
            // SAFETY: as above.
            *row = unsafe { std::mem::transmute_copy(column) };
        }
        return rows;
    }
    for (index, row) in rows[..width].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *row = unsafe { load(simd, source.add(index * stride)) };
    }
    // A perfect shuffle rotates the bits of an element's index by one, so these swap its halves.
    for _ in 0..width.ilog2() {
        let before = rows;
        for index in 0..width / 2 {
            let (low, high) = before[index].0.interleave(before[index + width / 2].0);
            (rows[2 * index], rows[2 * index + 1]) = (Vector(low), Vector(high));
        }
    }
    rows
}

/// AVX's shuffles are quick only within each half of a register, so the loads do the crossing.
///
/// # Safety
/// As for [`transposed`], on a CPU with AVX.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transposed_by_avx(source: *const f32, stride: usize) -> [std::arch::x86_64::__m256; 8] {
    use std::arch::x86_64::*;
    // SAFETY: the caller's promise.
    unsafe {
        let mut columns = [_mm256_setzero_ps(); 8];
        for first in [0, 4] {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (index, row) in rows.iter_mut().enumerate() {
                let low = source.add(index * stride + first);
                *row = _mm256_loadu2_m128(low.add(4 * stride), low);
            }
            let [a, b, c, d] = rows;
            let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            for (at, (upper, lower)) in [(first, low), (first + 2, high)] {
                columns[at] = _mm256_shuffle_ps::<0x44>(upper, lower);
                columns[at + 1] = _mm256_shuffle_ps::<0xee>(upper, lower);
            }
        }
        columns
    }
}

/// Copies the elements of a block that lie below the diagonal to their places above it.
///
/// # Safety
/// The matrix is square, those elements are readable, and their images are writable.
pub(super) unsafe fn mirror<T: Real>(
    isa: Isa,
    matrix: Raw<T>,
    rows: Range<usize>,
    cols: Range<usize>,
) {
    for strip in pieces(rows, MAX_WIDTH) {
        let below = cols.start..strip.start.clamp(cols.start, cols.end);
        let source = matrix.part(strip.clone(), below.clone());
        // SAFETY: all that is read is below the diagonal, and all that is written is its image.
        unsafe {
            copy_raw(isa, matrix.t().part(strip.clone(), below.clone()), source);
            for row in strip {
                for col in below.end..cols.end.min(row) {
                    *matrix.at(col, row) = *matrix.at(row, col);
                }
            }
        }
    }
}

/// # Safety
/// One vector's elements are readable at `source`.
#[inline(always)]
pub(super) unsafe fn load<T: Real, S: Simd>(simd: S, source: *const T) -> Vector<T, S> {
    // SAFETY: the caller's promise.
    Vector::load(simd, unsafe { std::slice::from_raw_parts(source, Vector::<T, S>::WIDTH) })
}

/// # Safety
/// One vector's elements are writable at `target`.
#[inline(always)]
pub(super) unsafe fn store<T: Real, S: Simd>(vector: Vector<T, S>, target: *mut T) {
    // SAFETY: the caller's promise.
    vector.store(unsafe { std::slice::from_raw_parts_mut(target, Vector::<T, S>::WIDTH) });
}
