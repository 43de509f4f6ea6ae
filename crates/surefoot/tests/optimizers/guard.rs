//! The guard: its statistics, its verdicts and its loss scale.

use proptest::prelude::*;
use surefoot::*;
use surefoot_kernels::testing::{fingerprint, same_on_every_path, uniform};

use crate::model::{load, saved, seeded, step};

fn descent(guard: Guard) -> Optimizer {
    Optimizer::new(Sgd::new().lr(1.0)).unwrap().with_guard(guard).unwrap()
}

fn stats<T: Element>(loss_scale: f64, tensors: &[impl AsRef<[T]>]) -> GradStats {
    let names: Vec<_> = (0..tensors.len()).map(|index| index.to_string()).collect();
    let grads = tensors
        .iter()
        .map(|grad| Tensor::from_slice(&[grad.as_ref().len()], grad.as_ref()).unwrap());
    descent(Guard::new().loss_scale(loss_scale))
        .inspect(names.iter().map(String::as_str).zip(grads))
        .unwrap()
}

#[test]
fn clips_tensors_as_one_vector() {
    let (mut a, mut b) = ([0.0_f32], [0.0_f32]);
    let params =
        [Param::new("a", &[1], &mut a, &[3.0_f32]), Param::new("b", &[1], &mut b, &[4.0_f32])];
    let report = descent(Guard::new().max_norm(1.0)).step(params).unwrap();
    assert_eq!((report.grad_norm(), report.clip()), (Some(5.0), Some(1.0 / (5.0 + 1e-6))));
    assert!((a[0] + 0.6).abs() < 1e-6 && (b[0] + 0.8).abs() < 1e-6);
}

#[test]
fn measures_after_unscaling() {
    let found = stats(128.0, &[[384.0_f32, -512.0]]);
    assert_eq!(
        (found.norm(), found.max_abs(), found.elements(), found.tensors()),
        (5.0, 4.0, 2, 1)
    );
    let overflowed = stats(0.5, &[[1.0, 1.0], [f32::MAX, 3.0]]);
    assert_eq!((overflowed.norm(), overflowed.max_abs()), (f64::INFINITY, 6.0));
    assert_eq!(overflowed.nonfinite(), ["1"]);
}

#[test]
fn squares_neither_overflow_nor_underflow() {
    for size in [1e30_f32, 1e-30, f32::MAX, 1e-45] {
        let ratio = stats(1.0, &[[size, -size]]).norm() / f64::from(size);
        assert!((ratio - 2.0_f64.sqrt()).abs() < 1e-15, "{size}");
    }
    for exponent in -1074..1021 {
        let unit = libm::exp2(exponent.into());
        assert_eq!(stats(1.0, &[[3.0 * unit], [-4.0 * unit]]).norm(), 5.0 * unit, "2^{exponent}");
    }
    assert_eq!(l2_norm(&[3.0, f32::NAN, -4.0, f32::INFINITY]), Ok(5.0));
}

#[test]
fn nothing_has_norm_zero_and_is_not_clipped() {
    let mut optimizer = descent(Guard::new().max_norm(1.0));
    let reports = [
        optimizer.step([]),
        step::<f32, f32>(&mut optimizer, &mut [], &[]),
        step(&mut optimizer, &mut [1.0_f32; 2], &[0.0_f32, -0.0]),
    ];
    for report in reports.map(Result::unwrap) {
        assert_eq!(
            (report.grad_norm(), report.clip(), report.skipped()),
            (Some(0.0), Some(1.0), false)
        );
    }
}

#[test]
fn a_limit_of_zero_leaves_only_the_decay() {
    let optimizer = Optimizer::new(AdamW::new().lr(0.5).weight_decay(1.0)).unwrap();
    let (mut optimizer, mut weight) =
        (optimizer.with_guard(Guard::new().max_norm(0.0)).unwrap(), [1.0_f32]);
    assert_eq!(step(&mut optimizer, &mut weight, &[9.0_f32]).unwrap().clip(), Some(0.0));
    assert_eq!((weight, optimizer.steps()), ([0.5], 1));
}

