//! The innermost loop of the product: a tile of outputs held in registers.

use super::copy::{load, store};
use super::view::Raw;
use crate::dispatch;
use crate::isa::{Isa, Simd, prefetch};
use crate::lane::Lane;
use crate::vector::{MAX_WIDTH, Real, Vector};

/// Rows in a tile. Each needs an address register, and with two vectors six fill AVX2's file.
pub(super) const TILE_ROWS: usize = 6;

/// Vectors across a tile: four with the 32 registers of AVX-512 and NEON, two with AVX2's 16.
const fn vectors<S: Simd>() -> usize {
    if cfg!(target_arch = "aarch64") || Vector::<f32, S>::WIDTH == MAX_WIDTH { 4 } else { 2 }
}

/// Columns in a tile.
pub(super) fn tile_cols<T: Real>(isa: Isa) -> usize {
    fn of<T: Real, S: Simd>(_: S) -> usize {
        vectors::<S>() * Vector::<T, S>::WIDTH
    }
    dispatch!(isa, simd => of::<T, _>(simd))
}

/// One row of tiles, over one stretch of the inner dimension.
pub(super) struct Strip<T> {
    /// From one to [`TILE_ROWS`] rows, and the stretch's columns.
    pub a: Raw<T>,
    /// The first panel: for each column of `a`, a tile's width of adjacent elements.
    pub b: *const T,
    /// The distance between rows of a panel.
    pub b_row_stride: usize,
    /// The distance between panels.
    pub b_panel_stride: usize,
    /// The outputs.
    pub c: Raw<T>,
    /// How far right of the first column of `c` its first row may be written; each row gains one.
    pub reach: isize,
    /// Whole tiles of running sums, which wait here between stretches.
    pub sums: *mut T,
    /// Whether the sums begin here, at zero.
    pub first: bool,
    /// Whether the sums end here, and go to `c`.
    pub last: bool,
    pub alpha: T,
    pub beta: T,
}

impl<T: Real> Strip<T> {
    /// # Safety
    /// `a` and the panels that cover `c` are readable. This thread alone has `c`, up to its reach,
    /// and `sums`, which is needed unless the stretch is both first and last.
    pub unsafe fn run(&self, isa: Isa) {
        // SAFETY: the caller's promise.
        dispatch!(isa, simd => unsafe { self.run_on(simd) })
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn run_on<S: Simd>(&self, simd: S) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { vectors::<S>() == 4 } {
                self.tiles::<S, 4, 2>(simd);
            } else {
                self.tiles::<S, 2, 1>(simd);
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), with panels of `WHOLE` vectors.
    #[inline(always)]
    unsafe fn tiles<S: Simd, const WHOLE: usize, const HALF: usize>(&self, simd: S) {
        let width = Vector::<T, S>::WIDTH;
        let (mut col, mut panel) = (0, self.b);
        // SAFETY: each tile begins within `c`, and has its own panel.
        unsafe {
            while col + HALF * width < self.c.cols {
                self.call_tile::<S, WHOLE>(simd, col, panel);
                (col, panel) = (col + WHOLE * width, panel.wrapping_add(self.b_panel_stride));
            }
            if col < self.c.cols {
                self.call_tile::<S, HALF>(simd, col, panel);
            }
        }
    }

    /// A tile is a function of its own because its loop needs nearly every address register.
    ///
    /// # Safety
    /// As for [`tile`](Self::tile).
    #[inline(never)]
    unsafe fn call_tile<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        col: usize,
        panel: *const T,
    ) {
        // SAFETY: the caller's promise.
        dispatch!(@with simd, unsafe { self.tile::<S, VECTORS>(simd, col, panel) })
    }

