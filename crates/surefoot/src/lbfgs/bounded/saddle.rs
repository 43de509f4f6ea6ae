//! The `2m × 2m` symmetric systems of L-BFGS-B.

use surefoot_kernels::{Result, error};

use crate::lbfgs::triangle::entries_in;

/// `L Δ L'` for a matrix `[[−A, C'], [C, E]]` whose `A` and `E + C A⁻¹ C'` are positive definite.
/// Such a matrix needs no pivoting, and its pivots' signs tell whether rounding has ruined it.
#[derive(Debug, Default)]
pub(super) struct Saddle {
    /// The lower triangle by rows, with `Δ` on the diagonal.
    factors: Vec<f64>,
}

impl Saddle {
    /// Factors the matrix, given each block by row and column; of `A` and `E`, only the lower
    /// triangle is asked for. `false` if the matrix is not of this kind.
    pub fn factor(
        &mut self,
        pairs: usize,
        [a, c, e]: [&dyn Fn(usize, usize) -> f64; 3],
    ) -> Result<bool> {
        self.factors.clear();
        self.factors
            .try_reserve(entries_in(2 * pairs))
            .map_err(|_| error!(OutOfMemory, "cannot allocate the system of {pairs} pairs"))?;
        for i in 0..2 * pairs {
            self.factors.extend((0..=i).map(|j| {
                match (i.checked_sub(pairs), j.checked_sub(pairs)) {
                    (None, _) => -a(i, j),
                    (Some(i), None) => c(i, j),
                    (Some(i), Some(j)) => e(i, j),
                }
            }));
            let (earlier, row) = self.factors.split_at_mut(entries_in(i));
            let (row, pivot) = row.split_at_mut(i);
            solve_lower(earlier, row);
            for (j, entry) in row.iter_mut().enumerate() {
                let multiplier = *entry / earlier[entries_in(j) + j];
                pivot[0] -= multiplier * *entry;
                *entry = multiplier;
            }
            if !(pivot[0].is_normal() && (pivot[0] < 0.0) == (i < pairs)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Multiplies a vector by the matrix's inverse.
    pub fn solve(&self, vector: &mut [f64]) {
        solve_lower(&self.factors, vector);
        for (i, element) in vector.iter_mut().enumerate() {
            *element /= self.factors[entries_in(i) + i];
        }
        for i in (0..vector.len()).rev() {
            let (earlier, solved) = vector.split_at_mut(i);
            for (element, multiplier) in earlier.iter_mut().zip(&self.factors[entries_in(i)..]) {
                *element -= multiplier * solved[0];
            }
        }
    }
}

fn solve_lower(factors: &[f64], vector: &mut [f64]) {
    for i in 0..vector.len() {
        vector[i] -= dot(&factors[entries_in(i)..], &vector[..i]);
    }
}

pub(super) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
