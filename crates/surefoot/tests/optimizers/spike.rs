//! The guard's verdict on norms that are far above the recent ones.

use surefoot::{Guard, Optimizer, Param, Sgd, SkipReason, Spike};
use surefoot_kernels::testing::uniform;

use crate::model::{load, saved, step};

fn watching(spike: Spike) -> Optimizer {
    Optimizer::new(Sgd::new().lr(1.0)).unwrap().with_guard(Guard::new().spike(spike)).unwrap()
}

/// Norms within a quarter of 1.
fn usual(seed: u64, count: usize) -> Vec<f64> {
    uniform::<f64>(seed, count).into_iter().map(|it| 1.0 + 0.25 * it).collect()
}

/// The positions of the norms whose steps are skipped.
fn skips(optimizer: &mut Optimizer, norms: &[f64]) -> Vec<usize> {
    let mut is_skipped = |norm| step(optimizer, &mut [0.0_f64], &[norm]).unwrap().skipped();
    (0..norms.len()).filter(|&at| is_skipped(norms[at])).collect()
}

#[test]
fn a_large_spike_does_not_hide_the_next_even_across_a_checkpoint() {
    for (seed, scale) in (0..20).zip([1.0, 1e-20, 1e20].into_iter().cycle()) {
        let mut norms = usual(seed, 300);
        (norms[200], norms[210]) = (1e6, 20.0);
        norms.iter_mut().for_each(|it| *it *= scale);
        let mut steady = watching(Spike::Skip);
        assert_eq!(skips(&mut steady, &norms), [200, 210]);

        let [mut first, mut second] = [(); 2].map(|()| watching(Spike::Skip));
        assert_eq!(skips(&mut first, &norms[..205]), [200]);
        load(&mut second, &saved(&first)).unwrap();
        assert_eq!(skips(&mut second, &norms[205..]), [5]);
        assert!(saved(&second) == saved(&steady));
    }
}

#[test]
fn a_wild_start_does_not_let_a_spike_in() {
    assert_eq!(skips(&mut watching(Spike::Skip), &[5.0, 2.0, 60.0, 1e5, 9.0, 1e5]), [3, 5]);
}

#[test]
fn falling_norms_are_no_spikes() {
    for seed in 0..20 {
        let falling = usual(seed, 1500).into_iter().zip(0..).map(|(it, t)| it * 0.998_f64.powi(t));
        assert_eq!(skips(&mut watching(Spike::Skip), &Vec::from_iter(falling)), [0; 0]);
    }
}

#[test]
fn a_lasting_rise_is_accepted_and_then_guarded() {
    let mut norms = usual(1, 500);
    norms[200..].iter_mut().for_each(|it| *it *= 30.0);
    norms[400] *= 20.0;
    assert_eq!(skips(&mut watching(Spike::Skip), &norms), Vec::from_iter((200..216).chain([400])));
}

#[test]
fn accepting_a_rise_does_not_let_a_far_greater_one_in() {
    let norms = [&[1.0; 100][..], &[5.0; 16], &[1e9, 5.0, 5.0, 5.0, 1e4]].concat();
    assert_eq!(skips(&mut watching(Spike::Skip), &norms), Vec::from_iter((100..117).chain([120])));
}

#[test]
fn a_step_of_zeros_or_of_nans_leaves_the_history_alone() {
    let mut norms = usual(2, 200);
    (norms[100], norms[110], norms[120]) = (0.0, f64::NAN, 20.0);
    assert_eq!(skips(&mut watching(Spike::Skip), &norms), [110, 120]);
}

#[test]
fn a_spike_is_clipped_to_the_usual_norm() {
    let (mut optimizer, mut weight) = (watching(Spike::Clip), [0.0_f64]);
    skips(&mut optimizer, &usual(3, 100));
    let report = step(&mut optimizer, &mut weight, &[1e6]).unwrap();
    assert_eq!((report.skip_reason(), report.spikes()), (None, vec!["w"]));
    assert!((weight[0] + 1.0).abs() < 0.1, "{weight:?}");
}

#[test]
fn the_report_names_the_tensors_that_made_it() {
    let mut optimizer = watching(Spike::Skip);
    let mut step = |grads: [f64; 3]| {
        let (mut weights, grads) = ([[0.0_f64]; 3], grads.map(|it| [it]));
        let each = ["a", "b", "c"].into_iter().zip(&mut weights).zip(&grads);
        optimizer.step(each.map(|((name, w), g)| Param::new(name, &[1], w, g))).unwrap()
    };
    (0..100).for_each(|_| assert!(step([1.0; 3]).spikes().is_empty()));
    let report = step([50.0, 1.0, -70.0]);
    assert_eq!((report.skip_reason(), report.spikes()), (Some(SkipReason::Spike), vec!["c", "a"]));
    assert_eq!(Vec::from_iter(report.grad_norms()), [("a", 50.0), ("b", 1.0), ("c", 70.0)]);
    assert_eq!(step([1.0, f64::NAN, 1.0]).skip_reason(), Some(SkipReason::NonFinite));
}
