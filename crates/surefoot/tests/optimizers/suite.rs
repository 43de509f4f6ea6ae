//! What must hold for every row of the table.

use surefoot::{
    Algorithm, Dtype, DynamicLossScale, ErrorKind, Guard, NonFinite, Optimizer, Param, Rounding,
    Schedule, bf16, f16,
};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::testing::{fingerprint, same_on_every_path};

use crate::cases::{Case, all};
use crate::model::{Model, Number, load, saved, slots};

fn plain(case: &Case) -> Optimizer {
    Optimizer::new(case.algorithm.clone()).unwrap()
}

fn clipped(case: &Case) -> Optimizer {
    plain(case).with_guard(Guard::new().max_norm(3.0)).unwrap()
}

/// A run in each way of storing weights and state.
fn in_every_precision(case: &Case, shapes: &[&[usize]], steps: u64) -> [u64; 4] {
    let narrow = clipped(case).with_state_dtype(Dtype::Bf16).unwrap().with_seed(7);
    [
        Model::<f32>::new(shapes).run(&mut clipped(case), 1..=steps),
        Model::<f64>::new(shapes).run(&mut clipped(case), 1..=steps),
        Model::<bf16>::new(shapes).run(&mut { narrow }, 1..=steps),
        Model::<f16>::new(shapes)
            .run(&mut clipped(case).with_rounding(Rounding::Master), 1..=steps),
    ]
}

