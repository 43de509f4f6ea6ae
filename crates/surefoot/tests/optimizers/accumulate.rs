//! Gradient accumulation.

use surefoot::{Accumulator, Element, Tensor, bf16};

fn grad<'a, T: Element>(name: &'a str, values: &'a [T]) -> (&'a str, Tensor<'a>) {
    (name, Tensor::from_slice(&[values.len()], values).unwrap())
}

#[test]
fn the_mean_is_weighted_and_a_missing_gradient_is_zero() {
    let mut accumulator = Accumulator::new();
    accumulator
        .add(1.0, [grad("a", &[8.0_f32, 0.0]), grad("early", &[bf16::from_f32(8.0)])])
        .unwrap();
    accumulator.add(3.0, [grad("a", &[4.0_f64, 4.0]), grad("late", &[8.0_f32])]).unwrap();
    assert_eq!(
        ["a", "early", "late"].map(|name| accumulator.mean(name).unwrap()),
        [&[5.0, 3.0][..], &[2.0], &[6.0]]
    );
    assert_eq!((accumulator.total_weight(), accumulator.mean("other")), (4.0, None));
}

#[test]
fn halves_accumulate_in_f32() {
    let mut accumulator = Accumulator::new();
    for index in 0..1000 {
        accumulator
            .add(1.0, [grad("w", &[if index == 999 { bf16::ZERO } else { bf16::ONE }])])
            .unwrap();
    }
    assert!((accumulator.mean("w").unwrap()[0] - 0.999).abs() < 1e-5);
}

#[test]
fn nan_lasts_until_it_is_cleared() {
    let mut accumulator = Accumulator::new();
    for value in [f32::NAN, 1.0] {
        accumulator.add(1.0, [grad("w", &[value])]).unwrap();
        assert!(accumulator.mean("w").unwrap()[0].is_nan());
    }
    accumulator.clear();
    assert_eq!(accumulator.mean("w"), None);
    accumulator.add(2.0, [grad("w", &[3.0_f32])]).unwrap();
    assert_eq!(accumulator.mean("w"), Some(&[3.0][..]));
}

#[test]
fn a_refused_micro_batch_changes_nothing() {
    let (mut accumulator, one) = (Accumulator::new(), |name| grad(name, &[1.0_f32]));
    accumulator.add(1.0, [grad("w", &[5.0_f32])]).unwrap();
    assert!(accumulator.add(0.0, [one("w")]).is_err());
    assert!(accumulator.add(1.0, [one("new"), one("w"), one("w")]).is_err());
    assert!(accumulator.add(1.0, [one("new"), grad("w", &[1.0_f32; 2])]).is_err());
    assert_eq!(
        (accumulator.mean("w"), accumulator.mean("new"), accumulator.total_weight()),
        (Some(&[5.0][..]), None, 1.0)
    );
}
