use surefoot::Stiefel;
use surefoot_kernels::testing::uniform;

use crate::{Run, singular_values};

#[test]
fn weights_stay_orthonormal() {
    for shape in [&[40, 7][..], &[7, 40], &[9, 9], &[4, 2, 3, 3]] {
        let run = Run::<f32>::new(Stiefel::new().lr(0.3).momentum(0.9), shape);
        let (least, most) = singular_values(&run.on_noise(300, |grad| grad), shape[0]);
        assert!(1.0 - least < 1e-6 && most - 1.0 < 1e-6, "{shape:?}: {least} to {most}");
    }
}

#[test]
fn each_matrix_of_a_stack_is_orthonormal() {
    let weight = Run::<f64>::new(Stiefel::new().stack_axes(1), &[3, 5, 2]).on_noise(5, |grad| grad);
    for (least, most) in weight.chunks(10).map(|matrix| singular_values(matrix, 5)) {
        assert!(1.0 - least < 1e-14 && most - 1.0 < 1e-14);
    }
}

/// Maximising the trace of `W' D W` ends on the axes where the diagonal `D` is largest.
#[test]
fn finds_the_leading_subspace() {
    let mut run = Run::<f64>::new(Stiefel::new().lr(0.1).momentum(0.5).maximize(true), &[6, 2]);
    run.weight = uniform(0, 12);
    for _ in 0..300 {
        let grad: Vec<f64> =
            run.weight.iter().enumerate().map(|(at, w)| (at / 2) as f64 * w).collect();
        run.step(&grad);
    }
    assert!(run.weight[..8].iter().all(|w| w.abs() < 1e-9), "{:?}", run.weight);
}

#[test]
fn a_failed_retraction_keeps_the_weight() {
    // The step overflows.
    let mut run = Run::<f32>::new(Stiefel::new().lr(1e30), &[3, 2]);
    let before = run.step(&[0.0; 6]).to_vec();
    assert_eq!(run.step(&[1e18; 6]), before);
    assert_eq!(run.fallbacks, 1);
}