#[test]
fn every_algorithm_has_a_row() {
    let tested: Vec<_> = all().iter().map(|case| case.algorithm.name()).collect();
    let missing: Vec<_> = Algorithm::NAMES.iter().filter(|name| !tested.contains(name)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn follows_the_reference_step_by_step() {
    fn follow<T: Number>(case: &Case, tolerance: f64) {
        let (mut model, mut optimizer) = (Model::<T>::new(case.shapes), plain(case));
        let widen = |tensor: &Vec<T>| tensor.iter().map(|x| x.value()).collect::<Vec<_>>();
        let mut expected: Vec<_> = model.weights.iter().map(widen).collect();
        let mut references: Vec<_> =
            case.shapes.iter().map(|shape| (case.reference)(shape)).collect();
        for step in 1..=50 {
            model.step(&mut optimizer, step).unwrap();
            for (index, grad) in model.grads(step).iter().enumerate() {
                references[index](step as i32, &mut expected[index], &widen(grad));
                for (found, expected) in widen(&model.weights[index]).iter().zip(&expected[index]) {
                    let context = (&case.algorithm, T::DTYPE, case.shapes[index]);
                    assert!(
                        (found - expected).abs() <= tolerance,
                        "{context:?}, step {step}: {found} is not {expected}"
                    );
                }
            }
        }
    }
    for case in all() {
        follow::<f32>(&case, case.tolerance.0);
        follow::<f64>(&case, case.tolerance.1);
    }
}

#[test]
fn bits_are_equal_on_every_path() {
    for case in all() {
        same_on_every_path(case.algorithm.name(), || {
            in_every_precision(&case, case.large_shapes, 3)
        });
    }
}

#[test]
fn golden_hashes() {
    let differing: Vec<_> = all()
        .iter()
        .filter_map(|case| {
            let runs = same_on_every_path(case.algorithm.name(), || {
                in_every_precision(case, case.shapes, 7)
            });
            let found = fingerprint(&runs.map(f64::from_bits));
            let (name, golden) = (case.algorithm.name(), case.golden);
            (found != golden).then(|| format!("{name}: {found:#018x}, not {golden:#018x}"))
        })
        .collect();
    assert!(differing.is_empty(), "{differing:#?}");
}

#[test]
fn resume_is_exact_from_any_step() {
    fn resume<T: Number>(case: &Case, configure: fn(Optimizer) -> Optimizer) {
        let scale = DynamicLossScale::new().initial(2.0).growth(2.0, 4);
        let new = || {
            let optimizer = plain(case)
                .with_guard(Guard::new().max_norm(3.0).dynamic_loss_scale(scale.clone()))
                .unwrap();
            optimizer.with_schedule(Schedule::cosine(1.0, 0.1, 12).unwrap())
        };
        let (mut steady, mut optimizer) = (Model::<T>::new(case.shapes), configure(new()));
        let (mut restarted, mut bytes) = (steady.clone(), saved(&optimizer));
        for step in 1..=12 {
            let mut resumed = new();
            load(&mut resumed, &bytes).unwrap();
            assert_eq!(restarted.step(&mut resumed, step), steady.step(&mut optimizer, step));
            bytes = saved(&resumed);
        }
        assert_eq!(restarted, steady, "{:?}", case.algorithm);
        assert!(bytes == saved(&optimizer), "{:?}", case.algorithm);
    }
    for case in all() {
        resume::<f32>(&case, |optimizer| optimizer);
        resume::<bf16>(&case, |optimizer| {
            optimizer.with_state_dtype(Dtype::Bf16).unwrap().with_seed(3)
        });
        resume::<f16>(&case, |optimizer| optimizer.with_rounding(Rounding::Master));
    }
}

#[test]
fn a_skipped_step_is_as_if_it_never_came() {
    for case in all() {
        let (mut model, mut optimizer) = (Model::<bf16>::new(case.shapes), clipped(&case));
        for step in 1..=6 {
            let (weights, state) = (model.clone(), slots(&optimizer));
            let mut grads = model.grads(100);
            grads[0][0] = if step % 2 == 0 { bf16::NAN } else { bf16::NEG_INFINITY };
            let report = model.step_with(&mut optimizer, &grads).unwrap();
            assert!(report.skipped() && report.nonfinite() == ["p0"]);
            assert!(model == weights && slots(&optimizer) == state, "{:?}", case.algorithm);
            model.step(&mut optimizer, step).unwrap();
        }
        assert_eq!((optimizer.steps(), optimizer.skipped_steps()), (6, 6));
        assert_eq!(
            model.fingerprint(),
            Model::<bf16>::new(case.shapes).run(&mut clipped(&case), 1..=6)
        );
    }
}

#[test]
fn a_refused_step_changes_nothing() {
    for case in all() {
        let mut model = Model::<f32>::new(case.shapes);
        let mut optimizer =
            plain(&case).with_guard(Guard::new().nonfinite(NonFinite::Raise)).unwrap();
        for step in 1..=2 {
            let (weights, state, grads) = (model.clone(), saved(&optimizer), model.grads(step));
            model.show_layers(&mut optimizer, &[cpu()]);
            let mut extra = [[0.0_f32; 4]; 4];
            let [a, b, c, d] = &mut extra;
            let faults = [
                (Param::new("bad", &[2, 2], a, &[f32::NAN; 4]), ErrorKind::NonFinite, "bad"),
                (Param::new("bad", &[2, 2], b, &[0.0_f32; 3]), ErrorKind::InvalidInput, "bad"),
                (Param::new("bad", &[2, 2], c, &[0.0_f64; 4]), ErrorKind::Unsupported, "bad"),
                (Param::new("p0", &[2, 2], d, &[0.0_f32; 4]), ErrorKind::InvalidInput, "p0"),
            ];
            for (fault, kind, name) in faults {
                let error =
                    optimizer.step(model.params(&grads).into_iter().chain([fault])).unwrap_err();
                assert_eq!((error.kind(), error.parameter()), (kind, Some(name)), "{error}");
                assert!(model == weights && saved(&optimizer) == state, "{:?}", case.algorithm);
            }
            model.step(&mut optimizer, step).unwrap();
        }
    }
}

#[test]
fn the_order_of_parameters_changes_no_bit() {
    for case in all() {
        let (mut model, mut optimizer) = (Model::<bf16>::new(case.shapes), clipped(&case));
        for step in 1..=4 {
            let grads = model.grads(step);
            model.show_layers(&mut optimizer, &[cpu()]);
            optimizer.step(model.params(&grads).into_iter().rev()).unwrap();
        }
        assert_eq!(
            model.fingerprint(),
            Model::<bf16>::new(case.shapes).run(&mut clipped(&case), 1..=4)
        );
    }
}

#[test]
fn maximizing_at_a_loss_scale_equals_negated_unscaled_gradients() {
    for case in all() {
        let mut optimizer = Optimizer::new(case.with("maximize", true))
            .unwrap()
            .with_guard(Guard::new().loss_scale(64.0))
            .unwrap();
        let mut model = Model::<f32>::new(case.shapes);
        for step in 1..=4 {
            let mut grads = model.grads(step);
            grads.iter_mut().flatten().for_each(|grad| *grad *= -64.0);
            model.step_with(&mut optimizer, &grads).unwrap();
        }
        let expected = Model::<f32>::new(case.shapes).run(&mut plain(&case), 1..=4);
        assert_eq!(model.fingerprint(), expected, "{:?}", case.algorithm);
    }
}

#[test]
fn extreme_gradients_leave_finite_weights() {
    for case in all() {
        for first in [0.0, 1e-30, 1e20, 1e30] {
            let (mut model, mut optimizer) = (Model::<f32>::new(case.shapes), plain(&case));
            for scale in [first, first, 1.0, 0.0, 1.0] {
                let mut grads = model.grads(1);
                grads.iter_mut().flatten().for_each(|grad| *grad *= scale);
                model.step_with(&mut optimizer, &grads).unwrap();
            }
            let finite = model.weights.iter().flatten().all(|weight| weight.is_finite());
            assert!(finite, "{:?} after gradients of {first}", case.algorithm);
        }
    }
}

#[test]
fn bf16_state_stays_close_to_f32_state() {
    for case in all() {
        // Steady gradients, where a variance is a small difference, and steps far below a bf16's spacing.
        let algorithm = case.with("lr", 1e-5);
        let start = Model::<f32>::new(&case.shapes[..1]);
        let [wide, narrow] = [Dtype::F32, Dtype::Bf16].map(|dtype| {
            let mut optimizer =
                Optimizer::new(algorithm.clone()).unwrap().with_state_dtype(dtype).unwrap();
            let mut model = start.clone();
            for step in 1..=200 {
                let mut grads = model.grads(step);
                grads[0]
                    .iter_mut()
                    .zip(&start.weights[0])
                    .for_each(|(grad, mean)| *grad = mean + 0.1 * *grad);
                model.step_with(&mut optimizer, &grads).unwrap();
            }
            model.weights.remove(0)
        });
        let distance = |other: &[f32]| {
            wide.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
        };
        let error = distance(&narrow) / distance(&start.weights[0]);
        assert!(error < 0.1, "{error} of the distance moved, for {algorithm:?}");
    }
}

#[test]
fn state_never_decays_into_subnormals() {
    for case in all() {
        let mut model = Model::<f32>::new(&case.shapes[..1]);
        let has_decay = case.algorithm.options().get("weight_decay").is_some();
        let algorithm =
            if has_decay { case.with("weight_decay", 0.0) } else { case.algorithm.clone() };
        let mut optimizer = Optimizer::new(algorithm).unwrap();
        model.step(&mut optimizer, 1).unwrap();
        let zeros = [vec![0.0; model.weights[0].len()]];
        for step in (100..=2000).step_by(100) {
            for _ in 0..100 {
                model.step_with(&mut optimizer, &zeros).unwrap();
            }
            for (name, _, bytes) in slots(&optimizer) {
                let subnormal = bytes
                    .as_chunks()
                    .0
                    .iter()
                    .any(|&bytes| f32::from_le_bytes(bytes).is_subnormal());
                assert!(!subnormal, "{name} of {:?} at step {step}", case.algorithm);
            }
        }
    }
}

#[test]
fn a_rate_out_of_range_is_refused_by_name() {
    for name in Algorithm::NAMES {
        let error = Algorithm::from_options(name, serde_json::json!({ "lr": -1.0 })).unwrap_err();
        assert_eq!(error.to_string(), format!("{name}: lr must be finite and 0 or more, got -1.0"));
    }
}
