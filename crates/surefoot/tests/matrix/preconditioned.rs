//! SOAP, Shampoo and Kron, and the blocking that they share.

use surefoot::engine::{Precision, Setup, slot_specs};
use surefoot::{Adam, Algorithm, Dtype, Grafting, Kron, Muon, Shampoo, Soap};
use surefoot_kernels::testing::uniform;

use crate::{Run, distance, singular_values, widened};

fn without_decay() -> [Algorithm; 4] {
    [
        Muon::new().weight_decay(0.0).into(),
        Soap::new().weight_decay(0.0).into(),
        Shampoo::new().into(),
        Kron::new().into(),
    ]
}

fn identity(n: usize) -> Vec<f32> {
    (0..n * n).map(|at| f32::from(at / n == at % n)).collect()
}

#[test]
fn a_gradient_of_all_ones_gives_bounded_steps_downhill() {
    for algorithm in without_decay() {
        let mut run = Run::<f32>::new(algorithm.clone(), &[8, 8]);
        (0..20).for_each(|_| _ = run.step(&[1.0; 64]));
        // SOAP's Adam brings the rounding in the null space to full size: up to 8 lr for an element.
        assert!(run.weight.iter().all(|w| w.abs() < 0.5), "{algorithm:?}: {:?}", run.weight);
        assert!(run.weight.iter().sum::<f32>() < 0.0 && run.fallbacks == 0, "{algorithm:?}");
    }
}

#[test]
fn a_zero_gradient_moves_nothing_and_spoils_nothing() {
    for algorithm in without_decay() {
        let mut run = Run::<f32>::new(algorithm.clone(), &[4, 4]);
        assert_eq!(run.step(&[0.0; 16]), [0.0; 16], "{algorithm:?}");
        let weight = run.step(&identity(4));
        assert!(weight.iter().all(|w| w.abs() < 0.01), "{algorithm:?}: {weight:?}");
        assert!(weight.iter().step_by(5).all(|&w| w < -1e-4), "{algorithm:?}: {weight:?}");
    }
}

#[test]
fn a_failed_root_keeps_the_last_good_one_and_is_counted() {
    // Without memory, a zero gradient leaves covariances that have no root.
    let shampoo = Shampoo::new().betas((0.0, 0.0)).precondition_warmup(2);
    let mut failing = Run::<f32>::new(shampoo.clone(), &[4, 4]);
    let mut steady = Run::<f32>::new(shampoo.precondition_warmup(0), &[4, 4]);
    for grad in [uniform(0, 16), vec![0.0; 16], uniform(1, 16)] {
        assert_eq!(failing.step(&grad), steady.step(&grad));
    }
    assert_eq!((failing.fallbacks, steady.fallbacks), (2, 0));
}

#[test]
fn a_gradient_of_nan_makes_no_refresh_fail() {
    let algorithms: [Algorithm; 3] =
        [Soap::new().precondition_frequency(1).into(), Shampoo::new().into(), Kron::new().into()];
    for algorithm in algorithms {
        let mut run = Run::<f32>::new(algorithm, &[4, 4]);
        run.step(&uniform(0, 16));
        assert!(run.step(&[f32::NAN; 16]).iter().all(|weight| weight.is_finite()));
        assert_eq!(run.fallbacks, 0);
    }
}

#[test]
fn a_huge_gradient_is_forgotten() {
    let algorithms: [Algorithm; 3] = [
        Soap::new().betas((0.1, 0.1)).into(),
        Shampoo::new().betas((0.1, 0.1)).into(),
        Kron::new().momentum(0.1).into(),
    ];
    for algorithm in algorithms {
        let mut run = Run::<f32>::new(algorithm.clone(), &[4, 4]);
        run.step(&uniform(0, 16));
        run.step(&[f32::MAX; 16]);
        (1..100).for_each(|step| _ = run.step(&uniform(step, 16)));
        (run.fallbacks, run.weight) = (0, vec![0.0; 16]);
        let size = run.on_noise(20, |grad| grad).iter().fold(0.0, |most, w| w.abs().max(most));
        assert!((1e-3..0.2).contains(&size), "{algorithm:?}: {size}");
    }
}

#[test]
fn soap_with_identity_bases_is_adam_from_its_second_step() {
    let soap = Soap::new()
        .lr(0.01)
        .betas((0.9, 0.99))
        .eps(0.0)
        .weight_decay(0.0)
        .precondition_frequency(3);
    let adam = || Run::<f64>::new(Adam::new().lr(0.01).betas((0.9, 0.99)).eps(0.0), &[5, 5]);
    let started = |soap: Soap| {
        let mut run = Run::<f64>::new(soap, &[5, 5]);
        assert_eq!(run.step(&widened(&identity(5))), [0.0; 25]);
        run
    };
    let unrotated = started(soap.clone().max_precondition_dim(1));
    assert!(
        distance(&unrotated.on_noise(20, |grad| grad), &adam().on_noise(20, |grad| grad)) < 1e-14
    );

    // Diagonal gradients keep the bases permutations, which each refresh sorts anew. Without an
    // `eps`, their rounding would move the other elements.
    let diagonal =
        |grad: Vec<f64>| grad.iter().zip(identity(5)).map(|(g, on)| g * f64::from(on)).collect();
    assert!(
        distance(&started(soap.eps(1e-9)).on_noise(20, diagonal), &adam().on_noise(20, diagonal))
            < 1e-5
    );
}

