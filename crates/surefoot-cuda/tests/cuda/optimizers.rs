//! Whole steps through the CUDA device.

use surefoot::*;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::layout::Layout;
use surefoot_kernels::region::Region;

use crate::cases::{Case, all};
use crate::model::{BLOCK_SHAPES, Model, Number, lean, run_sparse, saved};
use crate::placed::{Placed, assert_follows, guarded};
use crate::stand_in::emulated;
use crate::{download, same_on_every_device, upload};

/// All but K-FAC, which has tests of its own.
fn cases() -> impl Iterator<Item = Case> {
    all().into_iter().filter(|case| case.algorithm.name() != "kfac")
}

/// These round otherwise on a GPU: in cuSOLVER, or in half width.
fn is_matrix_method(algorithm: &Algorithm) -> bool {
    ["muon", "normuon", "soap_muon", "soap", "shampoo", "kron", "stiefel"]
        .contains(&algorithm.name())
}

/// Reports, weights and checkpoint must all be the CPU's, bit for bit. A matrix method must come
/// close, and repeat its own bits in either order of threads.
fn matches_the_cpu<T: Number>(shapes: &[&[usize]], steps: u64, new: impl Fn() -> Optimizer) {
    let [(on_cpu, expected), (on_gpu, forwards), (_, backwards)] =
        [cpu(), emulated(false).0.device(), emulated(true).0.device()].map(|device| {
            let (mut model, mut optimizer) = (Placed::<T>::new(&[device], shapes), new());
            let reports =
                Vec::from_iter((1..=steps).map(|step| model.step(&mut optimizer, step).unwrap()));
            let results = (reports, model.weights(), saved(&optimizer));
            (model, results)
        });
    let algorithm = new().algorithm(0).unwrap().clone();
    assert!(forwards == backwards && forwards.0 == expected.0, "{}, {algorithm:?}", T::DTYPE);
    assert!(is_matrix_method(&algorithm) || forwards == expected, "{}, {algorithm:?}", T::DTYPE);
    let share = match T::DTYPE {
        Dtype::F64 => 1e-9,
        Dtype::F32 => {
            if algorithm.name().contains("muon") {
                2e-2
            } else {
                1e-3
            }
        }
        // A weight may round to its neighbour, which is about as far as a step takes it.
        _ => 0.5,
    };
    assert_follows(&on_gpu, &on_cpu, share, algorithm);
}

#[test]
fn muon_in_full_width_has_the_bits_of_the_cpu() {
    same_on_every_device("Muon", |device| {
        let mut model = Placed::<f32>::new(&[device], &[&[9, 5], &[9, 5], &[4, 11], &[3]]);
        model.step(&mut guarded(Muon::new().ns_half(false)), 1).unwrap();
        model.weights()
    });
}

#[test]
fn every_optimizer_matches_the_cpu_in_f32_and_f64() {
    for case in cases() {
        matches_the_cpu::<f32>(case.shapes, 7, || guarded(case.algorithm.clone()));
        matches_the_cpu::<f64>(case.shapes, 7, || guarded(case.algorithm.clone()));
    }
}

#[test]
fn an_average_and_a_monitor_match_the_cpu() {
    let algorithms: [Algorithm; 2] =
        [AdamW::new().average(0.9).into(), Muon::new().ns_half(false).average(0.9).into()];
    for algorithm in algorithms {
        let [expected, found] = [cpu(), emulated(true).0.device()].map(|device| {
            let mut model = Placed::<bf16>::new(&[device], &[&[9, 5], &[130]]);
            let mut optimizer = guarded(algorithm.clone());
            optimizer.set_monitoring(true);
            let [_, report] = [1, 2].map(|step| model.step(&mut optimizer, step).unwrap());
            let norms = report
                .monitored()
                .iter()
                .flat_map(|it| [it.grad_norm, it.weight_norm, it.update_norm]);
            (Vec::from_iter(norms), saved(&optimizer), model.weights())
        });
        assert!(found.1 == expected.1 && found.2 == expected.2 && found.0.len() == 6);
        assert!(found.0.iter().zip(expected.0).all(|(a, b)| (a / b - 1.0).abs() < 1e-6));
    }
}

#[test]
fn every_optimizer_matches_the_cpu_in_halves() {
    // By turns, since a codec's code is the same under every method.
    for (index, case) in cases().enumerate() {
        let new = || guarded(case.algorithm.clone());
        if index % 2 == 0 {
            matches_the_cpu::<bf16>(case.shapes, 4, || {
                new().with_state_dtype(Dtype::Bf16).unwrap()
            });
        } else {
            matches_the_cpu::<f16>(case.shapes, 4, || new().with_rounding(Rounding::Master));
        }
    }
}

