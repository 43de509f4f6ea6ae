//! Newton-Schulz orthogonalisation: moves a matrix's singular values towards 1 by products alone.
//!
//! ```text
//! X /= |X|
//! X  = p(X X') X      for each polynomial p(R) = a I + b R + c R^2
//! ```
//!
//! A run of iterations need not touch `X`, which is the larger matrix, until its end. All of these
//! are polynomials in the first `R`, so they commute and each product is symmetric:
//!
//! ```text
//! R = X X',  Q = I
//! P = p(R),  Q = Q P,  R = P R P      for each polynomial
//! X = Q X
//! ```
//!
//! For an n x kn matrix, five iterations then cost (6k + 14) n^3 operations, against (20k + 10) n^3
//! as usually written. `R` has the square of `X`'s condition number, and its rounding errors grow
//! with every iteration, so runs are short and each starts from a new `R`.
//!
//! In half width even two in a run would be unstable, so there each iteration is a run. That width is
//! `f16`: no entry is far above 1, and it has eight times the precision of `bf16`.

use std::mem::swap;

use surefoot_kernels::error;
use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::linalg::{MatMut, MatRef, copy};
use surefoot_kernels::program::Runner;
use surefoot_kernels::vector::Real;

use super::prelude::*;
use super::sweeps::{add, multiply, ratio_of_roots, squared_norms};
use crate::Tensor;
use crate::slices::zeros;

type Polynomial = (f64, f64, f64);

/// From Jordan et al. (2024), who chose it for its slope at zero rather than to converge.
pub(super) const MUON: Polynomial = (3.4445, -4.7750, 2.0315);

/// From Amsel et al. (2025), for singular values down to 1e-3. [`CONVERGENT`] follows these.
const POLAR_EXPRESS: [Polynomial; 7] = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
];
/// The paper divides each polynomial's argument by this, so that rounding cannot start a blow-up.
const SAFETY: f64 = 1.01;
/// The classical quintic, which converges to 1 at third order.
const CONVERGENT: Polynomial = (1.875, -1.25, 0.375);

pub(super) const STEPS: Range = Range { description: "less than 100", contains: |x| x < 100.0 };
pub(super) const FINITE: Range =
    Range { description: "finite", contains: |x| x.abs() <= f32::MAX.into() };

/// The iteration that [`orthogonalize`] runs. The default is Muon's: five steps, which leave all but
/// the least singular values between about 0.7 and 1.2.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct NewtonSchulz {
    steps: usize,
    coefficients: Polynomial,
    polar_express: bool,
}

impl Default for NewtonSchulz {
    fn default() -> Self {
        Self::new()
    }
}

impl NewtonSchulz {
    /// Muon's iteration.
    pub fn new() -> Self {
        Self { steps: 5, coefficients: MUON, polar_express: false }
    }

    /// The number of iterations, less than 100.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Each iteration takes a singular value `s` to `a s + b s^3 + c s^5`.
    pub fn coefficients(self, coefficients: (f64, f64, f64)) -> Self {
        Self { coefficients, ..self }
    }

    /// Takes each iteration's coefficients from Polar Express (Amsel et al. 2025) instead. They come
    /// closer to 1 in five steps, and converge with more.
    pub fn polar_express(self, polar_express: bool) -> Self {
        Self { polar_express, ..self }
    }

    fn polynomial(&self, iteration: usize) -> Polynomial {
        match POLAR_EXPRESS.get(iteration) {
            _ if !self.polar_express => self.coefficients,
            Some((a, b, c)) => {
                let square = SAFETY * SAFETY;
                (a / SAFETY, b / (SAFETY * square), c / (SAFETY * square * square))
            }
            None => CONVERGENT,
        }
    }

