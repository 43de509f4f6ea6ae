use surefoot::ErrorKind::{InvalidInput, Numerical, OutOfMemory};
use surefoot::linalg::{Workspace, qr};
use surefoot_kernels::testing::{fingerprint, same_on_every_path};
use surefoot_kernels::vector::Real;

use crate::dense::{Dense, assert_refused, rounding};

fn factor<T: Real>(a: &Dense<T>, workspace: &mut Workspace<T>) -> (Dense<T>, Dense<T>) {
    let rank = a.rows.min(a.cols);
    let (mut q, mut r) = (Dense::sevens(a.rows, rank), Dense::sevens(rank, a.cols));
    qr(q.view_mut(), Some(r.view_mut()), a.view(), workspace).unwrap();
    (q, r)
}

fn check<T: Real>(kind: &str, a: &Dense, workspace: &mut Workspace<T>) {
    let what = format!("{kind}, {} x {}, {}", a.rows, a.cols, T::DTYPE);
    let (q, r) = factor(&a.cast(), workspace);
    let (a, q, r): (Dense, Dense, Dense) = (a.cast::<T>().cast(), q.cast(), r.cast());
    let bound = rounding::<T>(a.rows);
    (&q.t() * &q).assert_near(&Dense::identity(q.cols), bound, &what);
    assert_eq!(
        r,
        r.map(|i, j, value| if i > j {
            0.0
        } else if i == j {
            value.abs()
        } else {
            value
        })
    );

    // Each column is reproduced relative to its own size.
    let size = |col| (0..a.rows).fold(1e-300, |norm, row| a.at(row, col).hypot(norm));
    let sizes: Vec<f64> = (0..a.cols).map(size).collect();
    let relative = |matrix: &Dense| matrix.map(|_, col, value| value / sizes[col]);
    (&q * &relative(&r)).assert_near(&relative(&a), bound, &what);
}

#[test]
fn factors_meet_their_identities() {
    // Shared by every case, so what one call leaves behind must not reach the next.
    let (mut single, mut double) = (Workspace::<f32>::new(), Workspace::<f64>::new());
    let square = [0, 1, 2, 15, 16, 17, 48, 49, 150].map(|n| (n, n));
    for (m, n) in square.into_iter().chain([(0, 3), (9, 1), (1, 9), (300, 100), (50, 131)]) {
        let random = Dense::random(1, m, n);
        let cases = [
            ("random", random.clone()),
            ("zero", random.times(0.0)),
            ("all ones", random.map(|_, _, _| 1.0)),
            ("rank 3", &Dense::random(2, m, 3) * &Dense::random(3, 3, n)),
            ("nearly parallel", random.map(|_, _, value| 1.0 + 1e-6 * value)),
            ("triangular", random.map(|i, j, value| if i > j { 0.0 } else { value })),
            ("scaled columns", random.map(|_, j, value| value * [1e-30, 1.0, 1e30][j % 3])),
            ("scaled rows", random.map(|i, _, value| value * [1e-15, 1.0, 1e15][i % 3])),
        ];
        for (kind, a) in cases {
            check(kind, &a, &mut single);
            check(kind, &a, &mut double);
        }
    }
    check("huge", &Dense::random(4, 20, 20).times(1e300), &mut double);
}

#[test]
fn q_alone_in_another_layout_has_the_same_bits() {
    let (a, mut workspace) = (Dense::random(5, 70, 50), Workspace::new());
    let mut transposed = Dense::sevens(50, 70);
    qr(transposed.view_mut().t(), None, a.t().view().t(), &mut workspace).unwrap();
    assert_eq!(transposed.t(), factor(&a, &mut workspace).0);
}

#[test]
fn bad_input_is_refused_and_nothing_is_written() {
    let (good, mut workspace) = (Dense::random(6, 5, 3), Workspace::<f32>::new());
    let (mut q, mut r) = (Dense::sevens(5, 3), Dense::sevens(3, 3));
    let mut run = |a: Dense| qr(q.view_mut(), Some(r.view_mut()), a.cast().view(), &mut workspace);
    assert_refused(run(good.with(4, 2, f64::NAN)), Numerical, "column 2");
    assert_refused(run(good.with(0, 1, f64::INFINITY)), Numerical, "not finite");
    assert_refused(run(good.map(|_, _, _| 3e38)), Numerical, "overflows");
    assert_refused(run(good.t()), InvalidInput, "Q must be 3 x 3");
    assert_eq!((q, r), (Dense::sevens(5, 3), Dense::sevens(3, 3)));
    assert_refused(workspace.reserve_qr(usize::MAX, usize::MAX), OutOfMemory, "workspace");
}

fn hash<T: Real>(rows: usize, cols: usize) -> u64 {
    let a = Dense::random(7, rows, cols).cast::<T>();
    same_on_every_path("qr", || {
        let (q, r) = factor(&a, &mut Workspace::new());
        fingerprint(&[q.data, r.data].concat())
    })
}

#[test]
fn large_factors_have_the_same_bits_on_every_path() {
    hash::<f32>(420, 300);
    hash::<f64>(120, 130);
}

#[test]
fn golden_qr() {
    assert_eq!(
        [hash::<f32>(53, 50), hash::<f64>(19, 11)],
        [0xdfbc_c533_28b6_3c19, 0xad74_d9c6_0c5b_43fa]
    );
}