#[test]
fn bad_options_are_refused() {
    let dynamic = |scale| Guard::new().dynamic_loss_scale(scale);
    let mut guards = vec![
        Guard::new().eps(0.0),
        Guard::new().loss_scale(0.0),
        Guard::new().loss_scale(1e-39),
        Guard::new().loss_scale(1e39),
        dynamic(DynamicLossScale::new().backoff(1.0)),
        dynamic(DynamicLossScale::new()).nonfinite(NonFinite::Raise),
        dynamic(DynamicLossScale::new().growth(2.0, 0)),
        dynamic(DynamicLossScale::new().bounds(4.0, 2.0)),
    ];
    for bad in [-1.0, f64::INFINITY, f64::NAN] {
        guards.extend([
            Guard::new().max_norm(bad),
            Guard::new().eps(bad),
            Guard::new().loss_scale(bad),
        ]);
        assert!(
            clip_multiplier(1.0, bad, 1e-6).is_err() && clip_multiplier(1.0, 1.0, bad).is_err()
        );
    }
    for guard in guards {
        let error = Optimizer::new(Sgd::new()).unwrap().with_guard(guard.clone()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidOption, "{guard:?}");
    }
    assert!(clip_multiplier(f64::NAN, 1.0, 1e-6).is_err());
    assert_eq!(clip_multiplier(f64::INFINITY, 1.0, 1e-6), Ok(0.0));
}

#[test]
fn gives_up_after_too_many_skips_in_a_row() {
    let (mut optimizer, mut weight) = (descent(Guard::new().max_skips(2)), [0.0_f32]);
    for grad in [f32::NAN, f32::NAN, 1.0, f32::NAN, f32::NAN] {
        assert_eq!(step(&mut optimizer, &mut weight, &[grad]).unwrap().skipped(), grad.is_nan());
    }
    let before = saved(&optimizer);
    let error = step(&mut optimizer, &mut weight, &[f32::NAN]).unwrap_err();
    assert_eq!((error.kind(), error.parameter()), (ErrorKind::NonFinite, Some("w")));
    assert!(saved(&optimizer) == before && weight == [-1.0]);
}

#[test]
fn a_dynamic_scale_moves_between_its_bounds() {
    let scale = DynamicLossScale::new().initial(4.0).growth(2.0, 2).bounds(2.0, 8.0);
    let (mut optimizer, mut weight) = (descent(Guard::new().dynamic_loss_scale(scale)), [0.0_f32]);
    let scales = [true, true, true, true, false, true, false, false, true, true].map(|finite| {
        let grad = if finite { optimizer.loss_scale() as f32 } else { f32::INFINITY };
        step(&mut optimizer, &mut weight, &[grad]).unwrap();
        optimizer.loss_scale()
    });
    assert_eq!(scales, [4.0, 8.0, 8.0, 8.0, 4.0, 4.0, 2.0, 2.0, 2.0, 4.0]);
    assert_eq!(weight, [-7.0]);
    assert_eq!(
        descent(Guard::new().dynamic_loss_scale(DynamicLossScale::new())).loss_scale(),
        65536.0
    );
}

#[test]
fn a_dynamic_scale_does_not_resume_from_a_fixed_one() {
    let mut optimizer = descent(Guard::new().dynamic_loss_scale(DynamicLossScale::new()));
    load(&mut optimizer, &saved(&descent(Guard::new()))).unwrap();
    assert_eq!(optimizer.loss_scale(), 65536.0);
}

#[test]
fn merged_statistics_decide_a_step() {
    let mut total = stats(1.0, &[[3.0_f32]]);
    total.merge(&GradStats::from_summary(&stats(1.0, &[[4.0_f64]]).to_summary()).unwrap());
    let (mut optimizer, mut weight) = (descent(Guard::new().max_norm(1.0)), [0.0_f32]);
    optimizer.step_with_stats([Param::new("w", &[1], &mut weight, &[3.0_f32])], &total).unwrap();
    assert!((weight[0] + 0.6).abs() < 1e-6);

    let forgotten = [Param::new("w", &[1], &mut weight, &[f32::NAN])];
    assert!(optimizer.step_with_stats(forgotten, &GradStats::default()).is_err());

    total.merge(&GradStats::from_summary(&stats(1.0, &[[f32::NAN]]).to_summary()).unwrap());
    assert!(
        optimizer
            .step_with_stats([Param::new("w", &[1], &mut weight, &[3.0_f32])], &total)
            .unwrap()
            .skipped()
    );
}

#[test]
fn a_new_guard_carries_on_from_the_last() {
    let dynamic = Guard::new().dynamic_loss_scale(DynamicLossScale::new());
    let mut optimizer = Optimizer::new(Sgd::new()).unwrap().with_guard(dynamic.clone()).unwrap();
    optimizer.step([Param::new("w", &[1], &mut [0.0_f32], &[f32::NAN])]).unwrap();
    assert!(optimizer.set_guard(Guard::new().max_norm(-1.0)).is_err());
    for (guard, scale) in [(dynamic.max_norm(2.0), 32768.0), (Guard::new().loss_scale(8.0), 8.0)] {
        optimizer.set_guard(guard).unwrap();
        assert_eq!((optimizer.loss_scale(), optimizer.skipped_steps()), (scale, 1));
    }
}

