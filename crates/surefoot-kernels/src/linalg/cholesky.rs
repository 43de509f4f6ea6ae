//! The Cholesky factor A = L L^T of one matrix, by recursive halving, and the inverse from it.
//!
//! ```text
//! L11 = cholesky(A11);   L21 = A21 L11^-T;   L22 = cholesky(A22 - L21 L21^T)
//! ```

use super::blocks::BlockStatus;
use super::line::padded;
use super::product::{Outputs, multiply};
use super::triangular::{LEAF, Triangle, middle, solve};
use super::view::{MatMut, MatRef};
use super::workspace::Workspace;
use super::{SYMMETRY_TOLERANCE, for_each_if};
use crate::vector::Real;
use crate::{Result, error};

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
    let n = a.raw.side()?;
    l.raw.expect_shape("the Cholesky factor", n, n)?;
    let [scratch] = workspace.arrays([factor_len::<T>(n)])?;
    type Factor<T> = for<'a> fn(MatRef<T>, T, &'a mut [T]) -> Result<MatRef<'a, T>, BlockStatus>;
    let factor = precompiled!(factor::<T> as Factor<T>)(a, T::default(), scratch);
    l.assign(factor.map_err(|status| error!(Numerical, "the matrix is {status}"))?);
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

/// The factor of `a + damping * I`, in `scratch`.
pub(super) fn factor<'a, T: Real>(
    a: MatRef<'_, T>,
    damping: T,
    scratch: &'a mut [T],
) -> Result<MatRef<'a, T>, BlockStatus> {
    let (n, stride) = (a.rows(), padded::<T>(a.rows()));
    let (roots, rows) = scratch.split_at_mut(stride);
    inspect(a, damping, roots)?;
    MatMut::of(rows, n, n, stride).assign(a);
    for (index, row) in rows.chunks_exact_mut(stride).take(n).enumerate() {
        row[index] += damping;
        row[index + 1..].fill(T::default());
    }
    factor_by_halves(MatMut::of(rows, n, n, stride));

    // A negative pivot has left a NaN, which fails this test too.
    let (l, tolerance) = (MatRef::of(rows, n, n, stride), pivot_tolerance::<T>(n).sqrt());
    let sound =
        (0..n).all(|index| l.get(index, index).to_f64() > tolerance * roots[index].to_f64());
    if sound { Ok(l) } else { Err(BlockStatus::NotPositiveDefinite) }
}

/// Finds the faults that show without factoring, and the square roots of the damped diagonal.
pub(super) fn inspect<T: Real>(
    a: MatRef<'_, T>,
    damping: T,
    roots: &mut [T],
) -> Result<(), BlockStatus> {
    let (n, tolerance) = (a.rows(), T::from_f64(SYMMETRY_TOLERANCE));
    let is_finite = |value: T| value.to_f64().is_finite();
    let mut symmetric = true;
    for row in 0..n {
        roots[row] = T::from_f64((a.get(row, row) + damping).to_f64().abs().sqrt());
        if !is_finite(roots[row]) {
            return Err(BlockStatus::NotFinite);
        }
        let allowance = tolerance * roots[row];
        for (col, &root) in roots[..row].iter().enumerate() {
            let (gap, limit) = (a.get(row, col) - a.get(col, row), allowance * root);
            symmetric &= (-limit <= gap) & (gap <= limit);
        }
    }
    if symmetric {
        Ok(())
    } else if (0..n).all(|row| (0..n).all(|col| is_finite(a.get(row, col)))) {
        Err(BlockStatus::NotSymmetric)
    } else {
        Err(BlockStatus::NotFinite)
    }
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
    solve(Triangle::Lower, below.reborrow().t(), first.as_ref());
    multiply(Outputs::Lower, second.reborrow(), -one, below.as_ref(), below.as_ref().t(), one);
    factor_by_halves(second);
}

/// Works in `f64`, where the products of an `f32` matrix are exact without fusing.
fn factor_leaf<T: Real>(mut a: MatMut<'_, T>) {
    let n = a.rows();
    let mut columns = [[0.0; LEAF]; LEAF];
    for col in 0..n {
        let mut column = [0.0; LEAF];
        (col..n).for_each(|row| column[row] = a.get(row, col).to_f64());
        for earlier in &columns[..col] {
            for (value, &other) in column.iter_mut().zip(earlier) {
                *value -= earlier[col] * other;
            }
        }
        let root = column[col].sqrt();
        for row in col..n {
            let value = T::from_f64(if row == col { root } else { column[row] / root });
            a.set(row, col, value);
            columns[col][row] = value.to_f64();
        }
    }
}

/// Overwrites `b` with the solution of `l * l.t() * x = b`.
pub(super) fn solve_factored<T: Real>(mut b: MatMut<'_, T>, l: MatRef<'_, T>) {
    solve(Triangle::Lower, b.reborrow(), l);
    solve(Triangle::Upper, b, l.t());
}

/// Turns the identity in `inverse` into the inverse of `l * l.t()`.
///
/// From its diagonal down, a strip of the inverse depends only on that corner of `l`. So the lower
/// triangle takes a third of the work of solving for every column in full.
pub(super) fn invert_factored<T: Real>(mut inverse: MatMut<'_, T>, l: MatRef<'_, T>) {
    let n = l.rows();
    let (large, width) = if n < 256 { (false, 32) } else { (true, 64) };
    for_each_if(large, inverse.reborrow().strips(width).enumerate(), |(index, strip)| {
        let (corner, cols) = (index * width..n, 0..strip.cols());
        solve_factored(strip.part(corner.clone(), cols), l.part(corner.clone(), corner));
    });
    inverse.mirror();
}
