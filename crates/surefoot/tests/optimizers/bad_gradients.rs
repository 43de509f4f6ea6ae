//! What every row of the table makes of gradients that are not finite, or nearly overflow.

use surefoot::{AdamW, DynamicLossScale, ErrorKind, Guard, Optimizer, Param, Sophia, bf16, f16};

use crate::cases::{Case, all};
use crate::model::{Model, Number, saved, slots, step};

fn plain(case: &Case) -> Optimizer {
    Optimizer::new(case.algorithm.clone()).unwrap()
}

#[test]
fn without_a_guard_an_element_that_is_not_finite_counts_as_zero() {
    fn compare<T: Number>(case: &Case) {
        let shapes = [case.shapes[0], &[1031]];
        let mut runs = [(); 2].map(|()| (Model::<T>::new(&shapes), plain(case)));
        let bad = [f64::NAN, f64::INFINITY, 0.0, f64::NEG_INFINITY];
        for (step, (value, tensor)) in (1..).zip(bad.into_iter().zip([0, 1, 0, 1])) {
            let [found, clean] = [(0, value), (1, 0.0)].map(|(run, value)| {
                let (model, optimizer) = &mut runs[run];
                let mut grads = model.grads(step);
                // The first element is in a whole vector, and the last in what remains.
                let at = if step < 3 { 0 } else { grads[tensor].len() - 1 };
                grads[tensor][at] = T::rounded(value);
                model.step_with(optimizer, &grads).unwrap()
            });
            let named = Vec::from_iter((value != 0.0).then(|| format!("p{tensor}")));
            assert_eq!(found.nonfinite(), named, "{:?}", case.algorithm);
            assert!(!found.skipped() && clean.nonfinite().is_empty() && clean.warning().is_none());
            let warning = found.warning().filter(|it| it.contains("p0") && it.contains("guard"));
            assert_eq!((warning.is_some(), found.warning().is_some()), (step == 1, step == 1));
        }
        let [(found, own), (clean, theirs)] = &runs;
        assert!(found == clean && slots(own) == slots(theirs), "{:?}", case.algorithm);
    }
    for case in all() {
        compare::<f32>(&case);
        compare::<f64>(&case);
        compare::<bf16>(&case);
        compare::<f16>(&case);
    }
}

#[test]
fn without_a_guard_the_step_after_a_hundred_bad_ones_is_refused() {
    for case in all() {
        let (mut model, mut optimizer) = (Model::<f32>::new(&case.shapes[..1]), plain(&case));
        let mut bad = model.grads(1);
        bad[0][1] = f32::NAN;
        // A good step starts the count again.
        for count in [99, 100] {
            model.step(&mut optimizer, 1).unwrap();
            (0..count).for_each(|_| drop(model.step_with(&mut optimizer, &bad).unwrap()));
        }
        let (weights, state) = (model.clone(), saved(&optimizer));
        let error = model.step_with(&mut optimizer, &bad).unwrap_err();
        assert_eq!((error.kind(), error.parameter()), (ErrorKind::NonFinite, Some("p0")));
        assert!(model == weights && saved(&optimizer) == state, "{:?}", case.algorithm);
        model.step(&mut optimizer, 2).unwrap();
    }
}

#[test]
fn a_gradient_whose_square_would_overflow_moves_no_further_than_a_smaller_spike() {
    fn distance<T: Number>(case: &Case, spike: f64) -> f64 {
        let (mut model, mut optimizer) = (Model::<T>::new(case.shapes), plain(case));
        let start = model.weights.concat();
        for step in 1..=11 {
            let mut grads = model.grads(step);
            let by = if step == 1 { spike } else { 1.0 };
            grads.iter_mut().flatten().for_each(|it| *it = T::rounded(it.value() * by));
            model.step_with(&mut optimizer, &grads).unwrap();
        }
        let moves = model.weights.concat().into_iter().zip(start);
        moves.map(|(new, old)| (new.value() - old.value()).powi(2)).sum::<f64>().sqrt()
    }
    // The others' steps are in proportion to the gradient, at least at first.
    let is_normalised = |case: &Case| distance::<f64>(case, 1e8) < 2.0 * distance::<f64>(case, 1e4);
    let cases: Vec<_> = all().into_iter().filter(is_normalised).collect();
    assert!(cases.len() >= 25, "{}", cases.len());
    for case in cases {
        let bound = 2.0 * distance::<f64>(&case, 1e8).max(distance::<f64>(&case, 1.0));
        for found in [distance::<f32>(&case, 1e30), distance::<f64>(&case, 1e200)] {
            assert!(found < bound, "{found} is over {bound}, for {:?}", case.algorithm);
        }
    }
}

#[test]
fn adamw_stays_near_its_start_after_a_gradient_of_1e30() {
    let (mut optimizer, mut weight) = (Optimizer::new(AdamW::new()).unwrap(), [1.0_f32]);
    step(&mut optimizer, &mut weight, &[1e30_f32]).unwrap();
    (0..10).for_each(|_| drop(step(&mut optimizer, &mut weight, &[1.0_f32]).unwrap()));
    assert!((0.95..1.0).contains(&weight[0]), "{weight:?}");
}

#[test]
fn a_guard_warns_of_its_first_skip_and_refuses_after_a_hundred() {
    let mut optimizer = Optimizer::new(AdamW::new()).unwrap().with_guard(Guard::new()).unwrap();
    for count in 1..=100 {
        let report = step(&mut optimizer, &mut [1.0_f32], &[f32::NAN]).unwrap();
        assert_eq!(report.warning().map(|it| it.contains("\"w\"")), (count == 1).then_some(true));
    }
    let error = step(&mut optimizer, &mut [1.0_f32], &[f32::NAN]).unwrap_err();
    assert_eq!((error.kind(), error.parameters()), (ErrorKind::NonFinite, &["w".to_owned()][..]));
}

#[test]
fn a_skip_that_lowers_the_loss_scale_needs_no_warning() {
    let guard = Guard::new().dynamic_loss_scale(DynamicLossScale::new().initial(8.0));
    let mut optimizer = Optimizer::new(AdamW::new()).unwrap().with_guard(guard).unwrap();
    let mut warned_at = Vec::new();
    for _ in 0..30 {
        let scale = optimizer.loss_scale();
        let report = step(&mut optimizer, &mut [1.0_f32], &[f32::NAN]).unwrap();
        warned_at.extend(report.warning().map(|_| scale));
    }
    assert!(matches!(warned_at[..], [scale] if scale <= 1.0), "{warned_at:?}");
}

#[test]
fn sophia_asks_for_a_hessian_that_it_was_never_given() {
    let (mut optimizer, mut weight) = (Optimizer::new(Sophia::new()).unwrap(), [1.0_f32]);
    (1..20).for_each(|_| drop(step(&mut optimizer, &mut weight, &[1.0_f32]).unwrap()));
    let error = step(&mut optimizer, &mut weight, &[1.0_f32]).unwrap_err();
    assert!(error.to_string().contains("update_hessian"), "{error}");

    let estimate = |optimizer: &mut Optimizer, value: f32| {
        optimizer.update_hessian([Param::new("w", &[1], &mut [0.0_f32], &[value])]).unwrap()
    };
    assert!(estimate(&mut optimizer, f32::NAN).skipped());
    assert!(step(&mut optimizer, &mut weight, &[1.0_f32]).is_err());
    assert!(!estimate(&mut optimizer, 2.0).skipped());
    step(&mut optimizer, &mut weight, &[1.0_f32]).unwrap();
}
