use std::f64::consts::PI;

use surefoot::{ErrorKind, Result, ops};
use surefoot_kernels::testing::same_on_every_path;

use crate::{INF, U, assert_refused, output, within};

type Activation = fn(&mut [f32], &[f32]) -> Result<()>;

pub const ACTIVATIONS: [(&str, Activation); 5] = [
    ("exp", ops::exp),
    ("gelu", ops::gelu),
    ("elu", ops::elu),
    ("softplus", ops::softplus),
    ("softcap", |out, x| ops::softcap(out, x, 30.0)),
];

/// Checks every `step`-th finite `f32`. `exact` gives the value and the relative bound in u.
fn check(
    step: usize,
    op: impl Fn(&mut [f32], &[f32]) -> Result<()>,
    exact: impl Fn(f64) -> [f64; 2],
) {
    let mut all = (0..=u32::MAX).step_by(step).map(f32::from_bits).filter(|x| x.is_finite());
    for x in std::iter::repeat_with(|| all.by_ref().take(1 << 16).collect::<Vec<_>>()) {
        if x.is_empty() {
            return;
        }
        for (&x, y) in x.iter().zip(output(x.len(), |out| op(out, &x))) {
            let [value, bound] = exact(x.into());
            let error = (f64::from(y) / value - 1.0) / U;
            assert!(within(y, value, bound * value.abs()), "{x:e} gave {y:e}, off by {error} u");
        }
    }
}

fn check_bounds(step: usize) {
    check(step, ops::exp, |x| [x.exp(), 2.0]);
    check(step, ops::elu, |x| [if x > 0.0 { x } else { x.exp_m1() }, 2.0]);
    check(step, ops::softplus, |x| [if x > 100.0 { x } else { x.exp().ln_1p() }, 5.0]);
    check(step, ops::gelu, |x| {
        let z = (2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3));
        // (1 + tanh z) / 2, in a form that keeps its accuracy in the negative tail.
        let value = x / (1.0 + (-2.0 * z).exp());
        let may_vanish = x < 0.0 && value > -2e-37;
        [value, if may_vanish { 1.0 / U } else { 4.0 + 8.0 * (-z).max(0.0) }]
    });
    for cap in [1e-30f32, 30.0, 1e30] {
        let exact = |x: f64| [f64::from(cap) * (x / f64::from(cap)).tanh(), 6.0];
        check(step, |out, x| ops::softcap(out, x, cap), exact);
    }
}

#[test]
fn error_bounds_hold_across_the_range() {
    check_bounds(2039);
}

#[test]
#[ignore = "takes half a minute"]
fn error_bounds_hold_on_a_fine_grid() {
    check_bounds(29);
}

#[test]
fn limits_are_right_and_nan_stays_nan_on_every_path() {
    let x = [-INF, f32::MIN, -1e4, 0.0, 1e4, f32::MAX, INF];
    let expected = [
        [0.0, 0.0, 0.0, 1.0, INF, INF, INF],
        [0.0, 0.0, 0.0, 0.0, 1e4, f32::MAX, INF],
        [-1.0, -1.0, -1.0, 0.0, 1e4, f32::MAX, INF],
        [0.0, 0.0, 0.0, std::f32::consts::LN_2, 1e4, f32::MAX, INF],
        [-30.0, -30.0, -30.0, 0.0, 30.0, 30.0, 30.0],
    ];
    // A payload must not leak into the exponent that the kernels build from bits.
    let nans = [0x7fc0_0000, 0xffc0_0000, 0x7fc0_01ff, 0x7f80_0001, u32::MAX].map(f32::from_bits);
    for ((name, op), expected) in ACTIVATIONS.into_iter().zip(expected) {
        let limits = same_on_every_path(name, || {
            assert!(output(5, |out| op(out, &nans)).iter().all(|y| y.is_nan()), "{name}");
            output(x.len(), |out| op(out, &x))
        });
        assert_eq!(limits, expected, "{name}");
    }
}

#[test]
fn bad_arguments_are_refused() {
    for (name, op) in ACTIVATIONS {
        op(&mut [], &[]).unwrap();
        let cause = format!("{name}: out has 2 elements, expected 3");
        assert_refused(2, ErrorKind::InvalidInput, &cause, |out| op(out, &[0.0; 3]));
    }
    for cap in [0.0, -1.0, INF, f32::NAN] {
        assert_refused(1, ErrorKind::InvalidOption, "cap", |out| ops::softcap(out, &[1.0], cap));
    }
}
