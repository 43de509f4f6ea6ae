//! Each [`Routine`] for one matrix on the CPU.

use super::qr::orthonormalize_in_order;
use super::{MatMut, MatRef, Workspace, eigh, inverse_root, matmul, qr, solve_lower};
use crate::device::Routine;
use crate::vector::Real;
use crate::{Result, ensure};

/// One matrix's part of a [`Stack`](crate::device::Stack). What that lacks is empty.
pub(crate) struct Operands<'a, T> {
    pub shape: &'a [usize],
    pub out: &'a mut [T],
    pub input: &'a [T],
    pub numbers: &'a mut [f64],
}

pub(crate) fn apply<T: Real>(
    routine: Routine,
    operands: Operands<'_, T>,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let Operands { shape, out, input, numbers } = operands;
    let (rows, columns) = (shape[0], shape[1]);
    match routine {
        Routine::Qr => {
            let (q, a) = (MatMut::new(out, rows, columns)?, MatRef::new(input, rows, columns)?);
            let (q, a) = if rows < columns { (q.t(), a.t()) } else { (q, a) };
            qr(q, None, a, workspace)?;
        }
        Routine::SortedQr => {
            numbers.iter_mut().zip(0..).for_each(|(number, row)| *number = f64::from(row));
            let quotients =
                Vec::from_iter(out.chunks(rows).zip(input.chunks(rows)).map(|(a, b)| dot(a, b)));
            let mut order = Vec::from_iter(0..rows);
            order.sort_by(|&i, &j| quotients[j].total_cmp(&quotients[i]));
            let (q, a) = (MatMut::new(out, rows, rows)?, MatRef::new(input, rows, rows)?);
            orthonormalize_in_order(q.t(), a.t(), &order, workspace)?;
            numbers.iter_mut().zip(order).for_each(|(number, row)| *number = row as f64);
        }
        Routine::Eigenvectors => {
            let (vectors, a) = (MatMut::new(out, rows, rows)?, MatRef::new(input, rows, rows)?);
            eigh(&mut vec![T::default(); rows], vectors.t(), a, workspace)?;
        }
        Routine::InverseRoot { order, ridge } => {
            let (root, a) = (MatMut::new(out, rows, rows)?, MatRef::new(input, rows, rows)?);
            inverse_root(root, a, order, ridge, workspace)?;
            scale(out, 1.0 / largest_on_diagonal(out, rows).1);
        }
        Routine::SpectralNorm => {
            numbers[0] = 0.0;
            numbers[0] = spectral_norm(input, rows)?;
        }
        Routine::Solve { by_rows } => {
            let (x, side) =
                (MatMut::new(out, rows, columns)?, if by_rows { columns } else { rows });
            if solve_lower(if by_rows { x.t() } else { x }, MatRef::new(input, side, side)?.t())
                .is_err()
            {
                out.fill(T::from_double(f64::NAN));
            }
        }
        Routine::Permute => {
            let after = shape[2];
            for (out, input) in out.chunks_mut(columns * after).zip(input.chunks(columns * after)) {
                let sources = numbers.iter().map(|&source| source as usize);
                match after {
                    1 => out.iter_mut().zip(sources).for_each(|(to, source)| *to = input[source]),
                    _ => (out.chunks_mut(after).zip(sources)).for_each(|(to, source)| {
                        to.copy_from_slice(&input[source * after..][..after])
                    }),
                }
            }
        }
        Routine::UpperTriangle => {
            out.chunks_mut(rows)
                .enumerate()
                .for_each(|(index, row)| row[..index].fill(T::default()));
        }
    }
    Ok(())
}

/// Three steps of the power method, from the row with the largest entry of the diagonal.
fn spectral_norm<T: Real>(matrix: &[T], n: usize) -> Result<f64> {
    let norm = if matrix.len() == n {
        let mut magnitudes = matrix.iter().map(|value| value.to_double().abs());
        magnitudes
            .try_fold(0.0, |most, it| it.is_finite().then(|| it.max(most)))
            .unwrap_or(f64::NAN)
    } else {
        let (row, largest) = largest_on_diagonal(matrix, n);
        let (mut x, mut y) = (matrix[row * n..][..n].to_vec(), vec![T::default(); n]);
        for _ in 0..2 {
            let length = dot(&x, &x).sqrt();
            scale(&mut x, 1.0 / length);
            let (left, right) = (MatRef::new(&x, 1, n)?, MatRef::new(matrix, n, n)?);
            matmul(MatMut::new(&mut y, 1, n)?, T::from_double(1.0), left, right, T::default())?;
            std::mem::swap(&mut x, &mut y);
        }
        if largest > 0.0 { dot(&x, &x).sqrt() } else { largest }
    };
    ensure!(norm.is_normal(), Numerical, "the norm is {norm}");
    Ok(norm)
}

/// Summed in order in `f64`.
fn dot<T: Real>(left: &[T], right: &[T]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left.to_double() * right.to_double()).sum()
}

/// Multiplies every value, rounding once.
fn scale<T: Real>(values: &mut [T], by: f64) {
    values.iter_mut().for_each(|value| *value = T::from_double(value.to_double() * by));
}

/// Its position and value. A NaN may be passed over.
fn largest_on_diagonal<T: Real>(matrix: &[T], n: usize) -> (usize, f64) {
    let diagonal = matrix.iter().step_by(n + 1).map(|value| value.to_double()).enumerate();
    diagonal.fold((0, 0.0), |best, next| if next.1 > best.1 { next } else { best })
}