    /// Orthogonalises a row-major stack of matrices, counting a norm below `eps` as `eps`. The
    /// stack is overwritten. The result is row-major, and multiplied by `gain`. With `may_narrow`, a GPU
    /// iterates on `f32` matrices in half width.
    pub(super) fn record(
        &self,
        program: &mut Program,
        matrices: &View,
        (eps, gain): (f64, f64),
        may_narrow: bool,
    ) -> View {
        let &[stack, rows, columns] = matrices.shape() else { unreachable!("a stack") };
        let (dtype, side) = (matrices.dtype(), rows.min(columns));
        // Other coefficients may leave the range of `f16`.
        let is_usual = self.steps > 0 && (self.polar_express || self.coefficients == MUON);
        let is_narrow = may_narrow && is_usual && program.is_on_gpu() && dtype == Dtype::F32;
        let (width, symmetric) = if is_narrow { (Dtype::F16, false) } else { (dtype, true) };
        let mut x = program.scratch(width, matrices.shape());
        let mut next =
            if is_narrow { program.scratch(width, matrices.shape()) } else { matrices.clone() };
        let squares = squared_norms(program, matrices);
        let above = if self.steps == 0 { gain * gain } else { 1.0 };
        let scale = ratio_of_roots(program, dtype, (Operand::Absent, above), &squares, eps);
        multiply(program, &x, matrices, &scale);

        // Near a square, runs of one iteration cost no more, and are more accurate.
        let has_runs = !is_narrow && 4 * rows.max(columns) >= 5 * side;
        let wide = |x: &View| if rows > columns { x.t() } else { x.clone() };
        let [r, mut p, mut q, mut spare] =
            [(); 4].map(|()| program.scratch(width, &[stack, side, side]));
        let mut start = 0;
        while start < self.steps {
            let len = match (has_runs, start) {
                (false, _) => 1,
                (true, 0) => 2,
                (true, _) => 3,
            };
            let end = self.steps.min(start + len);
            program.product(
                &r,
                &wide(&x),
                &wide(&x).t(),
                ProductForm { symmetric, ..ProductForm::PLAIN },
            );
            for iteration in start..end {
                let (a, b, c) = self.polynomial(iteration);
                program.copy(&p, &r);
                program.product(&p, &r, &r, ProductForm { alpha: c, beta: b, symmetric });
                add(program, &p.diagonal(), a);
                if iteration + 1 < end {
                    program.product(&spare, &p, &r, ProductForm::SYMMETRIC);
                    program.product(&r, &spare, &p, ProductForm::SYMMETRIC);
                }
                if iteration == start {
                    swap(&mut q, &mut p);
                } else {
                    program.product(&spare, &q, &p, ProductForm::SYMMETRIC);
                    swap(&mut q, &mut spare);
                }
            }
            let (left, right) = if rows > columns { (&x, &q) } else { (&q, &x) };
            let alpha = if end == self.steps { gain } else { 1.0 };
            if is_narrow && end == self.steps {
                next = matrices.clone();
            }
            program.product(&next, left, right, ProductForm { alpha, ..ProductForm::PLAIN });
            swap(&mut x, &mut next);
            start = end;
        }
        x
    }
}

/// Writes `a` to `out` with its singular values moved towards 1, whatever its scale. Zero stays zero.
///
/// Input that is not finite, and coefficients under which the iteration overflows, are
/// [`Numerical`](crate::ErrorKind::Numerical) errors. After an error `out` is unchanged.
///
/// ```
/// use surefoot::linalg::{MatMut, MatRef, NewtonSchulz, orthogonalize};
///
/// let (a, mut out) = ([0.0, 3.0, -0.5, 0.0], [0.0_f64; 4]);
/// let converging = NewtonSchulz::new().polar_express(true).steps(10);
/// orthogonalize(MatMut::new(&mut out, 2, 2)?, MatRef::new(&a, 2, 2)?, &converging)?;
/// assert!((out[1] - 1.0).abs() < 1e-12 && (out[2] + 1.0).abs() < 1e-12);
/// # Ok::<(), surefoot::Error>(())
/// ```
pub fn orthogonalize<T: Real>(
    out: MatMut<'_, T>,
    a: MatRef<'_, T>,
    iteration: &NewtonSchulz,
) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    STEPS.check("steps", &iteration.steps)?;
    FINITE.check("coefficients", &iteration.coefficients)?;
    let (rows, columns) = (a.rows(), a.cols());
    ensure!(
        (out.rows(), out.cols()) == (rows, columns),
        InvalidInput,
        "a {rows} x {columns} matrix does not fit a {} x {} one",
        out.rows(),
        out.cols()
    );
    let mut x = zeros::<T>(rows.saturating_mul(columns))?;
    copy(MatMut::new(&mut x, rows, columns)?, a)?;
    let largest = largest_magnitude(&x).ok_or(error!(Numerical, "the matrix is not finite"))?;
    if largest > 0.0 {
        // The sum of squares is taken in `f64`, where an `f64` matrix's could overflow or vanish.
        x.iter_mut().for_each(|value| *value = T::from_double(value.to_double() / largest));
        let matrix = Tensor::from_mut_slice(&[1, rows, columns], &mut x)?;
        Runner::default().run_once([matrix], |program, [matrix]| {
            let input = program.scratch(T::DTYPE, matrix.shape());
            program.copy(&input, matrix);
            let result = iteration.record(program, &input, (0.0, 1.0), false);
            program.copy(matrix, result);
        })?;
        ensure!(largest_magnitude(&x).is_some(), Numerical, "the iteration overflows");
    }
    copy(out, MatRef::new(&x, rows, columns)?)
}

/// `None` if a value is not finite.
fn largest_magnitude<T: Real>(values: &[T]) -> Option<f64> {
    let mut magnitudes = values.iter().map(|value| value.to_double().abs());
    magnitudes.try_fold(0.0, |largest, value| value.is_finite().then(|| value.max(largest)))
}