#[test]
fn malformed_summaries_are_refused() {
    let good = stats(1.0, &[[3.0_f32, 4.0]]).to_summary();
    assert!(GradStats::from_summary(&good[1..]).is_err());
    let everywhere =
        (0..good.len()).flat_map(|index| [-1.0, f64::NAN, f64::INFINITY].map(|bad| (index, bad)));
    // The lower bins of the sum hold what rounding left over, which has either sign.
    let everywhere = everywhere.filter(|bad| ![(7, -1.0), (9, -1.0)].contains(bad));
    let contradictions = [(0, 2.5), (0, 0.0), (1, 0.0), (2, 2.0), (3, 6.0), (3, 1.0), (6, 100.0)];
    for (index, bad) in everywhere.chain(contradictions) {
        let mut summary = good.clone();
        summary[index] = bad;
        assert_eq!(
            GradStats::from_summary(&summary).unwrap_err().kind(),
            ErrorKind::InvalidInput,
            "{summary:?}"
        );
    }
}

#[test]
fn golden_norms() {
    let norms = same_on_every_path("norms", || {
        [1, 31, 1025, 40_000].map(|len| {
            stats(3.0, &[uniform::<f32>(1, len)]).norm()
                + stats(3.0, &[uniform::<f64>(2, len)]).norm()
        })
    });
    assert_eq!(fingerprint(&norms), 0x318faac1bd87720);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn statistics_match_a_plain_loop(
        tensors in prop::collection::vec(prop::collection::vec(prop_oneof![200 => prop::num::f32::NORMAL | prop::num::f32::SUBNORMAL | prop::num::f32::ZERO, 1 => prop::num::f32::ANY], 0..100), 0..6),
        loss_scale in prop::sample::select(vec![1.0, 0.25, 1024.0]),
        cut in 0..6_usize,
    ) {
        let unscaled = |tensor: &Vec<f32>| tensor.iter().map(|x| f64::from(x / loss_scale as f32).abs()).collect::<Vec<_>>();
        let finite: Vec<f64> = tensors.iter().flat_map(unscaled).filter(|x| x.is_finite()).collect();
        let bad: Vec<_> = (0..tensors.len()).filter(|&i| unscaled(&tensors[i]).iter().any(|x| !x.is_finite())).map(|i| i.to_string()).collect();
        let norm = if bad.is_empty() { finite.iter().map(|x| x * x).sum::<f64>().sqrt() } else { f64::INFINITY };
        let close = |found: f64| found == norm || (found - norm).abs() <= 1e-12 * norm;

        let found = stats(loss_scale, &tensors);
        prop_assert!(close(found.norm()));
        prop_assert_eq!(found.max_abs(), finite.iter().copied().fold(0.0, f64::max));
        prop_assert_eq!(found.nonfinite(), bad);
        prop_assert_eq!(found.elements() as usize, tensors.concat().len());

        let reversed: Vec<_> = tensors.iter().rev().collect();
        prop_assert_eq!(stats(loss_scale, &reversed).to_summary(), found.to_summary());

        let (first, second) = tensors.split_at(cut.min(tensors.len()));
        let mut merged = stats(loss_scale, first);
        merged.merge(&GradStats::from_summary(&stats(loss_scale, second).to_summary()).unwrap());
        prop_assert!(close(merged.norm()));
        prop_assert_eq!(&merged.to_summary()[3..], &found.to_summary()[3..]);
    }

    #[test]
    fn every_true_summary_is_accepted(grad in prop::collection::vec(prop::num::f64::ANY, 0..4)) {
        let summary = stats(1.0, &[grad]).to_summary();
        prop_assert_eq!(GradStats::from_summary(&summary).unwrap().to_summary(), summary);
    }

    #[test]
    fn a_clipped_step_is_no_longer_than_the_limit(grad in prop::collection::vec(-1e30..1e30_f32, 1..50), limit in 1e-3..1e3) {
        let mut weight = vec![0.0_f32; grad.len()];
        step(&mut descent(Guard::new().max_norm(limit)), &mut weight, &grad).unwrap();
        prop_assert!((l2_norm(&weight).unwrap() / limit - 1.0).abs() < 1e-6);
    }
}
