use surefoot::ErrorKind::{InvalidInput, InvalidOption, Numerical, OutOfMemory};
use surefoot::Result;
use surefoot::linalg::{Workspace, eigh, inverse_root};
use surefoot_kernels::pool;
use surefoot_kernels::testing::{fingerprint, same_on_every_path};
use surefoot_kernels::vector::Real;

use crate::dense::{Dense, assert_refused, rounding};

fn decompose<T: Real>(a: &Dense, workspace: &mut Workspace<T>) -> (Vec<f64>, Dense) {
    let (mut values, mut vectors) = (Dense::sevens(1, a.rows), Dense::sevens(a.rows, a.rows));
    eigh(&mut values.data, vectors.view_mut(), a.cast().view(), workspace).unwrap();
    (values.cast().data, vectors.cast())
}

fn check<T: Real>(kind: &str, a: &Dense, workspace: &mut Workspace<T>) {
    let (n, what) = (a.rows, format!("{kind}, n = {}, {}", a.rows, T::DTYPE));
    let (values, vectors) = decompose(a, workspace);
    assert!(values.is_sorted(), "{what}");
    (&vectors.t() * &vectors).assert_near(&Dense::identity(n), rounding::<T>(n), &what);
    let scaled = vectors.map(|_, col, value| value * values[col]);
    let norm = values.iter().fold(0.0, |max, value| value.abs().max(max));
    (a * &vectors).assert_near(&scaled, rounding::<T>(n) * norm, &what);
    for vector in vectors.t().data.chunks(n.max(1)) {
        let large = 0.999 * vector.iter().fold(0.0, |max, value| value.abs().max(max));
        assert!(*vector.iter().find(|value| value.abs() >= large).unwrap() > 0.0, "{what}");
    }
}

fn symmetric(seed: u64, n: usize) -> Dense {
    let random = Dense::random(seed, n, n);
    random.map(|i, j, value| value + random.at(j, i))
}

#[test]
fn decompositions_meet_their_identities() {
    // Shared by every case, so what one call leaves behind must not reach the next.
    let (mut single, mut double) = (Workspace::<f32>::new(), Workspace::<f64>::new());
    for n in [0, 1, 2, 3, 8, 15, 16, 17, 21, 33, 49, 128, 129, 200] {
        let (random, thin) = (symmetric(1, n), Dense::random(2, n, 3));
        let cluster = |index: usize| [-1.0, 1.0, 2.0][index % 3] + 1e-9 * index as f64;
        let grade = |index: usize| 1e-18f64.powf(index as f64 / n as f64);
        let wilkinson = |i: usize, j: usize| match i.abs_diff(j) {
            0 => i.abs_diff(n / 2) as f64,
            distance => f64::from(distance == 1),
        };
        let cases = [
            ("random", random.clone()),
            ("zero", random.times(0.0)),
            ("identity", Dense::identity(n)),
            ("all ones", random.map(|_, _, _| 1.0)),
            ("exchange", random.map(|i, j, _| f64::from(i + j + 1 == n))),
            ("rank 3", &thin * &thin.t()),
            ("clustered", Dense::with_spectrum(3, &(0..n).map(cluster).collect::<Vec<_>>())),
            ("ill-conditioned", Dense::with_condition(4, n, 1e20)),
            ("Wilkinson", Dense::from_fn(n, n, wilkinson)),
            ("graded down", random.map(|i, j, value| value * (grade(i) * grade(j)))),
            ("graded up", random.map(|i, j, value| value * (grade(n - i) * grade(n - j)) * 1e20)),
            ("tiny", random.times(1e-30)),
            ("huge", random.times(1e35)),
        ];
        for (kind, a) in cases {
            check(kind, &a, &mut single);
            check(kind, &a, &mut double);
        }
    }
    check("huge", &symmetric(5, 20).times(1e300), &mut double);
    check("tiny", &symmetric(5, 20).times(1e-290), &mut double);
}

#[test]
fn a_matrix_large_enough_to_share_its_reduction_meets_them_too() {
    let spectrum: Vec<f64> = (0..1100).map(|index| f64::from(index) / 1100.0).collect();
    let a = Dense::with_spectrum(6, &spectrum);
    let (values, vectors) = decompose::<f32>(&a, &mut Workspace::new());
    let (probe, bound) = (Dense::random(7, 1100, 2), rounding::<f32>(1100));
    let rebuilt = &vectors * &(&Dense::diagonal(&values) * &(&vectors.t() * &probe));
    rebuilt.assert_near(&(&a * &probe), bound, "product");
    Dense::diagonal(&values).assert_near(&Dense::diagonal(&spectrum), bound, "eigenvalues");
}

#[test]
fn scaling_leaves_the_eigenvectors_alone() {
    let mut workspace = Workspace::<f32>::new();
    let spread = Dense::with_spectrum(8, &(1..=24).map(f64::from).collect::<Vec<_>>());
    // The eigenvectors of the second have entries that tie in magnitude.
    for a in [spread, Dense::from_fn(6, 6, |i, j| 1.0 / (1 + i.abs_diff(j)) as f64)] {
        let (_, expected) = decompose(&a, &mut workspace);
        for scale in [1e-8, 1e19] {
            decompose(&a.times(scale), &mut workspace).1.assert_near(&expected, 2e-5, "scaled");
        }
        assert_eq!(decompose(&a.times(2f64.powi(-70)), &mut workspace).1, expected);
    }
}

