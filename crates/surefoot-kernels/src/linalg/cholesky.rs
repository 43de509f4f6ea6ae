//! The Cholesky factor A = L L^T of one matrix, by recursive halving, and the inverse from it.
//!
//! ```text
//! L11 = cholesky(A11);   L21 = A21 L11^-T;   L22 = cholesky(A22 - L21 L21^T)
//! ```

use std::fmt;

use super::line::{line, padded};
use super::product::{Outputs, multiply};
use super::triangular::{LEAF, Triangle, middle, solve};
use super::view::{MatMut, MatRef, pieces};
use super::workspace::Workspace;
use super::{SYMMETRY_TOLERANCE, for_each_if};
use crate::float_mode::DefaultFloatMode;
use crate::vector::Real;
use crate::{Result, error};

/// The smallest matrix whose inverse is worth sharing among threads.
const PARALLEL_SIDE: usize = 256;

/// What became of a block. Of several faults, the one with the lowest code is reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum BlockStatus {
    /// Its result was written.
    #[default]
    Done = 0,
    /// It holds a NaN or an infinity, after damping.
    NotFinite = 1,
    /// It is past [`SYMMETRY_TOLERANCE`].
    NotSymmetric = 2,
    /// A pivot is not above [`pivot_tolerance`], or the result overflows.
    NotPositiveDefinite = 3,
}

impl fmt::Display for BlockStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            BlockStatus::Done => "done",
            BlockStatus::NotFinite => "not finite",
            BlockStatus::NotSymmetric => "not symmetric",
            BlockStatus::NotPositiveDefinite => "singular or not positive definite",
        })
    }
}

/// The fraction of its diagonal element that each pivot of an `n` x `n` matrix must exceed. Rounding
/// can leave about this much where a singular matrix should have zero.
///
/// An inverse `x` is held to the same bound on `1 / x[i][i]`, the pivot that row `i` would have had
/// if it had come last.
pub fn pivot_tolerance<T: Real>(n: usize) -> f64 {
    8.0 * (n as f64).sqrt() * T::LIMITS.epsilon
}

/// Factors the symmetric positive-definite matrix `a` as `l * l.t()`, with zeros above the diagonal
/// of `l`.
///
/// A matrix that is not finite, clearly not symmetric, indefinite or singular to working precision
/// is a [`Numerical`](crate::ErrorKind::Numerical) error. After an error `l` is unchanged.
pub fn cholesky<T: Real>(
    l: MatMut<'_, T>,
    a: MatRef<'_, T>,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    let n = a.raw.side()?;
    l.raw.expect_shape("the Cholesky factor", n, n)?;
    let [scratch] = workspace.arrays([factor_len::<T>(n)])?;
    type Factor<T> = for<'a> fn(MatRef<T>, T, &'a mut [T]) -> Result<MatMut<'a, T>, BlockStatus>;
    let factor = precompiled!(factor::<T> as Factor<T>)(a, T::default(), scratch);
    let mut factor = factor.map_err(|status| error!(Numerical, "the matrix is {status}"))?;
    for row in 0..n {
        (row + 1..n).for_each(|col| factor.set(row, col, T::default()));
    }
    l.assign(factor.share());
    Ok(())
}

impl<T: Real> Workspace<T> {
    /// Makes room for [`cholesky`] of an `n` x `n` matrix.
    pub fn reserve_cholesky(&mut self, n: usize) -> Result<()> {
        self.arrays([factor_len::<T>(n)]).map(drop)
    }
}

/// The scratch that [`factor`] needs.
pub(super) fn factor_len<T>(n: usize) -> usize {
    n.saturating_add(1).saturating_mul(padded::<T>(n))
}

/// The factor of `a + damping * I`, as the lower triangle of a matrix in `scratch`.
pub(super) fn factor<'a, T: Real>(
    a: MatRef<'_, T>,
    damping: T,
    scratch: &'a mut [T],
) -> Result<MatMut<'a, T>, BlockStatus> {
    let (n, stride) = (a.rows(), padded::<T>(a.rows()));
    let (roots, rows) = scratch.split_at_mut(stride);
    MatMut::of(rows, n, n, stride).assign(a);
    inspect(MatRef::of(rows, n, n, stride), damping, roots)?;
    for (index, row) in rows.chunks_exact_mut(stride).take(n).enumerate() {
        row[index] += damping;
    }
    let mut l = MatMut::of(rows, n, n, stride);
    factor_by_halves(l.reborrow());

    // A negative pivot has left a NaN, which fails this test too.
    let tolerance = pivot_tolerance::<T>(n).sqrt();
    let sound =
        (0..n).all(|index| l.get(index, index).to_double() > tolerance * roots[index].to_double());
    if sound { Ok(l) } else { Err(BlockStatus::NotPositiveDefinite) }
}

/// Finds the faults that show without factoring, and the square roots of the damped diagonal.
pub(super) fn inspect<T: Real>(
    a: MatRef<'_, T>,
    damping: T,
    roots: &mut [T],
) -> Result<(), BlockStatus> {
    let (n, is_finite) = (a.rows(), |value: T| value.to_double().is_finite());
    let roots = &mut roots[..n];
    for (row, root) in roots.iter_mut().enumerate() {
        *root = T::from_double((a.get(row, row) + damping).to_double().abs().sqrt());
    }
    let finite_diagonal = roots.iter().all(|&root| is_finite(root));
    if finite_diagonal && is_symmetric(a, roots) {
        Ok(())
    } else if finite_diagonal && (0..n).all(|row| (0..n).all(|col| is_finite(a.get(row, col)))) {
        Err(BlockStatus::NotSymmetric)
    } else {
        Err(BlockStatus::NotFinite)
    }
}

