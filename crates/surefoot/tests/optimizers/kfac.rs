//! What K-FAC does beyond the table: biases, the clip over several layers, and observations.

use surefoot::*;
use surefoot_kernels::testing::{fingerprint, same_on_every_path};

use crate::kfac_cases::{DAMPING, Explicit, options, unit};
use crate::model::{Model, Number, ROWS, load, observed, saved, slots};
use crate::references::{BETAS, DECAY, EPS, LR};

/// Two layers with biases, of which the second is transposed, and a gain.
const SHAPES: &[&[usize]] = &[&[4, 2, 3], &[4], &[5, 3], &[3], &[6]];
/// Each layer's weight, and its numbers of inputs and outputs.
const LAYERS: [(&str, [usize; 2]); 2] = [("p0", [6, 4]), ("p2", [5, 3])];

fn new(options: Kfac) -> Optimizer {
    let optimizer = Optimizer::new(options).unwrap();
    let optimizer = optimizer.with_layer(Layer::new("p0").bias("p1")).unwrap();
    optimizer.with_layer(Layer::new("p2").bias("p3").transposed(true)).unwrap()
}

fn show<T: Number>(
    optimizer: &mut Optimizer,
    weight: &str,
    rows: usize,
    batch: [Vec<f64>; 2],
) -> Result<()> {
    let batch = batch.map(|values| values.into_iter().map(T::rounded).collect::<Vec<_>>());
    let [inputs, grads] =
        batch.each_ref().map(|it| Tensor::from_slice(&[rows, it.len() / rows], it).unwrap());
    optimizer.observe(weight, inputs, grads, rows)
}

fn show_all<T: Number>(optimizer: &mut Optimizer, step: u64) {
    for (weight, widths) in LAYERS {
        show::<T>(optimizer, weight, ROWS, observed(step, widths)).unwrap();
    }
}

/// A step on what has been observed already.
fn step<T: Number>(optimizer: &mut Optimizer, model: &mut Model<T>, step: u64) -> Result<Report> {
    let grads = model.grads(step);
    optimizer.step(model.params(&grads))
}

fn run<T: Number>(mut optimizer: Optimizer, steps: u64) -> Model<T> {
    let mut model = Model::new(SHAPES);
    for t in 1..=steps {
        show_all::<T>(&mut optimizer, t);
        step(&mut optimizer, &mut model, t).unwrap();
    }
    model
}

