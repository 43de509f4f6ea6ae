//! Small positive-definite blocks, one in each lane of a vector.
//!
//! The blocks are interleaved, so that one vector holds the same element of each, and the textbook
//! scalar algorithm runs on all of them at once. Lanes never mix, so their number changes no bit.
//!
//! ```text
//! A = L L^T;   U = L^-T;   A^-1 = U U^T
//! ```

use std::ops::Range;

use super::SYMMETRY_TOLERANCE;
use super::cholesky::pivot_tolerance;
use super::copy::load;
use super::line::line;
use crate::dispatch;
use crate::isa::{Isa, Simd, prefetch};
use crate::lane::Lane;
use crate::vector::{MAX_WIDTH, Mask, Real, Vector};

/// The blocks in a group.
pub(super) fn lanes<T: Real>(isa: Isa) -> usize {
    fn of<T: Real, S: Simd>(_: S) -> usize {
        Vector::<T, S>::WIDTH
    }
    dispatch!(isa, simd => of::<T, _>(simd))
}

/// The rows after the matrix in a group's storage: its damped diagonal, the square roots of that,
/// and a right-hand side.
pub(super) const EXTRA_ROWS: usize = 3;

/// Rows whose sums run together, to hide the latency of each. The last such bundle may run into
/// the extra rows, and its surplus sums are dropped.
const BUNDLE: usize = EXTRA_ROWS + 1;

/// Inverts a group of blocks in place, or solves for the right-hand sides in its last row. Returns
/// whether each lane succeeded. Meanwhile it fetches a group's worth of memory at each address
/// `ahead`.
#[inline(never)]
pub(super) fn run<T: Real>(
    isa: Isa,
    storage: &mut [T],
    n: usize,
    damping: T,
    solve: bool,
    ahead: [*const T; 2],
) -> [bool; MAX_WIDTH] {
    // A constant side unrolls the loops, whose bookkeeping is most of a small block's time.
    macro_rules! run {
        ($simd:ident, $n:expr) => {
            dispatch!(@with $simd, Group::new($simd, storage, $n, ahead).run(damping, solve))
        };
    }
    dispatch!(isa, simd => match n {
        4 => run!(simd, 4),
        8 => run!(simd, 8),
        _ => run!(simd, n),
    }, else run!(simd, n))
}

struct Group<'a, T, S> {
    simd: S,
    storage: &'a mut [T],
    n: usize,
    ahead: [*const T; 2],
}

impl<'a, T: Real, S: Simd> Group<'a, T, S> {
    const WIDTH: usize = Vector::<T, S>::WIDTH;

    #[inline(always)]
    fn new(simd: S, storage: &'a mut [T], n: usize, ahead: [*const T; 2]) -> Self {
        Self { simd, storage: &mut storage[..(n + EXTRA_ROWS) * n * Self::WIDTH], n, ahead }
    }

    #[inline(always)]
    fn run(&mut self, damping: T, solve: bool) -> [bool; MAX_WIDTH] {
        let sound = self.damp(damping) & self.factor();
        let sound = sound & if solve { self.solve() } else { self.invert() };
        let flags = Vector::select(sound, self.lit(1.0), self.lit(0.0));
        std::array::from_fn(|lane| flags.as_slice().get(lane) == Some(&T::from(true)))
    }

    /// Asks for one row's share of what is ahead. All at once, it would stall the arithmetic.
    #[inline(always)]
    fn fetch(&self, which: usize, row: usize) {
        let len = self.n * Self::WIDTH;
        for index in 0..len.div_ceil(line::<T>()) {
            prefetch(self.ahead[which].wrapping_add(row * len + index * line::<T>()));
        }
    }

    #[inline(always)]
    fn lit(&self, value: f64) -> Vector<T, S> {
        Vector::splat(self.simd, T::from_double(value))
    }

    #[inline(always)]
    fn all_lanes(&self) -> Mask<T, S> {
        self.lit(1.0).is_set()
    }

    #[inline(always)]
    fn get(&self, row: usize, col: usize) -> Vector<T, S> {
        Vector::load(self.simd, &self.storage[(row * self.n + col) * Self::WIDTH..])
    }

    #[inline(always)]
    fn set(&mut self, row: usize, col: usize, value: Vector<T, S>) {
        value.store(&mut self.storage[(row * self.n + col) * Self::WIDTH..]);
    }