/// Compares the triangles a tile at a time. Anything that is not finite fails too.
fn is_symmetric<T: Real>(a: MatRef<'_, T>, roots: &[T]) -> bool {
    const SIDE: usize = 32;
    let mut tiles = [[T::default(); SIDE * SIDE]; 2];
    let mut symmetric = true;
    for rows in pieces(0..a.rows(), SIDE) {
        for cols in pieces(0..rows.end, SIDE) {
            for (tile, source) in tiles.iter_mut().zip([a, a.t()]) {
                let source = source.part(rows.clone(), cols.clone());
                MatMut::of(tile, rows.len(), cols.len(), SIDE).assign(source);
            }
            for (row, &root) in roots[rows.clone()].iter().enumerate() {
                let allowance = T::from_double(SYMMETRY_TOLERANCE) * root;
                let [lower, upper] = tiles.each_ref().map(|tile| &tile[row * SIDE..][..cols.len()]);
                for (col, &root) in roots[cols.clone()].iter().enumerate() {
                    let (gap, limit) = (lower[col] - upper[col], allowance * root);
                    symmetric &= (-limit <= gap) & (gap <= limit);
                }
            }
        }
    }
    symmetric
}

fn factor_by_halves<T: Real>(a: MatMut<'_, T>) {
    let (n, one) = (a.rows(), T::from(true));
    if n <= LEAF {
        return factor_leaf(a);
    }
    let (top, bottom) = a.cut_rows(middle(n));
    let ((mut first, _), (mut below, mut second)) =
        (top.cut_cols(middle(n)), bottom.cut_cols(middle(n)));
    factor_by_halves(first.reborrow());
    solve(Triangle::Lower, below.reborrow().t(), first.share());
    multiply(Outputs::Lower, second.reborrow(), -one, below.share(), below.share().t(), one);
    factor_by_halves(second);
}

/// Works in `f64`, where the products of an `f32` matrix are exact without fusing.
fn factor_leaf<T: Real>(mut a: MatMut<'_, T>) {
    let n = a.rows();
    let mut columns = [[0.0; LEAF]; LEAF];
    for col in 0..n {
        let mut column = [0.0; LEAF];
        (col..n).for_each(|row| column[row] = a.get(row, col).to_double());
        for earlier in &columns[..col] {
            for (value, &other) in column.iter_mut().zip(earlier) {
                *value -= earlier[col] * other;
            }
        }
        let root = column[col].sqrt();
        for row in col..n {
            let value = T::from_double(if row == col { root } else { column[row] / root });
            a.set(row, col, value);
            columns[col][row] = value.to_double();
        }
    }
}

/// The columns of an inverse that are solved for together. The product reads a narrow strip in
/// place, but a factor that outgrows the cache must not be read too many times.
fn strip_width<T>(n: usize) -> usize {
    (if n <= 1024 { 2 } else { 6 }) * line::<T>()
}

/// The scratch that [`invert`] needs.
pub(super) fn inverse_len<T>(n: usize) -> usize {
    n.div_ceil(strip_width::<T>(n)).saturating_mul(strip_width::<T>(n)).saturating_mul(n)
}

/// Writes the inverse of `l * l.t()`, whose diagonal is `diagonal`, unless it is singular after all.
///
/// From its diagonal down, a strip of the inverse depends only on that corner of `l`. So the lower
/// triangle takes a third of the work of solving for every column in full.
pub(super) fn invert<T: Real>(
    mut out: MatMut<'_, T>,
    mut l: MatMut<'_, T>,
    diagonal: impl Fn(usize) -> T,
    scratch: &mut [T],
) -> Result<(), BlockStatus> {
    // With its transpose written out, both solves read the factor by rows, which needs no packing.
    l.reborrow().mirror();
    let (n, both, width) = (l.rows(), l.share(), strip_width::<T>(l.rows()));
    let strips = scratch.chunks_exact_mut(n * width).zip(pieces(0..n, width));
    for_each_if(n >= PARALLEL_SIDE, strips, |(strip, cols)| {
        let (rows, corner) = (n - cols.start, both.part(cols.start..n, cols.start..n));
        strip[..rows * width].fill(T::default());
        let mut x = MatMut::of(strip, rows, cols.len(), width);
        (0..cols.len()).for_each(|index| x.set(index, index, T::from(true)));
        solve(Triangle::Lower, x.reborrow(), corner);
        solve(Triangle::Upper, x, corner);
    });

    let tolerance = T::from_double(pivot_tolerance::<T>(n));
    let inverse_diagonal = |row| scratch[row / width * n * width + row % width * (width + 1)];
    if !(0..n).all(|row| inverse_diagonal(row) * diagonal(row) * tolerance < T::from(true)) {
        return Err(BlockStatus::NotPositiveDefinite);
    }
    for (strip, cols) in scratch.chunks_exact(n * width).zip(pieces(0..n, width)) {
        let x = MatRef::of(strip, n - cols.start, cols.len(), width);
        out.reborrow().part(cols.start..n, cols).assign(x);
    }
    out.mirror();
    Ok(())
}