    /// # Safety
    /// As for [`run`](Self::run), where `panel` is the one at `col`.
    #[inline(always)]
    unsafe fn tile<S: Simd, const VECTORS: usize>(&self, simd: S, col: usize, panel: *const T) {
        let width = Vector::<T, S>::WIDTH;
        let zero = Vector::splat(simd, T::default());
        let waiting = self.sums.wrapping_add(col * TILE_ROWS);
        let mut sums = [[zero; VECTORS]; TILE_ROWS];
        // SAFETY: rows and steps stay within `a`, the panel and this tile's share of `sums`. The
        // whole of a tile is written to `c` only after a check that it is all within reach.
        unsafe {
            if !self.first {
                for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                    *sum = load(simd, waiting.add(index * width));
                }
            }
            // A short tile repeats its last row, and the repeats are dropped.
            let mut offsets = [0; TILE_ROWS];
            for (row, offset) in offsets.iter_mut().enumerate() {
                *offset = row.min(self.a.rows - 1) * self.a.row_stride;
                if self.last {
                    prefetch(self.c.at(row, col + VECTORS * width - 1));
                }
            }
            let (mut a, mut b, mut steps) = (self.a.start, panel, self.a.cols);
            while steps > 0 {
                let mut right = [zero; VECTORS];
                for (index, right) in right.iter_mut().enumerate() {
                    *right = load(simd, b.add(index * width));
                }
                for row in 0..TILE_ROWS {
                    let left = Vector::splat(simd, *a.add(offsets[row]));
                    for index in 0..VECTORS {
                        sums[row][index] = left.mul_add(right[index], sums[row][index]);
                    }
                }
                (a, b) = (a.wrapping_add(self.a.col_stride), b.wrapping_add(self.b_row_stride));
                steps -= 1;
            }

            let whole = self.c.rows == TILE_ROWS && col + VECTORS * width <= self.end_of_row(0);
            if !self.last {
                for (index, &sum) in sums.as_flattened().iter().enumerate() {
                    store(sum, waiting.add(index * width));
                }
            } else if whole && self.c.col_stride == 1 {
                let Self { c, alpha, beta, .. } = *self;
                for (row, sums) in sums.iter().enumerate() {
                    for (index, &sum) in sums.iter().enumerate() {
                        let target = c.start.add(row * c.row_stride + col + index * width);
                        finish(simd, target, alpha, sum, beta);
                    }
                }
            } else {
                // Indexing a copy leaves the sums themselves in registers.
                self.finish_edge(simd, col, &{ sums });
            }
        }
    }

    #[inline(always)]
    fn end_of_row(&self, row: usize) -> usize {
        (self.reach.saturating_add(row as isize + 1).max(0) as usize).min(self.c.cols)
    }

    /// Finishes a tile that is ragged, crosses the diagonal, or has scattered columns.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn finish_edge<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        col: usize,
        sums: &[[Vector<T, S>; VECTORS]],
    ) {
        let width = Vector::<T, S>::WIDTH;
        let Self { c, alpha, beta, .. } = *self;
        for (row, sums) in sums[..c.rows].iter().enumerate() {
            let end = self.end_of_row(row);
            for (col, &sum) in (col..end).step_by(width).zip(sums) {
                let count = width.min(end - col);
                // SAFETY: `count` columns from `col` are within reach, and `staged` holds a vector.
                unsafe {
                    if count == width && c.col_stride == 1 {
                        finish(simd, c.at(row, col), alpha, sum, beta);
                        continue;
                    }
                    let mut staged = [T::default(); MAX_WIDTH];
                    if beta != T::default() {
                        for (index, value) in staged[..count].iter_mut().enumerate() {
                            *value = *c.at(row, col + index);
                        }
                    }
                    finish(simd, staged.as_mut_ptr(), alpha, sum, beta);
                    for (index, &value) in staged[..count].iter().enumerate() {
                        *c.at(row, col + index) = value;
                    }
                }
            }
        }
    }
}

/// # Safety
/// One vector's elements are readable and writable at `target`.
#[inline(always)]
unsafe fn finish<T: Real, S: Simd>(simd: S, target: *mut T, alpha: T, sum: Vector<T, S>, beta: T) {
    let alpha = Vector::splat(simd, alpha);
    // SAFETY: the caller's promise.
    unsafe {
        if beta == T::default() {
            store(alpha * sum, target);
        } else {
            store(alpha.mul_add(sum, Vector::splat(simd, beta) * load(simd, target)), target);
        }
    }
}
