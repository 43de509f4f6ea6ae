use surefoot::ErrorKind;
use surefoot::lbfgs::{History, direction};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;

use crate::{dot, widened};

fn two_loop(gradient: &[f64], pairs: &[(Vec<f64>, Vec<f64>)]) -> Vec<f64> {
    let mut q: Vec<f64> = gradient.iter().map(|g| -g).collect();
    let mut alphas = Vec::new();
    for (s, y) in pairs.iter().rev() {
        let alpha = dot(s, &q) / dot(s, y);
        q.iter_mut().zip(y).for_each(|(q, y)| *q -= alpha * y);
        alphas.push(alpha);
    }
    let scale = pairs.last().map_or(1.0, |(s, y)| dot(s, y) / dot(y, y));
    q.iter_mut().for_each(|q| *q *= scale);
    for ((s, y), alpha) in pairs.iter().zip(alphas.into_iter().rev()) {
        let beta = dot(y, &q) / dot(s, y);
        q.iter_mut().zip(s).for_each(|(q, s)| *q += (alpha - beta) * s);
    }
    q
}

fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    let gap: Vec<f64> = actual.iter().zip(expected).map(|(a, e)| a - e).collect();
    let error = (dot(&gap, &gap) / dot(expected, expected)).sqrt();
    assert!(error <= tolerance, "relative error {error} in {} variables", actual.len());
}

fn follows_the_two_loop_recursion<T: Real>(len: usize, size: usize, tolerance: f64) {
    let (mut history, mut kept) = (History::new(len, size).unwrap(), Vec::new());
    let (mut out, mut one_shot) = (uniform::<T>(0, len), uniform::<T>(0, len));
    for round in 0..3 * size as u64 + 4 {
        // Every fourth pair has negative curvature.
        let sign = if round % 4 == 2 { -1.0 } else { 1.0 };
        let (s, gradient) = (uniform::<T>(3 * round, len), uniform::<T>(3 * round + 1, len));
        let y = s.iter().zip(uniform::<f64>(3 * round + 2, len));
        let y: Vec<T> = y.map(|(s, u)| T::from_double(sign * s.to_double() * (1.5 + u))).collect();
        assert_eq!(history.push(&s, &y).unwrap(), sign > 0.0);
        if sign > 0.0 {
            kept.push((widened(&s), widened(&y)));
        }
        // Sometimes several pairs arrive between two directions.
        if round % 5 >= 3 {
            continue;
        }
        let newest = &kept[kept.len().saturating_sub(size)..];
        history.direction(&mut out, &gradient).unwrap();
        assert_close(&widened(&out), &two_loop(&widened(&gradient), newest), tolerance);
        assert!(dot(&widened(&out), &widened(&gradient)) < 0.0);

        let mut pairs: Vec<_> = history.pairs().collect();
        assert_eq!(pairs.len(), newest.len());
        pairs.extend((sign < 0.0).then_some((&s[..], &y[..])));
        direction(&mut one_shot, &gradient, &pairs).unwrap();
        assert_eq!(widened(&one_shot), widened(&out));
    }
}

#[test]
fn the_compact_form_equals_the_two_loop_recursion() {
    for (len, size) in [(1, 3), (7, 1), (7, 10), (1041, 5), (40_003, 4)] {
        follows_the_two_loop_recursion::<f32>(len, size, 1e-7);
        follows_the_two_loop_recursion::<f64>(len, size, 1e-12);
    }
}

#[test]
fn small_examples_are_exact() {
    let (g, mut out) = ([1.0_f32, 0.0, 0.0], [9.0; 3]);
    direction(&mut out, &g, &[(&g, &[2.0, 0.0, 0.0])]).unwrap();
    assert_eq!(out, [-0.5, 0.0, 0.0]);
    direction(&mut out, &g, &[]).unwrap();
    assert_eq!(out, [-1.0, 0.0, 0.0]);
    direction::<f64>(&mut [], &[], &[(&[], &[])]).unwrap();
}

#[test]
fn curvature_is_judged_at_any_scale() {
    let mut history = History::new(2, 9).unwrap();
    for scale in [1e-30_f32, 1e30] {
        assert!(history.push(&[scale, 0.0], &[scale, scale]).unwrap());
        assert!(!history.push(&[scale, 0.0], &[1e-9 * scale, scale]).unwrap());
    }
    for bad in [0.0, f32::NAN, f32::INFINITY] {
        assert!(!history.push(&[1.0, 0.0], &[bad, 0.0]).unwrap());
    }
    assert_eq!(history.push(&[1.0], &[1.0]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(history.pairs().len(), 2);
}
