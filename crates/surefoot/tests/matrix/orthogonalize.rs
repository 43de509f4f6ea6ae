use surefoot::ErrorKind;
use surefoot::linalg::{MatMut, MatRef, NewtonSchulz, orthogonalize};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;

use crate::{distance, singular_values, widened};

fn run<T: Real>(a: &[T], rows: usize, iteration: &NewtonSchulz) -> Vec<T> {
    let (mut out, columns) = (vec![T::default(); a.len()], a.len() / rows);
    let (to, from) = (MatMut::new(&mut out, rows, columns), MatRef::new(a, rows, columns));
    orthogonalize(to.unwrap(), from.unwrap(), iteration).unwrap();
    out
}

#[test]
fn each_singular_value_follows_the_polynomial() {
    let values = [0.9, 0.4, 0.15, 0.02, 1e-3];
    let norm = values.iter().map(|x| x * x).sum::<f64>().sqrt();
    for (steps, columns) in (0..10).flat_map(|steps| [(steps, 5), (steps, 15)]) {
        let diagonal = |of: &dyn Fn(f64) -> f64| -> Vec<f64> {
            let entry = |at: usize| {
                if at / columns == at % columns { of(values[at / columns]) } else { 0.0 }
            };
            (0..5 * columns).map(entry).collect()
        };
        let iterate =
            |s: f64| (0..steps).fold(s / norm, |s, _| 2.0 * s - 1.5 * s.powi(3) + 0.5 * s.powi(5));
        let found = run(
            &diagonal(&|s| s),
            5,
            &NewtonSchulz::new().steps(steps).coefficients((2.0, -1.5, 0.5)),
        );
        assert!(distance(&found, &diagonal(&iterate)) < 1e-14, "{steps} steps, {columns} columns");
    }
}

#[test]
fn polar_express_is_tighter_and_converges() {
    let a = uniform::<f32>(1, 64 * 160);
    for rows in [64, 160] {
        let error = |iteration: NewtonSchulz| {
            let (least, most) = singular_values(&run(&a, rows, &iteration), rows);
            (1.0 - least).max(most - 1.0)
        };
        let express = NewtonSchulz::new().polar_express(true);
        assert!((0.2..0.33).contains(&error(NewtonSchulz::new())));
        assert!(error(express.clone()) < 0.16);
        assert!(error(express.steps(10)) < 1e-5);
    }
}

/// Without its restart, the Gram side is a hundred times less accurate here.
#[test]
fn low_rank_stays_accurate_in_f32() {
    let (left, right) = (uniform::<f32>(1, 64), uniform::<f32>(2, 256));
    let a: Vec<f32> = left.iter().flat_map(|x| right.iter().map(move |y| x * y)).collect();
    for (polar_express, tolerance) in [(false, 3e-4), (true, 2e-3)] {
        let iteration = NewtonSchulz::new().polar_express(polar_express);
        let error = distance(&run(&a, 64, &iteration), &run(&widened(&a), 64, &iteration));
        assert!(error < tolerance, "{error}");
    }
}

#[test]
fn scale_does_not_matter() {
    let (a, iteration) = (uniform::<f64>(3, 6 * 9), NewtonSchulz::new());
    for scale in [1e-300, 1e-8, 1e19, 1e308] {
        let scaled: Vec<f64> = a.iter().map(|x| x * scale).collect();
        assert!(distance(&run(&scaled, 6, &iteration), &run(&a, 6, &iteration)) < 1e-13);
    }
    assert_eq!(run(&[0.0_f32; 6], 2, &iteration), [0.0; 6]);
    assert_eq!(run::<f32>(&[], 3, &iteration), [0.0; 0]);
}

#[test]
fn bad_input_is_refused_and_writes_nothing() {
    let usual = NewtonSchulz::new();
    let faults = [
        ([1.0, f32::NAN], 1, usual.clone(), ErrorKind::Numerical),
        ([1.0, 2.0], 2, usual.clone(), ErrorKind::InvalidInput),
        ([1.0, 2.0], 1, usual.clone().steps(100), ErrorKind::InvalidOption),
        ([1.0, 2.0], 1, usual.clone().coefficients((f64::NAN, 0.0, 0.0)), ErrorKind::InvalidOption),
        ([1.0, 2.0], 1, usual.coefficients((9.0, 9.0, 9.0)), ErrorKind::Numerical),
    ];
    for (a, rows, iteration, kind) in faults {
        let mut out = [7.0; 2];
        let (to, from) = (MatMut::new(&mut out, 1, 2), MatRef::new(&a, rows, 2 / rows));
        assert_eq!(orthogonalize(to.unwrap(), from.unwrap(), &iteration).unwrap_err().kind(), kind);
        assert_eq!(out, [7.0; 2]);
    }
}
