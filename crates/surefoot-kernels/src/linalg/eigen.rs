//! The symmetric eigendecomposition, and the inverse roots that follow from it.
//!
//! The matrix is scaled by a power of two, reduced to tridiagonal form, and diagonalized by
//! rotations. Every threshold on the way is relative to its largest element.

use super::householder::{self, accumulate};
use super::line::{largest_magnitude, normalize, padded, scale};
use super::product::{Outputs, multiply};
use super::rotations::{self, diagonalize, strip_width};
use super::view::{MatMut, MatRef, pieces};
use super::workspace::{Loan, Workspace};
use super::{SYMMETRY_TOLERANCE, tridiagonal};
use crate::float_mode::DefaultFloatMode;
use crate::vector::Real;
use crate::{Result, ensure, error};

/// Magnitudes within this fraction of the largest tie with it in choosing an eigenvector's sign, so
/// that rounding does not choose between the entries of (1, -1).
pub const SIGN_TIE: f64 = 1e-3;
/// A negative eigenvalue past this fraction of the largest is not the rounding of a zero.
pub const NEGATIVE_TOLERANCE: f64 = 1e-3;

/// Finds the eigenvalues of the symmetric matrix `a`, in ascending order, and its orthonormal
/// eigenvectors, as the columns of `vectors`. Pass a transposed view to get them as rows.
///
/// In each eigenvector, the first entry whose magnitude is within 0.1% of the largest is positive.
///
/// Input that is not finite or clearly not symmetric, an eigenvalue that would overflow, and failure
/// to converge are [`Numerical`](crate::ErrorKind::Numerical) errors. After an error the outputs are
/// unchanged. Where the triangles differ slightly, the lower is used.
pub fn eigh<T: Real>(
    values: &mut [T],
    vectors: MatMut<'_, T>,
    a: MatRef<'_, T>,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    let (n, len) = (a.raw.side()?, values.len());
    vectors.raw.expect_shape("the eigenvectors", n, n)?;
    ensure!(len == n, InvalidInput, "the matrix has {n} eigenvalues, but there is room for {len}");
    if n == 0 {
        return Ok(());
    }
    let spectrum = Spectrum::of(a, workspace)?;
    let unscaled = spectrum.values.iter().map(|value| T::from_double(value / spectrum.scale));
    let finite = unscaled.clone().all(|value| value.to_double().is_finite());
    ensure!(finite, Numerical, "an eigenvalue overflows {}", T::DTYPE);
    values.iter_mut().zip(unscaled).for_each(|(value, unscaled)| *value = unscaled);
    vectors.assign(MatRef::of(spectrum.vectors, n, n, padded::<T>(n)).t());
    Ok(())
}

/// Computes `(a + ridge * largest eigenvalue * I)^(-1/p)` for a symmetric positive-semidefinite
/// `a`. The ridge is relative, so it means the same at any scale. Eigenvalues that rounding has
/// made negative count as zero.
///
/// Besides what [`eigh`] refuses, these are [`Numerical`](crate::ErrorKind::Numerical) errors: a
/// matrix that is zero or clearly indefinite, one that is singular to working precision when there
/// is no ridge, and a result that would overflow. After an error `out` is unchanged.
pub fn inverse_root<T: Real>(
    out: MatMut<'_, T>,
    a: MatRef<'_, T>,
    p: u32,
    ridge: f64,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    let n = a.raw.side()?;
    out.raw.expect_shape("the inverse root", n, n)?;
    ensure!(p > 0, InvalidOption, "the order of the root must be at least 1");
    let valid = ridge.is_finite() && ridge >= 0.0;
    ensure!(valid, InvalidOption, "the ridge must be finite and not negative, got {ridge}");
    if n == 0 {
        return Ok(());
    }
    let Spectrum { values, vectors, scale: unit } = Spectrum::of(a, workspace)?;
    let (least, most) = (values[0], values[n - 1]);
    ensure!(least >= -NEGATIVE_TOLERANCE * most, Numerical, "the matrix has a negative eigenvalue");
    let invertible = most > 0.0 && (ridge > 0.0 || least > T::LIMITS.epsilon * most);
    ensure!(invertible, Numerical, "the matrix is singular");

    // The result is Y^T Y, where each row of Y is an eigenvector times half of its power.
    let power = -0.5 / f64::from(p);
    let unscale = libm::pow(unit, -power);
    let weight = |value: f64| libm::pow(value.max(0.0) + ridge * most, power) * unscale;
    let fits = weight(least) <= (0.5 * T::LIMITS.max).sqrt();
    ensure!(fits, Numerical, "the inverse root overflows {}", T::DTYPE);
    for (vector, &value) in vectors.chunks_exact_mut(padded::<T>(n)).zip(values) {
        scale(vector, T::from_double(weight(value)));
    }
    let weighted = MatRef::of(vectors, n, n, padded::<T>(n));
    multiply(Outputs::Mirrored, out, T::from(true), weighted.t(), weighted, T::default());
    Ok(())
}

