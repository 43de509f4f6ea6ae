//! The norms that a monitored step adds up.

use surefoot::{Guard, Optimizer, Sgd, bf16};
use surefoot_kernels::testing::same_on_every_path;

use crate::cases::{Case, all};
use crate::model::{Model, lean, step};

fn clipped(case: &Case, is_monitored: bool) -> Optimizer {
    let optimizer = Optimizer::new(case.algorithm.clone()).unwrap();
    let mut optimizer = optimizer.with_guard(Guard::new().max_norm(1.0)).unwrap();
    optimizer.set_monitoring(is_monitored);
    optimizer
}

fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|it| it * it).sum::<f64>().sqrt()
}

#[test]
fn the_norms_are_those_of_the_gradient_the_weight_and_its_change() {
    for case in all() {
        let (mut model, mut optimizer) = (Model::<f64>::new(case.shapes), clipped(&case, true));
        for step in 1..=4 {
            let (before, grads) = (model.weights.clone(), model.grads(step));
            let report = model.step(&mut optimizer, step).unwrap();
            assert_eq!(report.monitored().len(), grads.len(), "{:?}", case.algorithm);
            for (at, found) in report.monitored().iter().enumerate() {
                let change = before[at].iter().zip(&model.weights[at]).map(|(old, new)| new - old);
                let expected = [norm(grads[at].clone()), norm(before[at].clone()), norm(change)];
                assert_eq!(found.name, format!("p{at}"));
                let found = [found.grad_norm, found.weight_norm, found.update_norm];
                let is_near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-6 * b);
                assert!(is_near, "{:?}, p{at}: {found:?}, not {expected:?}", case.algorithm);
            }
        }
    }
}

#[test]
fn they_are_right_for_long_tensors_of_any_usual_size() {
    for size in [0.0, 1e-17_f32, 0.3, 1e17] {
        let mut optimizer = Optimizer::new(Sgd::new().lr(0.5)).unwrap();
        optimizer.set_monitoring(true);
        let report = step(&mut optimizer, &mut vec![size; 40_000], &vec![size; 40_000]).unwrap();
        let (found, expected) = (&report.monitored()[0], 200.0 * f64::from(size));
        for norm in [found.grad_norm, found.weight_norm, 2.0 * found.update_norm] {
            assert!((norm - expected).abs() <= 1e-5 * expected, "{found:?}");
        }
    }
}

#[test]
fn they_change_no_bit_and_are_equal_on_every_path() {
    for case in all() {
        let run = |is_monitored| {
            let mut model = Model::<bf16>::new(case.shapes);
            let mut optimizer = lean(clipped(&case, is_monitored));
            model.run(&mut optimizer, 1..=2);
            let report = model.step(&mut optimizer, 3).unwrap();
            (model.fingerprint(), report.monitored().to_vec())
        };
        let monitored = same_on_every_path(case.algorithm.name(), || run(true));
        assert_eq!(run(false), (monitored.0, Vec::new()), "{:?}", case.algorithm);
    }
}