#[test]
fn state_is_refused_by_a_layer_of_another_form() {
    // In blocks of 3, the factors of 5 inputs have the same shape with and without a bias.
    let (mut model, options) = (Model::<f32>::new(SHAPES), options().block_size(Some(3)));
    let mut first = new(options.clone());
    show_all::<f32>(&mut first, 1);
    step(&mut first, &mut model, 1).unwrap();

    let second = Layer::new("p2");
    for (layer, cause) in [
        (second.clone().transposed(true), "has_bias = true"),
        (second.bias("p3"), "transposed = true"),
    ] {
        let mut resumed = Optimizer::new(options.clone()).unwrap().with_layer(layer).unwrap();
        load(&mut resumed, &saved(&first)).unwrap();
        let error = step(&mut resumed, &mut model, 2).unwrap_err();
        assert_eq!((error.kind(), error.parameter()), (ErrorKind::Mismatch, Some("p2")));
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn layers_with_biases_follow_an_explicit_kronecker_solve_under_one_clip() {
    // Where each element of a layer's [outputs, inputs + 1] lies in the model.
    let places: [Vec<_>; 2] = [
        (0..28).map(|at| if at % 7 < 6 { (0, at / 7 * 6 + at % 7) } else { (1, at / 7) }).collect(),
        (0..18).map(|at| if at % 6 < 5 { (2, at % 6 * 3 + at / 6) } else { (3, at / 6) }).collect(),
    ];
    let units = LAYERS.map(|(_, widths)| unit(&observed(1, widths)[1], ROWS));
    let unit = units[0].max(units[1]);
    for (limit, block_size) in [(None, 100), (Some(1e-3), 100), (Some(1e-3), 2), (None, 1)] {
        let (mut expected, mut clips) = (Model::<f64>::new(SHAPES), Vec::new());
        let mut layers = LAYERS.map(|(_, [a, b])| Explicit::new([a + 1, b], block_size, unit));
        for t in 1..=20 {
            let grads = expected.grads(t);
            let directions = [0, 1].map(|which| {
                let widths = LAYERS[which].1;
                let [inputs, output_grads] = observed(t, widths);
                let inputs = inputs.chunks(widths[0]).flat_map(|row| [row, &[1.0]].concat());
                layers[which].observe([inputs.collect(), output_grads], ROWS);
                let grad: Vec<_> = places[which].iter().map(|&(p, at)| grads[p][at]).collect();
                layers[which].direction(t, &grad)
            });
            let size = LR * LR * (directions[0].1 + directions[1].1);
            let clip = limit.map_or(1.0, |limit: f64| (limit / size).sqrt().min(1.0));
            clips.push(clip);
            for (places, (direction, _)) in places.iter().zip(directions) {
                for (&(p, at), d) in places.iter().zip(direction) {
                    let weight = &mut expected.weights[p][at];
                    *weight -= LR * (DECAY * *weight + clip * d);
                }
            }
        }
        assert!(clips.contains(&1.0) && clips.iter().any(|&it| it < 1.0) == limit.is_some());

        let kfac = options().kl_clip(limit).block_size(Some(block_size));
        let doubles = run::<f64>(new(kfac.clone()), 20).weights[..4].concat();
        let singles = run::<f32>(new(kfac), 20).weights[..4].concat();
        for ((double, single), expected) in
            doubles.iter().zip(singles).zip(expected.weights.concat())
        {
            assert!((double - expected).abs() < 1e-13, "{limit:?}, {block_size}: {double}");
            assert!((f64::from(single) - expected).abs() < 2e-6, "{limit:?}, {block_size}");
        }
    }
}

#[test]
fn golden_hash_of_layers_with_biases() {
    let found = same_on_every_path("kfac", || {
        let optimizer = || new(options().kl_clip(Some(1e-3)).block_size(Some(4)));
        let narrow = optimizer().with_state_dtype(Dtype::Bf16).unwrap();
        let master = optimizer().with_rounding(Rounding::Master);
        [
            run::<f32>(optimizer(), 4).fingerprint(),
            run::<bf16>(narrow, 4).fingerprint(),
            run::<f16>(master, 4).fingerprint(),
        ]
    });
    let found = fingerprint(&found.map(f64::from_bits));
    assert_eq!(found, 0x617751b7705d4d59, "{found:#018x}");
}

#[test]
fn the_order_of_weights_and_biases_changes_no_bit() {
    let kfac = options().kl_clip(Some(1e-4));
    let (mut model, mut optimizer) = (Model::<f32>::new(SHAPES), new(kfac.clone()));
    for t in 1..=4 {
        show_all::<f32>(&mut optimizer, t);
        let grads = model.grads(t);
        optimizer.step(model.params(&grads).into_iter().rev()).unwrap();
    }
    assert_eq!(model, run(new(kfac), 4));
}

#[test]
fn micro_batches_add_up_to_their_batch() {
    let (mut model, mut optimizer) = (Model::<f64>::new(SHAPES), new(options()));
    for t in 1..=3 {
        show_all::<f64>(&mut optimizer, 100);
        optimizer.clear_observations();
        for (weight, widths) in LAYERS {
            let batch = observed(t, widths);
            for rows in [0..2, 2..ROWS] {
                let part = |i: usize| batch[i][rows.start * widths[i]..rows.end * widths[i]].into();
                show::<f64>(&mut optimizer, weight, rows.len(), [part(0), part(1)]).unwrap();
            }
        }
        step(&mut optimizer, &mut model, t).unwrap();
    }
    // The observations are short binary fractions, so their sums are exact.
    assert_eq!(model, run(new(options()), 3));
}

#[test]
fn a_batch_that_is_taller_than_the_scratch_counts_every_row() {
    let (rows, kfac) = (4099, Kfac::new().block_size(Some(4)));
    let mut optimizer = Optimizer::new(kfac).unwrap().with_layer(Layer::new("p0")).unwrap();
    show::<f32>(&mut optimizer, "p0", rows, [vec![1.0; rows * 2048], vec![0.5; rows]]).unwrap();
    step(&mut optimizer, &mut Model::<f32>::new(&[&[1, 2048]]), 1).unwrap();
    let (.., factor) = slots(&optimizer).into_iter().find(|it| it.0 == "p0/input_factor").unwrap();
    assert!(factor.as_chunks().0.iter().all(|&it| (f32::from_le_bytes(it) - 1.0).abs() < 1e-6));
}

#[test]
fn observations_that_are_not_finite_skip_the_step() {
    for guard in [None, Some(Guard::new().max_norm(1e9))] {
        let (mut model, mut optimizer) = (Model::<f32>::new(SHAPES), new(options()));
        if let Some(guard) = guard {
            optimizer = optimizer.with_guard(guard).unwrap();
        }
        for (t, which, value) in [(1, 0, f64::NAN), (2, 1, f64::INFINITY), (3, 0, 1e20)] {
            let (before, mut batch) = ((model.clone(), slots(&optimizer)), observed(t, [5, 3]));
            batch[which][4] = value;
            show_all::<f32>(&mut optimizer, 100);
            show::<f32>(&mut optimizer, "p2", ROWS, batch).unwrap();
            let report = step(&mut optimizer, &mut model, t).unwrap();
            assert!(report.skipped() && report.nonfinite() == ["p2"]);
            assert!((model.clone(), slots(&optimizer)) == before);

            show_all::<f32>(&mut optimizer, t);
            assert!(!step(&mut optimizer, &mut model, t).unwrap().skipped());
        }
        assert_eq!(model, run(new(options()), 3));
    }
}

#[test]
fn a_loss_scale_whose_square_overflows_is_taken_out_exactly() {
    let scale = 2.0_f32.powi(100);
    let mut optimizer = new(options()).with_guard(Guard::new().loss_scale(scale.into())).unwrap();
    let mut model = Model::<f32>::new(SHAPES);
    for t in 1..=3 {
        for (weight, widths) in LAYERS {
            let [inputs, grads] = observed(t, widths);
            let grads = grads.iter().map(|grad| grad * f64::from(scale)).collect();
            show::<f32>(&mut optimizer, weight, ROWS, [inputs, grads]).unwrap();
        }
        let mut grads = model.grads(t);
        grads.iter_mut().flatten().for_each(|grad| *grad *= scale);
        optimizer.step(model.params(&grads)).unwrap();
    }
    assert_eq!(model, run(new(options()), 3));
}

/// A run in which the loss of each step is multiplied by `scale(step)`.
fn run_scaled(mut optimizer: Optimizer, steps: u64, scale: impl Fn(u64) -> f64) -> [Model<f32>; 2] {
    let (mut model, mut before_last) = (Model::<f32>::new(SHAPES), None);
    for t in 1..=steps {
        for (weight, widths) in LAYERS {
            let [inputs, grads] = observed(t, widths);
            let grads = grads.iter().map(|grad| grad * scale(t)).collect();
            show::<f32>(&mut optimizer, weight, ROWS, [inputs, grads]).unwrap();
        }
        let mut grads = model.grads(t);
        grads.iter_mut().flatten().for_each(|grad| *grad *= scale(t) as f32);
        before_last = Some(model.clone());
        assert!(!optimizer.step(model.params(&grads)).unwrap().skipped());
    }
    [before_last.unwrap(), model]
}

/// Between the layers' weights and biases in two models.
fn distance([a, b]: [&Model<f32>; 2]) -> f32 {
    let pairs = a.weights[..4].concat().into_iter().zip(b.weights[..4].concat());
    pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn the_scale_of_the_loss_changes_no_step() {
    let run = |scale: f64| run_scaled(new(options().kl_clip(Some(1e-3))), 20, |_| scale);
    let [_, expected] = run(1.0);
    for scale in [1e-8, 0.3, 256.0, 1e8] {
        assert!(distance([&run(scale)[1], &expected]) < 1e-5, "{scale}");
    }
}

#[test]
fn one_huge_loss_leaves_later_steps_their_length() {
    for guard in [Guard::new().max_norm(10.0), Guard::new()] {
        for at in [1, 2, 3, 12] {
            let [usual, after_spike] = [1.0, 1e8].map(|by| {
                let kfac = options().weight_decay(0.0).momentum(0.0).kl_clip(Some(1e-1));
                let optimizer = new(kfac).with_guard(guard.clone()).unwrap();
                let [a, b] = run_scaled(optimizer, 30, |t| if t == at { by } else { 1.0 });
                distance([&a, &b])
            });
            let ratio = after_spike / usual;
            assert!((0.5..2.0).contains(&ratio), "{ratio} after step {at}, under {guard:?}");
        }
    }
}

#[test]
fn a_layer_that_was_never_observed_takes_adamw_and_is_reported() {
    let adamw = AdamW::new().lr(LR).betas(BETAS).eps(EPS).weight_decay(DECAY);
    let mut expected = Model::<f32>::new(SHAPES);
    expected.run(&mut Optimizer::new(adamw).unwrap(), 1..=3);
    let (mut model, mut optimizer) = (Model::<f32>::new(SHAPES), new(options()));
    for t in 1..=3 {
        if t == 1 {
            show::<f32>(&mut optimizer, "p0", ROWS, observed(t, [6, 4])).unwrap();
        }
        assert_eq!(step(&mut optimizer, &mut model, t).unwrap().unobserved(), ["p2"]);
    }
    assert!(model.weights[2..] == expected.weights[2..] && model.weights[1] != expected.weights[1]);

    let error = step(&mut Optimizer::new(options()).unwrap(), &mut model, 1).unwrap_err();
    assert!(error.to_string().contains("with_layer"), "{error}");
}

#[test]
fn a_resumed_layer_needs_no_new_observation() {
    let (mut model, mut optimizer) = (Model::<f32>::new(SHAPES), new(options()));
    show_all::<f32>(&mut optimizer, 1);
    step(&mut optimizer, &mut model, 1).unwrap();
    let (mut copy, mut resumed) = (model.clone(), new(options()));
    load(&mut resumed, &saved(&optimizer)).unwrap();
    assert!(step(&mut resumed, &mut copy, 2).unwrap().unobserved().is_empty());
    step(&mut optimizer, &mut model, 2).unwrap();
    assert_eq!(copy, model);
}

#[test]
fn a_bias_has_the_options_of_its_own_group_or_may_be_left_out() {
    let (start, usual) = (Model::<f32>::new(SHAPES), run::<f32>(new(options()), 2));
    let model = run::<f32>(new(options()).with_group(["p1"], options().lr(0.0)).unwrap(), 2);
    assert!(model.weights[0] == usual.weights[0] && model.weights[1] == start.weights[1]);

    let [left_out, zeroed] = [true, false].map(|leave_out| {
        let (mut model, mut optimizer, mut grads) = (start.clone(), new(options()), start.grads(1));
        grads[1].fill(0.0);
        show_all::<f32>(&mut optimizer, 1);
        let mut params = model.params(&grads);
        if leave_out {
            drop(params.remove(1));
        }
        optimizer.step(params).unwrap();
        model.weights
    });
    assert!(left_out[0] == zeroed[0] && left_out[1] == start.weights[1]);
}

#[test]
fn a_failed_inverse_raises_the_damping_until_it_succeeds() {
    let kfac = options().damping(1e-20).precondition_frequency(1000).kl_clip(Some(1e-3));
    let mut optimizer = Optimizer::new(kfac).unwrap().with_layer(Layer::new("p0")).unwrap();
    let (mut model, mut raised) = (Model::<f32>::new(&[&[8, 8]]), Vec::new());
    for t in 1..=20 {
        show::<f32>(&mut optimizer, "p0", 1, [vec![1.0; 8], vec![1.0; 8]]).unwrap();
        let report = optimizer.step(model.params(&[vec![1.0; 64]])).unwrap();
        assert_eq!(report.fallbacks(), 2 * report.raised_damping().len(), "step {t}");
        raised.extend(report.raised_damping().iter().map(|(name, to)| (name.clone(), to.log10())));
    }
    assert_eq!(raised, [-18.0, -16.0, -14.0, -12.0].map(|to| ("p0".to_owned(), to)));
    let start = Model::<f32>::new(&[&[8, 8]]).weights.remove(0);
    let decayed = |weight: f32| weight * (1.0 - (LR * DECAY) as f32).powi(20);
    assert!(
        model.weights[0]
            .iter()
            .zip(start)
            .all(|(&now, before)| now.is_finite() && now != decayed(before))
    );
}

#[test]
fn zero_gradients_move_nothing_and_leave_the_next_step_finite() {
    let mut optimizer =
        Optimizer::new(options().weight_decay(0.0)).unwrap().with_layer(Layer::new("p0")).unwrap();
    let mut model = Model::<f64> { shapes: vec![vec![2, 2]], weights: vec![vec![0.0; 4]] };
    let identity = vec![1.0, 0.0, 0.0, 1.0];
    show::<f64>(&mut optimizer, "p0", 2, [identity.clone(), vec![0.0; 4]]).unwrap();
    assert_eq!(optimizer.step(model.params(&[vec![0.0; 4]])).unwrap().fallbacks(), 0);
    assert_eq!(model.weights[0], [0.0; 4]);

    // With no curvature, the damping alone divides the gradient.
    optimizer.step(model.params(&[identity])).unwrap();
    let expected = -LR / DAMPING / (1.0 + BETAS.0);
    assert!((model.weights[0][0] / expected - 1.0).abs() < 1e-6, "{:?}", model.weights);
}

#[test]
fn what_does_not_fit_a_layer_is_refused_by_name() {
    let refusal = |error: Error, name: &str, cause: &str| {
        assert!(error.parameter() == Some(name) && error.to_string().contains(cause), "{error}");
    };
    let mut optimizer = new(options());
    refusal(optimizer.add_layer(Layer::new("w").bias("p1")).unwrap_err(), "p1", "already");
    refusal(optimizer.add_layer(Layer::new("p3")).unwrap_err(), "p3", "already");
    refusal(optimizer.add_layer(Layer::new("w").bias("w")).unwrap_err(), "w", "already");
    let error = show::<f32>(&mut optimizer, "p1", ROWS, observed(1, [6, 4])).unwrap_err();
    refusal(error, "p1", "not the weight of a layer");
    let [tall, short] = [[3, 2], [2, 3]].map(|it| Tensor::from_slice(&it, &[0.0_f32; 6]).unwrap());
    refusal(optimizer.observe("p0", tall, short, 1).unwrap_err(), "p0", "of one height");
    show_all::<f32>(&mut optimizer, 1);
    let error = show::<f32>(&mut optimizer, "p0", ROWS, observed(1, [5, 4])).unwrap_err();
    refusal(error, "p0", "and now with [5, 4]");

    let in_group = |algorithm: Algorithm| new(options()).with_group(["p1"], algorithm).unwrap();
    let with = |layer| new(options()).with_layer(layer).unwrap();
    let wrong_bias = [SHAPES, &[&[2, 2], &[3]]].concat();
    let table: [(Optimizer, &[&[usize]], &str, &str); 5] = [
        (in_group(AdamW::new().into()), SHAPES, "p1", "needs kfac and not adamw"),
        (in_group(options().maximize(true).into()), SHAPES, "p1", "maximize"),
        (with(Layer::new("p4")), SHAPES, "p4", "two axes"),
        (with(Layer::new("p5").bias("p6")), &wrong_bias, "p6", "has 2 outputs"),
        (new(options()), &[&[4, 7]], "p0", "but [6, 4] were observed"),
    ];
    for (mut optimizer, shapes, name, cause) in table {
        let mut model = Model::<f32>::new(shapes);
        show_all::<f32>(&mut optimizer, 1);
        refusal(step(&mut optimizer, &mut model, 1).unwrap_err(), name, cause);
        assert!(model == Model::new(shapes) && slots(&optimizer).is_empty());
    }
    refusal(
        step(&mut optimizer, &mut Model::<f64>::new(SHAPES), 1).unwrap_err(),
        "p0",
        "needs f64",
    );
    // The refusals have left the observations as they were.
    let mut model = Model::<f32>::new(SHAPES);
    step(&mut optimizer, &mut model, 1).unwrap();
    assert_eq!(model, run(new(options()), 1));
}