#[test]
fn eight_bit_state_and_split_weights_match_the_cpu() {
    for case in cases() {
        matches_the_cpu::<bf16>(case.shapes, 3, || lean(guarded(case.algorithm.clone())));
    }
    matches_the_cpu::<f16>(BLOCK_SHAPES, 2, || lean(guarded(AdamW::new())));
    matches_the_cpu::<f32>(BLOCK_SHAPES, 2, || lean(guarded(Lamb::new())));
}

#[test]
fn sparse_gradients_match_the_cpu() {
    for shape in [[40, 1], [9, 7], [600, 64], [9, 300]] {
        same_on_every_device(shape, |device| {
            let narrow = &mut guarded(Adagrad::new()).with_state_dtype(Dtype::Bf16).unwrap();
            [
                run_sparse::<f32>(&mut guarded(SparseAdam::new()), device, shape, false),
                run_sparse::<f32>(&mut guarded(AdamW::new()), device, shape, false),
                run_sparse::<f32>(&mut lean(guarded(SparseAdam::new())), device, shape, false),
                run_sparse::<bf16>(narrow, device, shape, false),
            ]
        });
    }
}

#[test]
fn bad_elements_are_zeroed_or_clamped_and_reported_as_on_the_cpu() {
    for case in cases() {
        same_on_every_device(&case.algorithm, |device| {
            let mut model = Placed::<f32>::new(&[device], case.shapes);
            let mut optimizer = Optimizer::new(case.algorithm.clone()).unwrap();
            let reports = [f32::NAN, 1e30, f32::NEG_INFINITY].map(|value| {
                let mut grads = model.model.grads(1);
                grads[1.min(case.shapes.len() - 1)][0] = value;
                let report = model.step_with(&mut optimizer, &grads).unwrap();
                assert_eq!(report.nonfinite().len(), usize::from(!value.is_finite()));
                // Not the warning, which comes with the first step after the GPU has caught up.
                (report.nonfinite().to_vec(), report.fallbacks())
            });
            assert!(model.weights().concat().iter().all(|it| it.is_finite()));
            let is_exact = !is_matrix_method(&case.algorithm);
            (reports, is_exact.then(|| (model.weights(), saved(&optimizer))))
        });
    }
}

#[test]
fn awkward_sizes_match_the_cpu() {
    let shapes: &[&[usize]] = &[&[1], &[0], &[1023], &[2, 3, 5, 7], &[16385], &[131, 521], &[3, 0]];
    for algorithm in [
        Algorithm::from(AdamW::new()),
        Lamb::new().into(),
        Mars::new().into(),
        Adafactor::new().into(),
    ] {
        matches_the_cpu::<f32>(shapes, 2, || guarded(algorithm.clone()));
        matches_the_cpu::<f64>(shapes, 2, || guarded(algorithm.clone()));
        matches_the_cpu::<bf16>(shapes, 2, || {
            guarded(algorithm.clone()).with_state_dtype(Dtype::Bf16).unwrap()
        });
    }
}

#[test]
fn odd_layouts_match_the_cpu() {
    fn check<T: Number>(rounding: Rounding) {
        // An offset and strides, for a 37 x 19 matrix.
        let (dense, shifted, transposed, gapped, repeated) =
            ((0, [19, 1]), (1, [19, 1]), (0, [1, 37]), (3, [38, 2]), (0, [0, 1]));
        for layouts in [[dense, shifted], [transposed, transposed], [gapped, repeated]] {
            same_on_every_device(layouts, |device| {
                let model = Model::<T>::new(&[&[1500]]);
                let buffers = [&model.weights[0], &model.grads(1)[0]]
                    .map(|values| upload(device, &[1500], values));
                let mut optimizer = guarded(AdamW::new().lr(0.01)).with_rounding(rounding);
                if rounding == Rounding::Split {
                    optimizer = lean(optimizer);
                }
                for _ in 0..2 {
                    let [weight, grad] = [0, 1].map(|index| {
                        let (offset, strides) = layouts[index];
                        let address =
                            buffers[index].tensor().region().address + offset * size_of::<T>();
                        let region = Region {
                            address,
                            dtype: T::DTYPE,
                            layout: Layout::strided(&[37, 19], &strides).unwrap(),
                        };
                        // SAFETY: the elements lie in the buffer, which nothing else uses meanwhile.
                        unsafe { Tensor::from_raw(device, region, index == 0) }.unwrap()
                    });
                    optimizer.step([Param::from_tensors("w", weight, Some(grad))]).unwrap();
                }
                (download::<T>(&buffers[0]), saved(&optimizer))
            });
        }
    }
    check::<f32>(Rounding::Nearest);
    check::<f16>(Rounding::Stochastic);
    check::<bf16>(Rounding::Master);
    check::<bf16>(Rounding::Split);
}
