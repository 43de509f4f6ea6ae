//! A step that takes its parameters one at a time.

use surefoot::*;

use crate::cases::all;
use crate::model::{Model, lean, saved};

fn raising() -> Guard {
    Guard::new().nonfinite(NonFinite::Raise).loss_scale(4.0)
}

#[test]
fn it_gives_the_bits_and_the_report_of_an_ordinary_step() {
    for case in
        all().into_iter().filter(|case| !["kfac", "prodigy"].contains(&case.algorithm.name()))
    {
        let plain = || Optimizer::new(case.algorithm.clone()).unwrap();
        let guarded = || lean(plain()).with_guard(raising()).unwrap();
        for [mut whole, mut in_parts] in [[plain(), plain()], [guarded(), guarded()]] {
            let [mut expected, mut model] = [(); 2].map(|()| Model::<bf16>::new(case.shapes));
            for step in 1..=4 {
                let (grads, mut parts) = (model.grads(step), in_parts.in_backward().unwrap());
                model.params(&grads).into_iter().rev().for_each(|it| parts.apply([it]).unwrap());
                assert_eq!(parts.finish(), expected.step(&mut whole, step).unwrap());
            }
            assert!(model == expected && saved(&in_parts) == saved(&whole), "{:?}", case.algorithm);
        }
    }
}

#[test]
fn what_needs_all_gradients_first_is_refused() {
    let guarded = |guard| Optimizer::new(AdamW::new()).unwrap().with_guard(guard).unwrap();
    let skipping = Guard::new();
    let kfac = Optimizer::new(Kfac::new()).unwrap();
    let prodigy = Optimizer::new(Prodigy::new()).unwrap();
    for mut optimizer in [guarded(raising().max_norm(1.0)), guarded(skipping), kfac, prodigy] {
        assert_eq!(optimizer.in_backward().unwrap_err().kind(), ErrorKind::InvalidOption);
    }
}

#[test]
fn a_refused_part_changes_nothing_and_a_dropped_step_counts() {
    let mut optimizer = Optimizer::new(Sgd::new()).unwrap().with_guard(raising()).unwrap();
    let (mut weight, mut other, mut step) =
        ([0.0_f32], [0.0_f32], optimizer.in_backward().unwrap());
    step.apply([Param::new("w", &[1], &mut weight, &[1.0_f32])]).unwrap();
    let moved = weight;
    let again = step.apply([Param::new("w", &[1], &mut weight, &[1.0_f32])]).unwrap_err();
    let bad = step.apply([Param::new("x", &[1], &mut other, &[f32::NAN])]).unwrap_err();
    assert_eq!((again.kind(), bad.kind()), (ErrorKind::InvalidInput, ErrorKind::NonFinite));
    drop(step);
    assert_eq!((weight, other, optimizer.steps()), (moved, [0.0], 1));
}

#[test]
fn bad_steps_are_counted_whole() {
    let mut optimizer = Optimizer::new(Sgd::new()).unwrap();
    let mut take = || {
        let mut step = optimizer.in_backward()?;
        for (name, grad) in [("a", f32::NAN), ("b", 1.0), ("c", f32::NAN)] {
            step.apply([Param::new(name, &[1], &mut [0.0_f32], &[grad])])?;
        }
        Ok::<_, Error>(step.finish())
    };
    (0..100).for_each(|_| assert_eq!(take().unwrap().nonfinite(), ["a", "c"]));
    assert_eq!(take().unwrap_err().kind(), ErrorKind::NonFinite);
}

#[test]
fn sophia_is_told_of_a_missing_hessian_only_if_no_part_has_one() {
    for has_hessian in [false, true] {
        let mut optimizer = Optimizer::new(Sophia::new()).unwrap();
        let estimate = [f32::from(u8::from(has_hessian))];
        optimizer.update_hessian([Param::new("b", &[1], &mut [0.0_f32], &estimate)]).unwrap();
        let warnings = (0..20).filter(|_| {
            let mut step = optimizer.in_backward().unwrap();
            for name in ["a", "b", "c"] {
                step.apply([Param::new(name, &[1], &mut [0.0_f32], &[1.0_f32])]).unwrap();
            }
            step.finish().warning().is_some()
        });
        assert_eq!(warnings.count(), usize::from(!has_hessian));
    }
}
