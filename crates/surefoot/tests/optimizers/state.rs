//! Whose state is whose, groups, and the methods that have more to them than a step.

use surefoot::*;

use crate::model::{load, saved, slots, step};

#[test]
fn decay_comes_before_the_update() {
    let mut weight = [1.0_f32];
    step(
        &mut Optimizer::new(AdamW::new().lr(0.5).weight_decay(1.0)).unwrap(),
        &mut weight,
        &[1.0_f32],
    )
    .unwrap();
    assert!(weight[0].abs() < 1e-6);
}

#[test]
fn each_parameter_counts_its_own_steps_and_rests_when_left_out() {
    let mut optimizer = Optimizer::new(Adam::new().lr(1.0)).unwrap();
    let (mut early, mut late) = ([0.0_f32], [0.0_f32]);
    for _ in 0..9 {
        step(&mut optimizer, &mut early, &[1.0_f32]).unwrap();
    }
    let before = slots(&optimizer);
    optimizer.step([Param::new("late", &[1], &mut late, &[1.0_f32])]).unwrap();
    assert!((late[0] + 1.0).abs() < 1e-6);
    assert_eq!(slots(&optimizer)[2..], before);
}

#[test]
fn a_parameter_that_changes_shape_or_dtype_is_named() {
    let mut optimizer = Optimizer::new(Adam::new()).unwrap();
    step(&mut optimizer, &mut [0.0_f32; 2], &[1.0_f32; 2]).unwrap();
    for result in [
        step(&mut optimizer, &mut [0.0_f64; 2], &[1.0_f64; 2]),
        step(&mut optimizer, &mut [0.0_f32; 3], &[1.0_f32; 3]),
    ] {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.parameter()), (ErrorKind::Mismatch, Some("w")));
    }
}

#[test]
fn groups_have_their_own_algorithms_under_one_schedule() {
    let optimizer = Optimizer::new(Sgd::new().lr(1.0))
        .unwrap()
        .with_group(["b"], Lion::new().lr(0.25))
        .unwrap();
    let mut optimizer = optimizer
        .with_schedule(Schedule::exponential(0.5).unwrap())
        .with_guard(Guard::new())
        .unwrap();
    let step = |optimizer: &mut Optimizer, grad: f32| {
        let (mut a, mut b) = ([0.0_f32], [0.0_f32]);
        optimizer
            .step([Param::new("a", &[1], &mut a, &[grad]), Param::new("b", &[1], &mut b, &[grad])])
            .unwrap();
        [a[0], b[0]]
    };
    assert_eq!(step(&mut optimizer, 8.0), [-8.0, -0.25]);
    assert_eq!(step(&mut optimizer, f32::NAN), [0.0, 0.0]);
    assert_eq!(step(&mut optimizer, 8.0), [-4.0, -0.125]);
    optimizer.set_lr(1, 1.0).unwrap();
    assert_eq!((optimizer.lr(1), optimizer.lr(2).is_err()), (Ok(1.0), true));
    optimizer.set_lr_scale(0.5).unwrap();
    assert_eq!(step(&mut optimizer, 8.0), [-1.0, -0.125]);

    assert!(
        optimizer.set_options(1, Sgd::new()).is_err()
            && optimizer.set_options(2, Sgd::new()).is_err()
    );
    assert!(
        optimizer.add_group(["b"], Lion::new()).is_err()
            && optimizer.add_group(["a"], Lion::new()).is_err()
    );
    assert_eq!(optimizer.add_group(["a"], Sgd::new()), Ok(2));
}

#[test]
fn lion_and_lamb_stand_still_or_start_from_zero() {
    let mut weight = [1.0_f32];
    step(&mut Optimizer::new(Lion::new()).unwrap(), &mut weight, &[0.0_f32]).unwrap();
    step(&mut Optimizer::new(Lamb::new()).unwrap(), &mut weight, &[0.0_f32]).unwrap();
    assert_eq!(weight, [1.0]);
    let mut weight = [0.0_f32];
    step(&mut Optimizer::new(Lamb::new().lr(0.5).eps(0.0)).unwrap(), &mut weight, &[2.0_f32])
        .unwrap();
    assert!((weight[0] + 0.5).abs() < 1e-6);
}

#[test]
fn sophia_divides_by_the_hessian_that_it_is_given() {
    let sophia = Sophia::new().lr(1.0).betas((0.0, 0.5)).rho(1.0);
    let mut optimizer =
        Optimizer::new(sophia).unwrap().with_guard(Guard::new().loss_scale(2.0)).unwrap();
    let mut weight = [0.0_f32; 2];
    optimizer.update_hessian([Param::new("w", &[2], &mut weight, &[8.0_f32, -8.0])]).unwrap();
    assert!(
        optimizer
            .update_hessian([Param::new("w", &[2], &mut weight, &[f32::NAN; 2])])
            .unwrap()
            .skipped()
    );
    optimizer
        .update_hessian_from_grads([Param::new("w", &[2], &mut weight, &[4.0_f32, 0.0])], 3.0)
        .unwrap();
    // The Hessian is now (8 / 4 + 3 * 2^2 / 2, -2).
    step(&mut optimizer, &mut weight, &[4.0_f32; 2]).unwrap();
    assert_eq!((weight, optimizer.steps(), optimizer.skipped_steps()), ([-0.25, -1.0], 1, 0));
}

#[test]
fn schedule_free_evaluates_the_average_and_returns_exactly() {
    let new = || Optimizer::new(AdamWScheduleFree::new().lr(1.0).eps(0.0)).unwrap();
    let (mut optimizer, mut weight) = (new(), [0.0_f32]);
    for _ in 0..3 {
        step(&mut optimizer, &mut weight, &[1.0_f32]).unwrap();
    }
    let (trained, state) = (weight, slots(&optimizer));
    for _ in 0..2 {
        optimizer.eval([Param::without_grad("w", &[1], &mut weight)]).unwrap();
        assert!((weight[0] + 2.0).abs() < 1e-5, "the mean of -1, -2 and -3 is not {weight:?}");
    }
    assert!(
        step(&mut optimizer, &mut weight, &[1.0_f32])
            .unwrap_err()
            .to_string()
            .contains("call train()")
    );

    let mut resumed = new();
    load(&mut resumed, &saved(&optimizer)).unwrap();
    for _ in 0..2 {
        resumed.train([Param::without_grad("w", &[1], &mut weight)]).unwrap();
        assert!(weight == trained && slots(&resumed) == state);
    }
}

#[test]
fn evaluating_between_steps_does_not_disturb_half_width_training() {
    for rounding in [Rounding::Stochastic, Rounding::Master] {
        let [plain, evaluated] = [false, true].map(|evaluate| {
            let mut optimizer =
                Optimizer::new(AdamWScheduleFree::new().lr(0.1)).unwrap().with_rounding(rounding);
            let mut weight = [bf16::ONE; 40];
            for seed in 0..5 {
                if evaluate {
                    optimizer.eval([Param::without_grad("w", &[40], &mut weight)]).unwrap();
                    optimizer.train([Param::without_grad("w", &[40], &mut weight)]).unwrap();
                }
                step(
                    &mut optimizer,
                    &mut weight,
                    &surefoot_kernels::testing::uniform::<f32>(seed, 40),
                )
                .unwrap();
            }
            (weight, slots(&optimizer))
        });
        assert_eq!(plain, evaluated);
    }
}
