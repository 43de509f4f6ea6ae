//! The Cholesky factor and the triangular solves.

use surefoot::ErrorKind::{InvalidInput, Numerical};
use surefoot::linalg::{Workspace, cholesky, solve_lower, solve_upper};
use surefoot_kernels::testing::{fingerprint, same_on_every_path};
use surefoot_kernels::vector::Real;

use crate::dense::{Dense, assert_refused, rounding};

fn factor<T: Real>(a: &Dense) -> Dense<T> {
    let mut l = Dense::sevens(a.rows, a.rows);
    cholesky(l.view_mut(), a.cast().view(), &mut Workspace::new()).unwrap();
    l
}

fn check_factor<T: Real>(n: usize) {
    let scale = |index: usize| [1e-15, 1.0, 1e15][index % 3];
    let a = Dense::with_condition(1, n, 1e4);
    let l = factor::<T>(&a.map(|i, j, value| value * (scale(i) * scale(j)))).cast::<f64>();
    assert!((0..n).all(|i| l.at(i, i) > 0.0 && (i + 1..n).all(|j| l.at(i, j) == 0.0)));
    let l = l.map(|row, _, value| value / scale(row));
    (&l * &l.t()).assert_near(&a, rounding::<T>(n) * a.largest(), &format!("n = {n}"));
}

#[test]
fn factors_rebuild_badly_scaled_matrices() {
    for n in [0, 1, 2, 23, 24, 25, 49, 100, 260] {
        check_factor::<f32>(n);
        check_factor::<f64>(n);
    }
}

fn check_solves<T: Real>(n: usize, cols: usize) {
    let l = factor::<T>(&Dense::with_condition(2, n, 100.0)).cast::<f64>();
    let unread = l.map(|i, j, value| if j > i { f64::NAN } else { value }).cast::<T>();
    let (b, what) = (Dense::random(3, n, cols), format!("{n} x {cols}"));

    let mut x = b.cast::<T>();
    solve_lower(x.view_mut(), unread.view()).unwrap();
    let x = x.cast::<f64>();
    (&l * &x).assert_near(&b, rounding::<T>(n) * x.largest(), &what);

    let mut x = b.t().cast::<T>();
    solve_upper(x.view_mut().t(), unread.view().t()).unwrap();
    let x = x.cast::<f64>();
    (&x * &l).assert_near(&b.t(), rounding::<T>(n) * x.largest(), &what);
}

#[test]
fn triangular_solves_read_one_triangle_and_leave_a_small_residual() {
    for (n, cols) in [(0, 2), (3, 0), (1, 1), (24, 33), (25, 1), (77, 16), (200, 150)] {
        check_solves::<f32>(n, cols);
        check_solves::<f64>(n, cols);
    }
}

#[test]
fn bad_input_is_refused_and_nothing_is_written() {
    let (good, mut out) = (Dense::with_condition(4, 30, 10.0), Dense::<f32>::sevens(30, 30));
    let mut run = |a: Dense| cholesky(out.view_mut(), a.cast().view(), &mut Workspace::new());
    assert_refused(run(good.with(29, 29, -1.0)), Numerical, "not positive definite");
    assert_refused(run(good.map(|_, _, _| 1.0)), Numerical, "singular");
    assert_refused(run(good.with(0, 29, f64::NAN)), Numerical, "not finite");
    assert_refused(run(good.with(0, 29, 1.0)), Numerical, "not symmetric");
    assert_refused(run(Dense::identity(3)), InvalidInput, "3 x 3");
    assert_refused(
        solve_lower(out.view_mut(), good.with(5, 5, 0.0).cast().view()),
        Numerical,
        "row 5",
    );
    assert_refused(solve_upper(out.view_mut(), Dense::sevens(3, 3).view()), InvalidInput, "3 x 30");
    assert_eq!(out, Dense::sevens(30, 30));
}

fn hash<T: Real>(n: usize) -> u64 {
    let a = Dense::with_condition(5, n, 100.0);
    same_on_every_path("cholesky", || {
        let (l, mut x) = (factor::<T>(&a), Dense::random(6, n, n).cast::<T>());
        solve_lower(x.view_mut(), l.view()).unwrap();
        solve_upper(x.view_mut(), l.view().t()).unwrap();
        fingerprint(&[l.data, x.data].concat())
    })
}

#[test]
fn large_factors_and_solves_have_the_same_bits_on_every_path() {
    hash::<f32>(290);
    hash::<f64>(170);
}

#[test]
fn golden_cholesky() {
    assert_eq!([hash::<f32>(29), hash::<f64>(26)], [0x0b65_9644_4089_89dd, 0x6746_5757_3a56_d809]);
}