impl<T: Real> Workspace<T> {
    /// Makes room for [`eigh`] or [`inverse_root`] of an `n` x `n` matrix.
    pub fn reserve_eigh(&mut self, n: usize) -> Result<()> {
        self.lend_for_eigh(n).map(drop)
    }

    fn lend_for_eigh(&mut self, n: usize) -> Result<Loan<'_, T, 4>> {
        let stride = padded::<T>(n);
        // The matrix, after a spare row. Its place is later taken by the strips of the basis.
        let rows = tridiagonal::stored_rows(n).saturating_add(1);
        let matrix = rows.saturating_mul(stride.saturating_add(strip_width::<T>()));
        let scratch = tridiagonal::scratch_len::<T>(n)
            .max(householder::scratch_len(n, n))
            .max(rotations::scratch_len(n));
        self.lend([matrix, n.saturating_mul(stride), n, scratch], n.saturating_mul(2), n)
    }
}

/// The sorted decomposition of `scale` times a matrix, in a workspace.
struct Spectrum<'a, T> {
    values: &'a [f64],
    /// One in each padded row.
    vectors: &'a mut [T],
    scale: f64,
}

impl<'a, T: Real> Spectrum<'a, T> {
    fn of(a: MatRef<'_, T>, workspace: &'a mut Workspace<T>) -> Result<Self> {
        type Decompose<T> = for<'a> fn(MatRef<T>, &'a mut Workspace<T>) -> Result<Spectrum<'a, T>>;
        precompiled!(decompose::<T> as Decompose<T>)(a, workspace)
    }
}

fn decompose<'a, T: Real>(
    a: MatRef<'_, T>,
    workspace: &'a mut Workspace<T>,
) -> Result<Spectrum<'a, T>> {
    let (n, stride, width) = (a.rows(), padded::<T>(a.rows()), strip_width::<T>());
    let Loan { arrays: [storage, basis, taus, scratch], doubles, indices: order } =
        workspace.lend_for_eigh(n)?;
    let (diagonal, off_diagonal) = doubles.split_at_mut(n);

    storage.fill(T::default());
    let matrix = &mut storage[stride..][..tridiagonal::stored_rows(n) * stride];
    let scale = load_symmetric(matrix, a)?;
    // With the spare row as a first reflector that does nothing, reflector i leads at i.
    taus[0] = T::default();
    tridiagonal::reduce(matrix, diagonal, off_diagonal, &mut taus[1..], scratch);
    accumulate(basis, stride, MatRef::of(storage, n, n, stride), taus, scratch);

    let strips = &mut storage[..n * n.next_multiple_of(width)];
    for (strip, cols) in strips.chunks_exact_mut(n * width).zip(pieces(0..n, width)) {
        strip.fill(T::default());
        let source = MatRef::of(basis, n, n, stride).part(0..n, cols);
        MatMut::of(strip, n, source.cols(), width).assign(source);
    }
    diagonalize(diagonal, off_diagonal, strips, scratch)?;

    order.iter_mut().enumerate().for_each(|(index, place)| *place = index);
    order.sort_unstable_by(|&i, &j| diagonal[i].total_cmp(&diagonal[j]).then(i.cmp(&j)));
    let values = off_diagonal;
    for ((vector, value), &index) in basis.chunks_exact_mut(stride).zip(&mut *values).zip(&*order) {
        *value = diagonal[index];
        for (part, strip) in vector[..n].chunks_mut(width).zip(strips.chunks_exact(n * width)) {
            part.copy_from_slice(&strip[index * width..][..part.len()]);
        }
        fix_sign(vector);
    }
    Ok(Spectrum { values, vectors: basis, scale })
}

/// Copies `a` into zeroed, padded rows, exactly symmetric and normalized. Returns the scale.
fn load_symmetric<T: Real>(matrix: &mut [T], a: MatRef<'_, T>) -> Result<f64> {
    let (n, stride) = (a.rows(), padded::<T>(a.rows()));
    MatMut::of(matrix, n, n, stride).assign(a);
    let scale = normalize(matrix).ok_or_else(|| error!(Numerical, "the matrix is not finite"))?;
    let tolerance = SYMMETRY_TOLERANCE * largest_magnitude(matrix).unwrap_or(0.0);
    for row in 0..n {
        for col in 0..row {
            let lower = matrix[row * stride + col];
            let upper = std::mem::replace(&mut matrix[col * stride + row], lower);
            let close = (lower - upper).to_double().abs() <= tolerance;
            ensure!(close, Numerical, "the matrix is not symmetric at row {row}, column {col}");
        }
    }
    Ok(scale)
}

fn fix_sign<T: Real>(vector: &mut [T]) {
    let large = (1.0 - SIGN_TIE) * largest_magnitude(vector).unwrap_or(0.0);
    let leader = vector.iter().map(|value| value.to_double()).find(|value| value.abs() >= large);
    if leader.is_some_and(f64::is_sign_negative) {
        scale(vector, -T::from(true));
    }
}