#[test]
fn shampoo_without_memory_orthogonalises() {
    let shampoo =
        Shampoo::new().lr(1.0).betas((0.0, 0.0)).grafting(Grafting::Sgd).matrix_eps(1e-12);
    for longest in [100, 6] {
        let run = Run::<f64>::new(shampoo.clone().max_precondition_dim(longest), &[6, 9]);
        let (least, most) = singular_values(&run.on_noise(1, |grad| grad), 6);
        assert!(most / least - 1.0 < 1e-9, "{least} to {most}");
    }
}

#[test]
fn the_scale_of_gradients_does_not_matter() {
    let algorithms: [Algorithm; 4] = [
        Muon::new().eps(0.0).into(),
        Soap::new().eps(0.0).into(),
        Shampoo::new().eps(0.0).matrix_eps(1e-3).into(),
        Kron::new().eps(0.0).into(),
    ];
    for algorithm in algorithms {
        let run = |scale: f32| {
            let scaled = |grad: Vec<f32>| grad.iter().map(|grad| grad * scale).collect();
            Run::new(algorithm.clone(), &[6, 6]).on_noise(12, scaled)
        };
        for scale in [1e-8, 1e-4, 1e12] {
            let error = distance(&run(scale), &widened(&run(1.0)));
            assert!(error < 1e-3, "{algorithm:?} at {scale}: {error}");
        }
    }
}

#[test]
fn kron_whitens_its_gradients() {
    const SAMPLES: usize = 4000;
    // Rows and columns at unlike scales, and correlated within pairs, so that blocks lose nothing.
    let coloured = |seed: usize| {
        let mut grad = uniform::<f32>(seed as u64, 24);
        (0..24).filter(|at| at % 2 == 1).for_each(|at| grad[at] = 0.3 * grad[at] + grad[at - 1]);
        (0..24)
            .filter(|at| at / 6 % 2 == 1)
            .for_each(|at| grad[at] = 0.2 * grad[at] - grad[at - 6]);
        (0..24).for_each(|at| grad[at] *= 1e-3 * (1 + at / 6) as f32 * (1 + at % 6) as f32);
        grad
    };
    let (least, most) =
        singular_values(&(0..SAMPLES).flat_map(coloured).collect::<Vec<_>>(), SAMPLES);
    assert!(most / least > 100.0);

    let kron = Kron::new().lr(1.0).momentum(0.0).precondition_lr(0.02).precondition_frequency(1);
    for block_size in [None, Some(4), Some(2)] {
        let mut run = Run::<f32>::new(kron.clone().block_size(block_size), &[4, 6]);
        let mut updates = Vec::new();
        for step in 0..2 * SAMPLES {
            run.weight.fill(0.0);
            updates.extend_from_slice(run.step(&coloured(step)));
        }
        let (least, most) = singular_values(&updates[24 * SAMPLES..], SAMPLES);
        let [least, most] = [least, most].map(|value| value / (SAMPLES as f64).sqrt());
        assert!(least > 0.75 && most < 1.25, "{block_size:?}: {least} to {most}");
    }
}

#[test]
fn merging_is_a_reshape() {
    let run = |shape: &[usize], merge_dims| {
        Run::<f32>::new(Shampoo::new().block_size(Some(12)).merge_dims(merge_dims), shape)
            .on_noise(3, |grad| grad)
    };
    assert_eq!(run(&[2, 2, 2, 3], true), run(&[2, 12], false));
    assert_eq!(run(&[4, 5, 1, 3, 3], true), run(&[4, 5, 9], false));
    assert_eq!(run(&[2, 3], true), run(&[2, 3], false));
}

#[test]
fn a_vector_can_be_preconditioned() {
    let mut run = Run::<f64>::new(Shampoo::new().precondition_1d(true), &[3]);
    let [x, y, z] = *run.step(&[1.0, 2.0, -4.0]) else { unreachable!() };
    // The gradient is its own covariance's eigenvector, whereas Adam would move each element alike.
    assert!((y / x - 2.0).abs() < 1e-9 && (z / x + 4.0).abs() < 1e-9);
}

#[test]
fn a_long_axis_does_not_square_the_state() {
    let factor_entries = |algorithm: Algorithm, shape: &[usize]| {
        let specs = slot_specs(Setup::new(&algorithm, Precision::default()), shape, Dtype::F32);
        specs.unwrap().last().unwrap().shape.iter().product::<usize>()
    };
    let table = [50_000, 768];
    assert_eq!(factor_entries(Soap::new().into(), &table), 768 * 768);
    assert_eq!(factor_entries(Shampoo::new().into(), &table), 768 * 768);
    assert_eq!(factor_entries(Kron::new().into(), &table), 50_000 + 768 * 768);
    assert_eq!(
        factor_entries(Shampoo::new().into(), &[2304, 768]),
        2 * 1024 * 1024 + 256 * 256 + 3 * 768 * 768
    );
    for algorithm in without_decay() {
        let weight = Run::<f32>::new(algorithm, &[50_000, 4]).on_noise(2, |grad| grad);
        assert!(weight.iter().all(|w| w.is_finite()) && weight[0] != 0.0);
    }
}
