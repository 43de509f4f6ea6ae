//! The thin QR decomposition, by blocked Householder reflections (Golub and Van Loan, "Matrix
//! Computations", section 5.2).
//!
//! The work is done on the transpose, where a column is contiguous. Each column is first scaled by
//! its own power of two, which changes no bit of Q and keeps any finite input in range.

use super::householder::{self, BLOCK, Order, accumulate, apply_block, make_reflector};
use super::line::{add_multiple, dot, line_start, normalize, padded, scale};
use super::view::{MatMut, MatRef, pieces};
use super::workspace::Workspace;
use crate::float_mode::DefaultFloatMode;
use crate::isa::Simd;
use crate::settings::isa;
use crate::vector::Real;
use crate::{Result, dispatch, ensure, error};

/// Factors the m x n matrix `a` as `q * r`. With k = min(m, n), `q` is m x k with orthonormal
/// columns, whatever the rank, and `r` is k x n and upper triangular, with no negative number on its
/// diagonal. Pass `None` for `r` if it is not needed.
///
/// Input that is not finite, or an `r` that would overflow, is a
/// [`Numerical`](crate::ErrorKind::Numerical) error. After an error the outputs are unchanged.
pub fn qr<T: Real>(
    q: MatMut<'_, T>,
    r: Option<MatMut<'_, T>>,
    a: MatRef<'_, T>,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let rank = a.rows().min(a.cols());
    q.raw.expect_shape("Q", a.rows(), rank)?;
    r.as_ref().map_or(Ok(()), |r| r.raw.expect_shape("R", rank, a.cols()))?;
    if rank == 0 {
        return Ok(());
    }
    factor_in_order(q, r, a, None, workspace)
}

/// The `q` of [`qr`] for the columns of the square `a`, taken in this order.
pub(super) fn orthonormalize_in_order<T: Real>(
    q: MatMut<'_, T>,
    a: MatRef<'_, T>,
    order: &[usize],
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let n = order.len();
    assert!(n > 0 && [q.rows(), q.cols(), a.rows(), a.cols()] == [n; 4]);
    factor_in_order(q, None, a, Some(order), workspace)
}

fn factor_in_order<T: Real>(
    q: MatMut<'_, T>,
    r: Option<MatMut<'_, T>>,
    a: MatRef<'_, T>,
    order: Option<&[usize]>,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    type Factor<T> = fn(
        MatMut<T>,
        Option<MatMut<T>>,
        MatRef<T>,
        Option<&[usize]>,
        &mut Workspace<T>,
    ) -> Result<()>;
    precompiled!(factor::<T> as Factor<T>)(q, r, a, order, workspace)
}

impl<T: Real> Workspace<T> {
    /// Makes room for [`qr`] of a `rows` x `cols` matrix.
    pub fn reserve_qr(&mut self, rows: usize, cols: usize) -> Result<()> {
        self.arrays(layout::<T>(rows, cols)).map(drop)
    }
}

fn layout<T>(rows: usize, cols: usize) -> [usize; 6] {
    let (rank, stride) = (rows.min(cols), padded::<T>(rows));
    let [columns, basis, triangle] =
        [(cols, stride), (rank, stride), (cols, rank)].map(|(rows, len)| rows.saturating_mul(len));
    [columns, basis, triangle, cols, rank, householder::scratch_len(rank, cols)]
}

fn factor<T: Real>(
    q: MatMut<'_, T>,
    r: Option<MatMut<'_, T>>,
    a: MatRef<'_, T>,
    order: Option<&[usize]>,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let (rows, cols) = (a.rows(), a.cols());
    let (rank, stride) = (rows.min(cols), padded::<T>(rows));
    let [columns, basis, triangle, scales, taus, scratch] =
        workspace.arrays(layout::<T>(rows, cols))?;

    if order.is_none() {
        MatMut::of(columns, cols, rows, stride).assign(a.t());
    }
    for (index, column) in columns.chunks_exact_mut(stride).enumerate() {
        if let Some(source) = order.map(|order| order[index]) {
            MatMut::of(column, 1, rows, stride).assign(a.t().part(source..source + 1, 0..rows));
        }
        column[rows..].fill(T::default());
        let not_finite = || error!(Numerical, "column {index} of the matrix is not finite");
        scales[index] = T::from_double(1.0 / normalize(column).ok_or_else(not_finite)?);
    }

    for block in pieces(0..rank, BLOCK) {
        let (start, end) = (block.start, block.end);
        let (panel, rest) = columns[start * stride..].split_at_mut(block.len() * stride);
        let (triangle, taus) = (&mut triangle[start * rank..end * rank], &mut taus[block]);
        dispatch!(isa(), simd => factor_panel(simd, panel, start, triangle, taus));
        let vectors =
            MatRef::of(panel, end - start, rows, stride).part(0..end - start, start..rows);
        let rest = MatMut::of(rest, cols - end, rows, stride).part(0..cols - end, start..rows);
        apply_block(rest, vectors, taus, Order::FirstToLast, scratch);
    }
    let (vectors, beyond) = columns.split_at(rank * stride);
    MatMut::of(&mut triangle[rank * rank..], cols - rank, rank, rank).assign(MatRef::of(
        beyond,
        cols - rank,
        rank,
        stride,
    ));
    accumulate(basis, stride, MatRef::of(vectors, rank, rows, stride), taus, scratch);

    // Negating a column of Q and a row of R leaves their product as it was.
    let signs = taus;
    for (index, column) in basis.chunks_exact_mut(stride).enumerate() {
        signs[index] = T::from_double(1f64.copysign(triangle[index * rank + index].to_double()));
        scale(column, signs[index]);
    }
    if let Some(r) = r {
        for (index, (column, &scale)) in triangle.chunks_exact_mut(rank).zip(&*scales).enumerate() {
            for (value, &sign) in column.iter_mut().zip(&*signs).take(index + 1) {
                *value *= sign * scale;
                ensure!(value.to_double().is_finite(), Numerical, "column {index} of R overflows");
            }
        }
        r.assign(MatRef::of(triangle, cols, rank, rank).t());
    }
    q.assign(MatRef::of(basis, rank, rows, stride).t());
    Ok(())
}

/// Turns the columns from `start` into reflectors, moving their part of R into `triangle`.
#[inline(always)]
fn factor_panel<T: Real, S: Simd>(
    simd: S,
    panel: &mut [T],
    start: usize,
    triangle: &mut [T],
    taus: &mut [T],
) {
    let (stride, rank) = (panel.len() / taus.len(), triangle.len() / taus.len());
    triangle.fill(T::default());
    for (index, finished) in triangle.chunks_exact_mut(rank).enumerate() {
        let lead = start + index;
        let (column, later) = panel[index * stride..].split_at_mut(stride);
        finished[..lead].copy_from_slice(&column[..lead]);
        let reflection = make_reflector(simd, column, lead);
        (finished[lead], taus[index]) = (reflection.head, reflection.tau);

        let from = line_start::<T>(lead);
        for later in later.chunks_exact_mut(stride) {
            let overlap = dot(simd, &column[from..], &later[from..]);
            add_multiple(simd, &mut later[from..], -reflection.tau * overlap, &column[from..]);
        }
    }
}