#[test]
fn decompositions_nest_in_parallel_tasks() {
    let a = symmetric(9, 170);
    let alone = decompose::<f32>(&a, &mut Workspace::new());
    pool::for_each(0..5, |_| assert!(decompose::<f32>(&a, &mut Workspace::new()) == alone));
}

#[test]
fn bad_input_is_refused_and_nothing_is_written() {
    let (good, mut workspace) = (symmetric(10, 4), Workspace::<f32>::new());
    let (mut values, mut vectors) = ([7.0; 4], Dense::sevens(4, 4));
    let mut run = |a: Dense| eigh(&mut values, vectors.view_mut(), a.cast().view(), &mut workspace);
    assert_refused(run(good.with(0, 3, f64::NAN)), Numerical, "not finite");
    assert_refused(run(good.with(2, 2, f64::NEG_INFINITY)), Numerical, "not finite");
    assert_refused(run(good.with(0, 3, 5.0)), Numerical, "not symmetric at row 3, column 0");
    assert_refused(run(good.map(|_, _, _| 3e38)), Numerical, "overflows");
    assert_refused(run(Dense::random(1, 4, 3)), InvalidInput, "square");
    assert_refused(run(symmetric(1, 3)), InvalidInput, "3 x 3");
    assert_eq!((values, vectors), ([7.0; 4], Dense::sevens(4, 4)));
    assert_refused(workspace.reserve_eigh(usize::MAX), OutOfMemory, "workspace");
}

fn root<T: Real>(a: &Dense, p: u32, ridge: f64) -> Result<Dense> {
    let mut out = Dense::<T>::sevens(a.rows, a.rows);
    let result = inverse_root(out.view_mut(), a.cast().view(), p, ridge, &mut Workspace::new());
    assert!(result.is_ok() || out == Dense::sevens(a.rows, a.rows));
    result.map(|()| out.cast())
}

#[test]
fn inverse_roots_have_the_powers_of_the_eigenvalues() {
    let full: Vec<f64> = (1..=40).map(|index| f64::from(index) / 40.0).collect();
    let deficient: Vec<f64> = (0..40).map(|index| f64::from(index % 2)).collect();
    for (spectrum, ridge) in [(&full, 0.0), (&full, 0.1), (&deficient, 0.02)] {
        for (p, scale) in [(1, 1.0), (2, 1e19), (3, 1.0), (4, 1e-8)] {
            let power = |value: &f64| (scale * (value + ridge)).powf(-1.0 / f64::from(p));
            let expected =
                Dense::with_spectrum(11, &spectrum.iter().map(power).collect::<Vec<_>>());
            let a = Dense::with_spectrum(11, spectrum).times(scale);
            let (single, double) = (root::<f32>(&a, p, ridge), root::<f64>(&a, p, ridge));
            let (single, size) = (single.unwrap(), 10.0 * expected.largest());
            assert_eq!(single, single.t());
            single.assert_near(&expected, size * rounding::<f32>(40), "f32");
            double.unwrap().assert_near(&expected, size * rounding::<f64>(40), "f64");
        }
    }
}

#[test]
fn inverse_roots_that_do_not_exist_are_refused() {
    let (ones, identity) = (Dense::from_fn(8, 8, |_, _| 1.0), Dense::identity(8));
    assert!(root::<f32>(&ones, 4, 1e-12).unwrap().data.iter().all(|value| value.is_finite()));
    assert_refused(root::<f32>(&ones, 4, 0.0), Numerical, "singular");
    assert_refused(root::<f32>(&ones.times(0.0), 4, 1e-6), Numerical, "singular");
    assert_refused(root::<f32>(&identity.with(3, 3, -0.5), 2, 1e-6), Numerical, "negative");
    assert_refused(root::<f32>(&identity.times(1e-40), 1, 0.0), Numerical, "overflows");
    assert_refused(root::<f32>(&identity, 0, 0.0), InvalidOption, "order");
    assert_refused(root::<f32>(&identity, 2, f64::NAN), InvalidOption, "ridge");
}

fn hash<T: Real>(n: usize) -> u64 {
    let a = Dense::with_condition(12, n, 100.0);
    same_on_every_path("eigh", || {
        let (values, vectors) = decompose::<T>(&a, &mut Workspace::new());
        fingerprint(&[values, vectors.data, root::<T>(&a, 4, 1e-6).unwrap().data].concat())
    })
}

#[test]
fn large_decompositions_have_the_same_bits_on_every_path() {
    hash::<f32>(203);
    hash::<f64>(161);
}

#[test]
fn golden_eigh() {
    assert_eq!([hash::<f32>(21), hash::<f64>(13)], [0x69cc_b3cb_fa41_e793, 0x312a_0445_68ea_59e7]);
}
