//! The running average of the weights, for every method.

use surefoot::{AdamW, Optimizer, Rounding, bf16};
use surefoot_kernels::testing::same_on_every_path;

use crate::cases::{Case, all};
use crate::model::{Model, Number, lean, load, saved};

const DECAY: f64 = 0.75;

fn averaging(case: &Case) -> Optimizer {
    Optimizer::new(case.with("average", DECAY)).unwrap()
}

fn swap<T: Number>(model: &mut Model<T>, optimizer: &mut Optimizer, is_in: bool) {
    let grads = model.grads(0);
    let params = model.params(&grads);
    if is_in { optimizer.eval(params) } else { optimizer.train(params) }.unwrap();
}

#[test]
fn it_is_the_moving_average_of_an_unchanged_run() {
    for case in all() {
        let (mut model, mut optimizer) = (Model::<f64>::new(case.shapes), averaging(&case));
        let mut plain = (model.clone(), Optimizer::new(case.algorithm.clone()).unwrap());
        let mut expected = model.weights.concat();
        for step in 1..=6 {
            model.step(&mut optimizer, step).unwrap();
            plain.0.step(&mut plain.1, step).unwrap();
            let kept = if step == 1 { 0.0 } else { DECAY };
            for (average, weight) in expected.iter_mut().zip(model.weights.concat()) {
                *average = kept * *average + (1.0 - kept) * weight;
            }
            swap(&mut model, &mut optimizer, true);
            for (found, expected) in model.weights.concat().iter().zip(&expected) {
                assert!((found - expected).abs() < 1e-14, "{:?}", case.algorithm);
            }
            swap(&mut model, &mut optimizer, false);
            assert_eq!(model, plain.0, "{:?}", case.algorithm);
        }
    }
}

#[test]
fn a_run_goes_on_exactly_from_a_checkpoint_of_the_averaged_weights() {
    let storages: [fn(Optimizer) -> Optimizer; 3] =
        [|it| it, lean, |it| it.with_rounding(Rounding::Master)];
    for (case, store) in all().into_iter().zip(storages.iter().cycle()) {
        let run = |stops: bool| {
            let (mut model, mut optimizer) =
                (Model::<bf16>::new(case.shapes), store(averaging(&case)));
            model.run(&mut optimizer, 1..=3);
            if stops {
                swap(&mut model, &mut optimizer, true);
                let bytes = saved(&optimizer);
                optimizer = store(averaging(&case));
                load(&mut optimizer, &bytes).unwrap();
                let error = model.step(&mut optimizer, 4).unwrap_err();
                assert!(error.to_string().contains("call train()"), "{error}");
                swap(&mut model, &mut optimizer, false);
            }
            let trained = model.run(&mut optimizer, 4..=6);
            swap(&mut model, &mut optimizer, true);
            (trained, model.fingerprint())
        };
        assert_eq!(run(true), same_on_every_path("average", || run(false)), "{:?}", case.algorithm);
    }
}

#[test]
fn an_element_that_is_changed_while_averaged_keeps_its_value() {
    let mut model = Model::<bf16>::new(&[&[40]]);
    let mut optimizer = Optimizer::new(AdamW::new().lr(0.1).average(DECAY)).unwrap();
    model.run(&mut optimizer, 1..=4);
    let mut expected = model.clone();
    swap(&mut model, &mut optimizer, true);
    (model.weights[0][3], expected.weights[0][3]) = (bf16::MAX, bf16::MAX);
    swap(&mut model, &mut optimizer, false);
    assert_eq!(model, expected);
    swap(&mut model, &mut optimizer, true);
    assert_eq!(model.weights[0][3], bf16::MAX);
}

#[test]
fn a_bad_rate_is_refused() {
    for rate in [1.0, -0.1, f64::NAN] {
        let error = Optimizer::new(AdamW::new().average(rate)).unwrap_err();
        assert!(error.to_string().contains("average must be"), "{error}");
    }
}
