//! The decompositions agree with faer's. Ours run in both precisions, and faer's in `f64`.

#![cfg(feature = "faer")]

use faer::{Mat, Side};
use surefoot::linalg::{self, MatMut, MatRef, Workspace};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;

const SIZES: [usize; 3] = [7, 50, 131];

fn random(seed: u64, rows: usize, cols: usize) -> Mat<f64> {
    let data = uniform(seed, rows * cols);
    Mat::from_fn(rows, cols, |row, col| data[row * cols + col])
}

/// Runs one of our routines on `a`, and returns the matrix of the same shape that it writes.
fn ours<T: Real>(
    a: &Mat<f64>,
    routine: impl FnOnce(MatMut<T>, MatRef<T>, &mut Workspace<T>) -> surefoot::Result<()>,
) -> Mat<f64> {
    let (rows, cols) = a.shape();
    let input: Vec<T> =
        (0..rows * cols).map(|at| T::from_double(a[(at / cols, at % cols)])).collect();
    let mut output = input.clone();
    let (out, a) = (MatMut::new(&mut output, rows, cols), MatRef::new(&input, rows, cols));
    routine(out.unwrap(), a.unwrap(), &mut Workspace::new()).unwrap();
    Mat::from_fn(rows, cols, |row, col| output[row * cols + col].to_double())
}

/// `sensitivity` is how much the problem magnifies rounding.
#[track_caller]
fn assert_near<T: Real>(ours: &Mat<f64>, theirs: &Mat<f64>, sensitivity: f64, what: &str) {
    let bound = 8.0 * (ours.nrows() as f64).sqrt() * T::LIMITS.epsilon * sensitivity;
    let error = (ours - theirs).norm_max();
    assert!(ours.is_all_finite() && error <= bound, "{what}, {}: {error:e} > {bound:e}", T::DTYPE);
}

fn check_qr<T: Real>(n: usize) {
    let (rows, base) = (2 * n, random(1, 2 * n, n));
    let scaled = Mat::from_fn(rows, n, |i, j| base[(i, j)] * [1e-12, 1.0, 1e12][j % 3]);
    let clustered = Mat::from_fn(rows, n, |i, j| 1.0 + 0.01 * base[(i, j)]);
    let deficient = Mat::from_fn(rows, n, |i, j| base[(i, j % 3)]);
    // Only as many columns as the rank are determined.
    let cases = [(base, n, 1.0), (scaled, n, 1.0), (clustered, n, 100.0), (deficient, 3, 1.0)];
    for (case, (a, rank, sensitivity)) in cases.into_iter().enumerate() {
        let q = ours::<T>(&a, |q, a, workspace| linalg::qr(q, None, a, workspace));
        let factors = a.qr();
        let (peer_q, peer_r) = (factors.compute_thin_Q(), factors.thin_R());
        let expected = Mat::from_fn(rows, rank, |i, j| peer_q[(i, j)] * peer_r[(j, j)].signum());
        let what = format!("case {case}, n = {n}");
        assert_near::<T>(&q.subcols(0, rank).to_owned(), &expected, sensitivity, &what);
    }
}

#[test]
fn qr_agrees() {
    for n in SIZES {
        check_qr::<f32>(n);
        check_qr::<f64>(n);
    }
}

fn check_eigh<T: Real>(n: usize) {
    let (x, thin) = (random(2, n, n), random(3, n, 3));
    let (symmetric, basis) = (&x + x.transpose(), x.qr().compute_thin_Q());
    let stretched = Mat::from_fn(n, n, |i, j| basis[(i, j)] * ((j % 3) as f64 + 1e-9 * j as f64));
    let grade = |index: usize| 1e-9f64.powf(index as f64 / n as f64);
    let cases = [
        ("random", symmetric.clone()),
        ("rank 3", &thin * thin.transpose()),
        ("clustered", stretched * basis.transpose()),
        ("graded", Mat::from_fn(n, n, |i, j| symmetric[(i, j)] * grade(i) * grade(j) * 1e19)),
    ];
    for (kind, a) in cases {
        let mut values = vec![T::default(); n];
        let vectors = ours(&a, |out, a, workspace| linalg::eigh(&mut values, out, a, workspace));
        // faer gets the matrix at unit scale. At 1e19 its own residual on the graded one is 2e-10.
        let scale = a.norm_max();
        let peer = (&a / scale).self_adjoint_eigen(Side::Lower).unwrap();
        let expected = Mat::from_fn(n, 1, |index, _| peer.S()[index] * scale);
        let (norm, what) = (expected.norm_max(), format!("{kind}, n = {n}"));
        assert_near::<T>(
            &Mat::from_fn(n, 1, |index, _| values[index].to_double()),
            &expected,
            norm,
            &what,
        );

        // Eigenvectors are determined only up to mixing among nearby eigenvalues.
        let overlaps = vectors.transpose() * peer.U();
        let gap = |i: usize, j: usize| expected[(i, 0)] - expected[(j, 0)];
        let leaks = Mat::from_fn(n, n, |i, j| overlaps[(i, j)] * gap(i, j));
        assert_near::<T>(&leaks, &Mat::zeros(n, n), norm, &what);
    }
}

#[test]
fn eigh_agrees() {
    for n in SIZES {
        check_eigh::<f32>(n);
        check_eigh::<f64>(n);
    }
}

#[test]
fn cholesky_agrees() {
    for n in SIZES {
        let x = random(4, n, 2 * n);
        let a = &x * x.transpose();
        let expected = a.llt(Side::Lower).unwrap().L().to_owned();
        let size = expected.norm_max();
        assert_near::<f32>(&ours::<f32>(&a, linalg::cholesky), &expected, size, "factor");
        assert_near::<f64>(&ours::<f64>(&a, linalg::cholesky), &expected, size, "factor");
    }
}
