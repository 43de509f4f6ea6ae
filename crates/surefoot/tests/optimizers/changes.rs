//! Changes in mid-run: a new optimizer, another option, other weights. None may lose an update.

use serde_json::json;
use surefoot::{Algorithm, ErrorKind, Kfac, Muon, Optimizer, bf16};

use crate::cases::{Case, all};
use crate::model::{Model, Number, load, saved};

fn plain(case: &Case) -> Optimizer {
    Optimizer::new(case.algorithm.clone()).unwrap()
}

/// As in federated averaging, where rounding must not favour the same elements in every round.
#[test]
fn a_new_optimizer_for_each_step_moves_half_precision_weights_as_far() {
    fn moves<T: Number>(algorithm: &Algorithm) -> Vec<f64> {
        let mut model = Model::<T>::new(&[&[1000]]);
        model.weights[0].fill(T::rounded(1.5));
        for round in 1..=200 {
            let mut grads = model.grads(round);
            grads[0].iter_mut().for_each(|it| *it = T::rounded(1.0 + 0.5 * it.value()));
            model.step_with(&mut Optimizer::new(algorithm.clone()).unwrap(), &grads).unwrap();
        }
        model.weights[0].iter().map(|it| 1.5 - it.value()).collect()
    }
    let mean = |moves: &[f64]| moves.iter().sum::<f64>() / moves.len() as f64;
    // SOAP's first step only finds its bases, and K-FAC needs a layer.
    for case in all().iter().filter(|case| !["soap", "kfac"].contains(&case.algorithm.name())) {
        let at = |lr: f64| {
            let mut options = case.algorithm.options();
            options["lr"] = lr.into();
            options.get_mut("adamw_lr").into_iter().for_each(|it| *it = lr.into());
            Algorithm::from_options(case.algorithm.name(), options).unwrap()
        };
        // A rate at which the rounds add up to about ten times the spacing of a bf16.
        let algorithm = at(1e-4 * 0.08 / mean(&moves::<f32>(&at(1e-4))));
        let (exact, found) = (mean(&moves::<f32>(&algorithm)), moves::<bf16>(&algorithm));
        let stuck = found.iter().filter(|&&it| it == 0.0).count();
        assert!(stuck < 10, "{stuck} never moved, for {algorithm:?}");
        assert!((mean(&found) / exact - 1.0).abs() < 0.05, "{algorithm:?}");
    }
}

#[test]
fn an_option_that_shapes_the_state_is_refused_by_name_once_there_is_any() {
    let changes = [
        ("block_size", json!(2)),
        ("max_precondition_dim", json!(2)),
        ("merge_dims", json!(true)),
        ("merge_dims", json!(false)),
    ];
    let mut refusals = 0;
    for (case, (option, value)) in all().iter().flat_map(|it| changes.iter().map(move |c| (it, c)))
    {
        if case.algorithm.options().get(option).is_none_or(|old| old == value) {
            continue;
        }
        let (mut model, mut optimizer) = (Model::<f32>::new(case.shapes), plain(case));
        optimizer.set_options(0, case.with(option, value.clone())).unwrap();
        optimizer.set_options(0, case.algorithm.clone()).unwrap();
        model.run(&mut optimizer, 1..=2);
        let before = model.clone();
        let changed = optimizer.set_options(0, case.with(option, value.clone()));
        let error = changed.and_then(|()| model.step(&mut optimizer, 3)).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Mismatch && error.to_string().contains(option),
            "{error}"
        );
        assert_eq!(model, before);
        refusals += 1;
    }
    assert!(refusals > 20);
}

#[test]
fn weights_that_change_between_eval_and_train_are_kept() {
    for case in all() {
        let (mut model, mut optimizer) = (Model::<f32>::new(case.shapes), plain(&case));
        model.run(&mut optimizer, 1..=5);
        let (trained, grads) = (model.clone(), model.grads(1));
        optimizer.eval(model.params(&grads)).unwrap();
        model.weights[0].fill(7.0);
        optimizer.train(model.params(&grads)).unwrap();
        assert!(model.weights[0].iter().all(|&it| it == 7.0), "{:?}", case.algorithm);
        assert_eq!(model.weights[1..], trained.weights[1..]);
        // Stiefel goes back to its manifold, and Prodigy's rate grows with the distance covered.
        if !["stiefel", "prodigy"].contains(&case.algorithm.name()) {
            model.run(&mut optimizer, 6..=8);
            assert!(
                model.weights[0].iter().all(|it| (it - 7.0).abs() < 1.0),
                "{:?}",
                case.algorithm
            );
        }
    }
}

#[test]
fn a_rate_that_rounding_took_below_zero_counts_as_zero() {
    for case in all() {
        let [below, zero] = [-1.9e-19, 0.0].map(|lr| {
            let (mut model, mut optimizer) = (Model::<f32>::new(case.shapes), plain(&case));
            model.run(&mut optimizer, 1..=2);
            optimizer.set_lr(0, lr).unwrap();
            (model.run(&mut optimizer, 3..=3), saved(&optimizer))
        });
        assert!(below == zero, "{:?}", case.algorithm);
    }
}

#[test]
fn the_rate_of_adamws_part_follows_set_lr_through_zero_and_a_checkpoint() {
    let algorithms: [Algorithm; 2] =
        [Muon::new().lr(0.02).adamw_lr(3e-4).into(), Kfac::new().lr(0.02).adamw_lr(3e-4).into()];
    for algorithm in algorithms {
        let [mut first, mut resumed] = [(); 2].map(|()| Optimizer::new(algorithm.clone()).unwrap());
        Model::<f32>::new(&[&[3, 2], &[3]]).run(&mut first, 1..=1);
        first.set_lr(0, 0.0).unwrap();
        assert_eq!(first.algorithm(0).unwrap().options()["adamw_lr"], 0.0);
        load(&mut resumed, &saved(&first)).unwrap();
        resumed.set_lr(0, 0.01).unwrap();
        assert_eq!(resumed.algorithm(0).unwrap().options()["adamw_lr"], 1.5e-4);
    }
}

#[test]
fn prodigy_hands_its_estimate_to_a_parameter_that_takes_over() {
    let mut optimizer = Optimizer::new(surefoot::Prodigy::new()).unwrap();
    let (mut first, mut second) = ([0.0_f32], [0.0_f32]);
    for _ in 0..20 {
        optimizer.step([surefoot::Param::new("first", &[1], &mut first, &[1.0_f32])]).unwrap();
    }
    optimizer.step([surefoot::Param::new("second", &[1], &mut second, &[1.0_f32])]).unwrap();
    assert!(second[0] < -1e-3, "{second:?}");
}
