//! Moments in 8 bits, and weights that are split into a half and a remainder.

use surefoot::*;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::testing::{same_on_every_path, uniform};

use crate::cases::all;
use crate::model::{BLOCK_SHAPES, Model, Number, lean, load, run_sparse, saved, slots, step};

fn eight_bit(algorithm: impl Into<Algorithm>) -> Optimizer {
    Optimizer::new(algorithm).unwrap().with_state_dtype(Dtype::U8).unwrap()
}

fn slot(optimizer: &Optimizer, name: &str) -> Vec<u8> {
    slots(optimizer).into_iter().find(|slot| slot.0 == name).unwrap().2
}

/// The format as `docs/checkpoints.md` states it.
fn decoded(optimizer: &Optimizer, moment: &str, row: usize, is_signed: bool) -> Vec<f64> {
    let [codes, scales] = ["8bit", "scales"].map(|it| slot(optimizer, &format!("w/{moment}_{it}")));
    let value = |(at, &code): (usize, &u8)| {
        let scale = scales[at / row * row.div_ceil(128) + at % row / 128];
        let (sign, code) = if is_signed && code > 127 { (-1.0, code - 128) } else { (1.0, code) };
        let exponent = i32::from(code / 8) + i32::from(scale) - 127;
        sign * f64::from(u8::from(code > 0))
            * (1.0 + f64::from(code % 8) / 8.0)
            * 2_f64.powi(exponent)
    };
    codes.iter().enumerate().map(value).collect()
}

#[test]
fn each_code_is_a_neighbour_of_its_value_or_shortens_the_step() {
    for (row, spread) in [(1, 4.0), (9, 40.0), (128, 4.0), (200, 40.0), (1600, 4.0), (256, 60.0)] {
        let (signs, exponents) = (uniform::<f32>(1, 70 * row), uniform::<f32>(2, 70 * row));
        let grad =
            Vec::from_iter(signs.iter().zip(exponents).map(|(x, e)| x * (spread * e).exp2()));
        let (mut optimizer, mut weight) = (eight_bit(Adam::new().betas((0.0, 0.0))), grad.clone());
        optimizer.step([Param::new("w", &[70, row], &mut weight, &grad)]).unwrap();
        let firsts = decoded(&optimizer, "exp_avg", row, true);
        let seconds = decoded(&optimizer, "exp_avg_sq", row, false);

        let (mut at, mut bias) = (0, 0.0);
        for block in grad.chunks(row).flat_map(|row| row.chunks(128)) {
            let largest = f64::from(block.iter().fold(0.0_f32, |most, it| most.max(it.abs())));
            for &grad in block {
                let (square, grad) = (f64::from(grad * grad), f64::from(grad));
                let is_near = |found: f64, exact: f64| (found / exact - 1.0).abs() <= 0.125;
                let is_tiny = grad.abs() < largest / 16384.0;
                assert!(is_near(firsts[at], grad) || (is_tiny && firsts[at] == 0.0), "{grad}");
                let is_raised = is_tiny && seconds[at] > square;
                assert!(is_near(seconds[at], square) || is_raised || square < 2e-38, "{grad}");
                bias += if is_tiny { 0.0 } else { firsts[at] / grad - 1.0 };
                at += 1;
            }
        }
        assert!(bias.abs() < 0.15 * (at as f64).sqrt(), "a bias of {bias} in {at} elements");
    }
}

#[test]
fn every_method_has_the_same_bits_on_every_path_and_resumes_exactly() {
    for case in all() {
        let new = || lean(Optimizer::new(case.algorithm.clone()).unwrap());
        same_on_every_path(case.algorithm.name(), || {
            Model::<bf16>::new(case.shapes).run(&mut new(), 1..=3)
        });
        let (mut steady, mut optimizer) = (Model::<f16>::new(case.shapes), new());
        steady.run(&mut optimizer, 1..=3);
        let (mut model, mut resumed) = (steady.clone(), new());
        load(&mut resumed, &saved(&optimizer)).unwrap();
        assert_eq!(model.run(&mut resumed, 4..=6), steady.run(&mut optimizer, 4..=6));
        assert!(saved(&resumed) == saved(&optimizer), "{:?}", case.algorithm);
    }
}

#[test]
fn awkward_rows_have_the_same_bits_on_every_path() {
    for algorithm in [Algorithm::from(AdamW::new()), Lamb::new().into()] {
        same_on_every_path("blocks", || {
            let [mut split, mut wide] =
                [lean(eight_bit(algorithm.clone())), eight_bit(algorithm.clone())];
            let narrow = Model::<f16>::new(BLOCK_SHAPES).run(&mut split, 1..=2);
            (narrow, Model::<f32>::new(BLOCK_SHAPES).run(&mut wide, 1..=2), saved(&wide))
        });
    }
}

/// How far apart two runs end, as a share of the way that the first went.
fn apart(start: &[f32], exact: &[f32], other: &[f32]) -> f32 {
    let distance =
        |to: &[f32]| exact.iter().zip(to).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    distance(other) / distance(start)
}