    /// The sums of products of row `shared` with each of `N` rows from `first`, over some columns.
    #[inline(always)]
    fn dots<const N: usize>(
        &self,
        shared: usize,
        first: usize,
        cols: Range<usize>,
    ) -> [Vector<T, S>; N] {
        let stride = self.n * Self::WIDTH;
        let shared = self.storage[shared * stride..][..stride].as_ptr();
        let rows = self.storage[first * stride..][..N * stride].as_ptr();
        assert!(cols.end <= self.n);
        let mut sums = [self.lit(0.0); N];
        for col in cols {
            // SAFETY: each row is within the slices above, and the column is within a row.
            unsafe {
                let factor = load(self.simd, shared.add(col * Self::WIDTH));
                for (row, sum) in sums.iter_mut().enumerate() {
                    let other = load(self.simd, rows.add(row * stride + col * Self::WIDTH));
                    *sum = factor.mul_add(other, *sum);
                }
            }
        }
        sums
    }

    /// Damps the diagonal. Returns the lanes that are symmetric, and so finite off the diagonal.
    #[inline(always)]
    fn damp(&mut self, damping: T) -> Mask<T, S> {
        let (diagonals, roots) = (self.n, self.n + 1);
        let mut sound = self.all_lanes();
        for row in 0..self.n {
            let diagonal = self.get(row, row) + Vector::splat(self.simd, damping);
            let root = diagonal.abs().sqrt();
            self.set(row, row, diagonal);
            self.set(diagonals, row, diagonal);
            self.set(roots, row, root);
            let allowance = self.lit(SYMMETRY_TOLERANCE) * root;
            for col in 0..row {
                let gap = (self.get(row, col) - self.get(col, row)).abs();
                sound &= gap.le(allowance * self.get(roots, col));
            }
        }
        sound
    }

    /// Leaves L below the diagonal, and the reciprocals of its diagonal on it.
    #[inline(always)]
    fn factor(&mut self) -> Mask<T, S> {
        let tolerance = self.lit(pivot_tolerance::<T>(self.n));
        let mut sound = self.all_lanes();
        for col in 0..self.n {
            self.fetch(0, col);
            let diagonal = self.get(col, col);
            let pivot = diagonal - self.dots::<1>(col, col, 0..col)[0];
            sound &= pivot.gt(tolerance * diagonal);
            let reciprocal = self.lit(1.0) / pivot.sqrt();
            self.set(col, col, reciprocal);
            for first in (col + 1..self.n).step_by(BUNDLE) {
                let sums = self.dots::<BUNDLE>(col, first, 0..col);
                for (offset, &sum) in sums.iter().enumerate() {
                    let row = first + offset;
                    if row < self.n {
                        self.set(row, col, (self.get(row, col) - sum) * reciprocal);
                    }
                }
            }
        }
        sound
    }

    /// Builds U above the diagonal, then overwrites everything with the inverse.
    #[inline(always)]
    fn invert(&mut self) -> Mask<T, S> {
        let n = self.n;
        for col in 0..n {
            self.fetch(1, col);
            let factor = -self.get(col, col);
            for first in (0..col).step_by(BUNDLE) {
                let sums = self.dots::<BUNDLE>(col, first, first..col);
                for (offset, &sum) in sums.iter().enumerate() {
                    let row = first + offset;
                    if row < col {
                        self.set(row, col, sum * factor);
                    }
                }
            }
            // This row of L is spent. Later bundles start left of U's diagonal, and must find zeros.
            for spent in col - col % BUNDLE..col {
                self.set(col, spent, self.lit(0.0));
            }
        }
        let tolerance = self.lit(pivot_tolerance::<T>(n));
        let mut sound = self.all_lanes();
        for row in 0..n {
            for first in (0..row + 1).step_by(BUNDLE) {
                let sums = self.dots::<BUNDLE>(row, first, row..n);
                for (offset, &sum) in sums.iter().enumerate() {
                    let col = first + offset;
                    if col <= row {
                        self.set(row, col, sum);
                        self.set(col, row, sum);
                    }
                }
            }
            sound &= (self.get(row, row) * self.get(n, row) * tolerance).lt(self.lit(1.0));
        }
        sound
    }

    /// Substitutes forwards and then backwards. Returns the lanes whose solution is finite.
    #[inline(always)]
    fn solve(&mut self) -> Mask<T, S> {
        let x = self.n + EXTRA_ROWS - 1;
        for row in 0..self.n {
            let [sum] = self.dots(row, x, 0..row);
            self.set(x, row, (self.get(x, row) - sum) * self.get(row, row));
        }
        let mut sound = self.all_lanes();
        for row in (0..self.n).rev() {
            let known = self.get(x, row) * self.get(row, row);
            self.set(x, row, known);
            sound &= known.abs().le(self.lit(T::LIMITS.max));
            for col in 0..row {
                self.set(x, col, (-known).mul_add(self.get(row, col), self.get(x, col)));
            }
        }
        sound
    }
}
