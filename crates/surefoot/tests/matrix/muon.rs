use surefoot::{AdamW, ErrorKind, LrAdjustment, Muon, Optimizer, Param};
use surefoot_kernels::testing::uniform;

use crate::{Run, distance, transposed};

fn after_noise(muon: Muon, shape: &[usize]) -> Vec<f32> {
    Run::new(muon, shape).on_noise(3, |grad| grad)
}

#[test]
fn a_convolution_is_a_matrix() {
    assert_eq!(after_noise(Muon::new(), &[4, 2, 3, 3]), after_noise(Muon::new(), &[4, 18]));
}

#[test]
fn vectors_and_excluded_matrices_go_to_adamw() {
    let muon = Muon::new().adamw_lr(0.01).adamw_betas((0.8, 0.9)).adamw_eps(0.1);
    let adamw = AdamW::new().lr(0.01).betas((0.8, 0.9)).eps(0.1).weight_decay(0.1);
    let expected = Run::<f32>::new(adamw, &[6]).on_noise(3, |grad| grad);
    assert_eq!(after_noise(muon.clone(), &[6]), expected);
    assert_eq!(after_noise(muon.clone().use_muon(false), &[2, 3]), expected);
    assert_eq!(after_noise(muon.stack_axes(1), &[2, 3]), expected);
}

#[test]
fn a_schedule_reaches_both_parts() {
    for shape in [&[6][..], &[2, 3]] {
        let mut scaled = Run::new(Muon::new().lr(0.5).adamw_lr(0.25), shape);
        scaled.optimizer.set_lr_scale(0.5).unwrap();
        assert_eq!(
            scaled.on_noise(3, |grad: Vec<f32>| grad),
            after_noise(Muon::new().lr(0.25).adamw_lr(0.125), shape)
        );
    }
}

#[test]
fn a_stack_is_as_many_runs() {
    let mut stack = Run::new(Muon::new().stack_axes(1), &[2, 3, 4]);
    let mut experts = [(); 2].map(|()| Run::new(Muon::new(), &[3, 4]));
    for step in 0..3 {
        let mut grad = uniform::<f32>(step, 24);
        grad[12..].iter_mut().for_each(|grad| *grad *= 100.0);
        let [first, second] = &mut experts;
        assert_eq!(stack.step(&grad), [first.step(&grad[..12]), second.step(&grad[12..])].concat());
    }
}

#[test]
fn the_output_axis_can_be_any() {
    for rule in [LrAdjustment::Original, LrAdjustment::SpectralUnclamped] {
        let muon = Muon::new().adjust_lr_fn(rule);
        let expected = Run::<f64>::new(muon.clone(), &[12, 2, 3]).on_noise(3, |grad| grad);

        let last = Run::<f64>::new(muon.clone().output_axis(-1), &[2, 3, 12]);
        let last = last.on_noise(3, |grad| transposed(&grad, 12));
        assert!(distance(&last, &transposed(&expected, 12)) < 1e-13);

        let swap = |x: Vec<f64>| transposed(x.as_chunks::<3>().0, 12).concat();
        let middle = Run::new(muon.output_axis(1), &[2, 12, 3]).on_noise(3, swap);
        assert!(distance(&middle, &swap(expected)) < 1e-13);
    }
}

#[test]
fn an_output_axis_that_is_not_there_is_refused() {
    for axis in [2, -3, isize::MIN] {
        let mut optimizer = Optimizer::new(Muon::new().output_axis(axis)).unwrap();
        let error = optimizer
            .step([Param::new("w", &[2, 2], &mut [0.0_f32; 4], &[1.0_f32; 4])])
            .unwrap_err();
        assert_eq!((error.kind(), error.parameter()), (ErrorKind::InvalidOption, Some("w")));
    }
}