#[test]
fn every_method_stays_close_to_f32_state() {
    for case in all() {
        let shape = case.shapes.iter().find(|shape| shape.len() > 1).unwrap();
        let (algorithm, start) = (case.with("lr", 1e-5), Model::<f32>::new(&[shape]));
        let [wide, narrow] = [Dtype::F32, Dtype::U8].map(|dtype| {
            let optimizer = Optimizer::new(algorithm.clone()).unwrap();
            let (mut optimizer, mut model) =
                (optimizer.with_state_dtype(dtype).unwrap(), start.clone());
            for step in 1..=200 {
                let mut grads = model.grads(step);
                grads[0].iter_mut().zip(&start.weights[0]).for_each(|(grad, mean)| *grad += mean);
                model.step_with(&mut optimizer, &grads).unwrap();
            }
            model.weights.remove(0)
        });
        let error = apart(&start.weights[0], &wide, &narrow);
        assert!(error < 0.25, "{error} of the distance moved, for {algorithm:?}");
    }
}

#[test]
fn sparse_rows_are_stepped_as_with_f32_state() {
    for shape in [[40, 1], [9, 7], [12, 1100], [300, 128]] {
        let run = |mut optimizer: Optimizer| -> Vec<f32> {
            bytemuck::pod_collect_to_vec(&run_sparse::<f32>(&mut optimizer, cpu(), shape, false))
        };
        let [start, wide] =
            [0.0, 1e-3].map(|lr| run(Optimizer::new(SparseAdam::new().lr(lr)).unwrap()));
        assert!(apart(&start, &wide, &run(eight_bit(SparseAdam::new()))) < 0.1, "{shape:?}");
        same_on_every_path("sparse blocks", || run(eight_bit(SparseAdam::new())));
    }
}

#[test]
fn a_run_changes_over_between_any_two_widths() {
    let widths = [Dtype::F32, Dtype::Bf16, Dtype::U8];
    let new = |dtype| Optimizer::new(AdamW::new()).unwrap().with_state_dtype(dtype).unwrap();
    let layout = |it: &Optimizer| Vec::from_iter(slots(it).into_iter().map(|it| (it.0, it.1)));
    for (from, to) in widths.into_iter().flat_map(|from| widths.map(|to| (from, to))) {
        let (mut steady, mut old) = (Model::<f32>::new(&[&[9, 200]]), new(from));
        steady.run(&mut old, 1..=10);
        let (start, mut model, mut changed) = (steady.clone(), steady.clone(), new(to));
        steady.clone().run(&mut changed, 1..=1);
        let expected = layout(&changed);
        load(&mut changed, &saved(&old)).unwrap();
        model.run(&mut changed, 11..=12);
        steady.run(&mut old, 11..=12);
        assert_eq!(layout(&changed), expected);
        assert!(apart(&start.weights[0], &steady.weights[0], &model.weights[0]) < 0.1);
    }
}

fn split_sgd() -> Optimizer {
    Optimizer::new(Sgd::new().lr(1.0)).unwrap().with_rounding(Rounding::Split)
}

#[test]
fn split_weights_keep_small_updates() {
    fn check<T: Number>(start: f64, update: f32, tolerance: f64) {
        let (mut optimizer, mut weight) = (split_sgd(), vec![T::rounded(start); 1000]);
        (0..2000).for_each(|_| drop(step(&mut optimizer, &mut weight, &[update; 1000]).unwrap()));
        let end = start - 2000.0 * f64::from(update);
        assert!(weight.iter().all(|it| (it.value() - end).abs() < tolerance), "{:?}", &weight[..9]);
    }
    check::<bf16>(1.0, 2e-5, 0.005);
    check::<f16>(1.0, 2e-5, 0.0005);
    // Through the subnormals and through zero.
    check::<f16>(1e-5, 1e-8, 1e-7);
}

#[test]
fn a_remainder_never_changes_what_the_user_has_written() {
    fn check<T: Number>() {
        let every = Vec::from_iter((0..=u16::MAX).map(bytemuck::cast::<u16, T>));
        let (mut optimizer, mut weight) = (split_sgd(), vec![T::rounded(1.5); every.len()]);
        for seed in 0..8 {
            weight.fill(T::rounded(1.5));
            let noise =
                Vec::from_iter(uniform::<f32>(seed, every.len()).iter().map(|it| it / 16.0));
            step(&mut optimizer, &mut weight, &noise).unwrap();
            weight.clone_from(&every);
            step(&mut optimizer, &mut weight, &vec![0.0_f32; every.len()]).unwrap();
            let is_kept = |(a, b): (&T, &T)| a == b || (a.value().is_nan() && b.value().is_nan());
            assert_eq!(weight.iter().zip(&every).find(|&pair| !is_kept(pair)), None);
        }
    }
    check::<bf16>();
    check::<f16>();
}
