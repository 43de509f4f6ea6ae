use surefoot::ErrorKind::{InvalidInput, InvalidOption};
use surefoot::ops::{layer_norm, rms_norm, softmax};
use surefoot_kernels::testing::uniform;

use crate::{AWKWARD_LENGTHS, INF, assert_refused, output, widen, within};

fn widths() -> impl Iterator<Item = usize> {
    AWKWARD_LENGTHS.into_iter().chain([3072, 70_001])
}

fn three_rows(width: usize, scale: f32, offset: f32) -> Vec<f32> {
    uniform::<f32>(width as u64, 3 * width).iter().map(|x| x * scale + offset).collect()
}

/// Each row, less its mean if `centred`, over its root mean square.
fn standardized(x: &[f32], width: usize, centred: bool, eps: f32) -> Vec<f64> {
    let mut x = widen(x);
    for row in x.chunks_mut(width) {
        let mean = if centred { row.iter().sum::<f64>() / width as f64 } else { 0.0 };
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
        row.iter_mut().for_each(|x| *x = (*x - mean) / (variance + f64::from(eps)).sqrt());
    }
    x
}

#[test]
fn norms_meet_their_bounds_at_any_scale_and_mean() {
    let cases = [(1.0, 0.0, 1e-5), (1.0, 1e6, 1e-5), (f32::MAX, 0.0, 1e-5), (1e-40, 0.0, 0.0)];
    for (width, (scale, offset, eps)) in widths().flat_map(|w| cases.map(|case| (w, case))) {
        let x = three_rows(width, scale, offset);
        let (gamma, beta) = (uniform::<f32>(1, width), uniform::<f32>(2, width));
        let rms = output(x.len(), |out| rms_norm(out, &x, &gamma, eps));
        for (i, unit) in standardized(&x, width, false, eps).into_iter().enumerate() {
            let exact = unit * f64::from(gamma[i % width]);
            assert!(within(rms[i], exact, 3.0 * exact.abs()), "rms {width} {scale} {offset}");
        }
        let layer = output(x.len(), |out| layer_norm(out, &x, &gamma, &beta, eps));
        for (i, unit) in standardized(&x, width, true, eps).into_iter().enumerate() {
            let (gamma, beta) = (f64::from(gamma[i % width]), f64::from(beta[i % width]));
            let bound = 4.0 * (gamma.abs() * (1.0 + unit.abs()) + beta.abs());
            let both_undefined = unit.is_nan() && layer[i].is_nan();
            let right = both_undefined || within(layer[i], gamma * unit + beta, bound);
            assert!(right, "layer {width} {scale} {offset}");
        }
    }
}

#[test]
fn a_constant_row_normalises_to_beta() {
    let y = output(3, |out| layer_norm(out, &[1e38; 3], &[2.0; 3], &[1.0, 2.0, 3.0], 1e-5));
    assert_eq!(y, [1.0, 2.0, 3.0]);
}

#[test]
fn softmax_meets_its_bound() {
    let cases = [(1.0, 0.0), (60.0, 0.0), (10.0, -1e4), (f32::MAX, 0.0)];
    for (width, (scale, offset)) in widths().flat_map(|w| cases.map(|case| (w, case))) {
        let x = three_rows(width, scale, offset);
        let y = output(x.len(), |out| softmax(out, &x, width));
        for (x, y) in widen(&x).chunks(width).zip(y.chunks(width)) {
            let max = x.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = x.iter().map(|x| (x - max).exp()).sum();
            for (x, &y) in x.iter().zip(y) {
                let (exact, bound) = ((x - max).exp() / total, 6.0 + max - x + (width as f64).ln());
                assert!(within(y, exact, bound * exact), "{width} {scale}: {y} for {exact}");
            }
        }
    }
}

#[test]
fn softmax_masks_minus_infinity_and_keeps_a_bad_row_to_itself() {
    let x = [3.0, -INF, 3.0, -INF, -INF, -INF, 0.0, f32::NAN, 1.0, 0.0, INF, 1.0];
    let y = output(12, |out| softmax(out, &x, 3));
    assert_eq!(y[..6], [0.5, 0.0, 0.5, 0.0, 0.0, 0.0]);
    assert!(y[6..].iter().all(|y| y.is_nan()), "{y:?}");
}

#[test]
fn nothing_gives_nothing() {
    for width in [0, 4] {
        let gamma = vec![1.0; width];
        softmax(&mut [], &[], width).unwrap();
        rms_norm(&mut [], &[], &gamma, 0.0).unwrap();
        layer_norm(&mut [], &[], &gamma, &gamma, 0.0).unwrap();
    }
}

#[test]
fn bad_arguments_are_refused() {
    let (x, g) = ([1.0; 6], [1.0; 3]);
    for width in [0, 4, usize::MAX] {
        assert_refused(6, InvalidInput, "whole number of rows", |out| softmax(out, &x, width));
    }
    assert_refused(5, InvalidInput, "out has 5", |out| softmax(out, &x, 3));
    assert_refused(6, InvalidInput, "rows of 4", |out| rms_norm(out, &x, &[1.0; 4], 0.0));
    assert_refused(6, InvalidInput, "beta has 2", |out| layer_norm(out, &x, &g, &g[..2], 0.0));
    for eps in [-1.0, INF, f32::NAN] {
        assert_refused(6, InvalidOption, "eps", |out| rms_norm(out, &x, &g, eps));
        assert_refused(6, InvalidOption, "eps", |out| layer_norm(out, &x, &g, &g, eps));
    }
}
