//! Gradients that list only some rows.

use surefoot::*;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::testing::same_on_every_path;

use crate::cases::all;
use crate::model::{Number, run_sparse, saved};

const SHAPES: [[usize; 2]; 5] = [[1, 3], [40, 1], [9, 7], [12, 1100], [3000, 64]];

fn clipped(algorithm: &Algorithm) -> Optimizer {
    Optimizer::new(algorithm.clone()).unwrap().with_guard(Guard::new().max_norm(3.0)).unwrap()
}

fn outcome<T: Number>(
    mut optimizer: Optimizer,
    shape: [usize; 2],
    is_densified: bool,
) -> [Vec<u8>; 2] {
    [run_sparse::<T>(&mut optimizer, cpu(), shape, is_densified), saved(&optimizer)]
}

#[test]
fn a_sparse_gradient_is_its_dense_form_to_all_but_sparse_adam() {
    let by_rows = [Sgd::new().into(), Adagrad::new().initial_accumulator_value(0.5).into()];
    let others = all().into_iter().map(|case| (case.algorithm, &SHAPES[2..3]));
    for (algorithm, shapes) in by_rows.map(|it| (it, &SHAPES[..])).into_iter().chain(others) {
        for &shape in shapes.iter().filter(|_| !["sparse_adam", "kfac"].contains(&algorithm.name()))
        {
            let [sparse, dense] = [false, true].map(|is_densified| {
                let master = clipped(&algorithm).with_rounding(Rounding::Master);
                // A row gets its master copy when it is first updated, so the states differ.
                let [narrow, _] = outcome::<bf16>(master, shape, is_densified);
                let single = outcome::<f32>(clipped(&algorithm), shape, is_densified);
                (narrow, single, outcome::<f64>(clipped(&algorithm), shape, is_densified))
            });
            assert!(sparse == dense, "{algorithm:?} on {shape:?}");
        }
    }
}

#[test]
fn sparse_steps_have_the_same_bits_on_every_path() {
    let narrow = || clipped(&SparseAdam::new().into()).with_state_dtype(Dtype::Bf16).unwrap();
    same_on_every_path("sparse", || SHAPES.map(|shape| outcome::<bf16>(narrow(), shape, false)));
}

#[test]
fn sparse_adam_leaves_other_rows_alone() {
    let (mut optimizer, mut table) =
        (Optimizer::new(SparseAdam::new().lr(1.0)).unwrap(), [0.0_f32; 3]);
    let mut step = |rows: &[usize], values: &[f32]| {
        let grad = SparseGrad::new(rows, &Tensor::from_slice(&[values.len()], values)?)?;
        optimizer.step([Param::without_grad("t", &[3], &mut table).with_sparse_grad(&grad)])?;
        Ok::<_, Error>(table)
    };
    let [first, ..] = step(&[0], &[2.0]).unwrap();
    assert!((first + 1.0).abs() < 1e-6);
    assert_eq!(step(&[], &[]).unwrap(), [first, 0.0, 0.0]);
    assert_eq!(step(&[2], &[2.0]).unwrap()[..2], [first, 0.0]);
    for (rows, values) in [(&[3][..], &[1.0][..]), (&[usize::MAX], &[1.0]), (&[0, 1], &[1.0])] {
        assert_eq!(step(rows, values).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
