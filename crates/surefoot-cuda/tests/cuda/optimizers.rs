//! Whole steps through the CUDA device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use surefoot::*;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::Device;
use surefoot_kernels::layout::Layout;
use surefoot_kernels::region::Region;
use surefoot_kernels::tensor::Buffer;

use crate::cases::{Case, all};
use crate::emulator::emulated;
use crate::model::{BLOCK_SHAPES, Model, Number, lean, load, run_sparse, saved};
use crate::{download, same_on_every_device, upload};

/// A model whose tensors take turns among some devices.
pub struct Placed<T> {
    pub model: Model<T>,
    weights: Vec<Buffer>,
}

impl<T: Number> Placed<T> {
    pub fn new(devices: &[&Arc<dyn Device>], shapes: &[&[usize]]) -> Self {
        let model = Model::<T>::new(shapes);
        let tensors = shapes.iter().zip(&model.weights).zip(devices.iter().cycle());
        Self {
            weights: tensors
                .map(|((shape, weight), device)| upload(device, shape, weight))
                .collect(),
            model,
        }
    }

    pub fn step_with(&mut self, optimizer: &mut Optimizer, grads: &[Vec<T>]) -> Result<Report> {
        let devices: Vec<_> = self.weights.iter().map(|weight| weight.tensor().device()).collect();
        self.model.show_layers(optimizer, &devices);
        self.step_as_observed(optimizer, grads)
    }

    pub fn step_as_observed(
        &mut self,
        optimizer: &mut Optimizer,
        grads: &[Vec<T>],
    ) -> Result<Report> {
        let place = |(weight, grad): (&Buffer, &Vec<T>)| {
            upload(weight.tensor().device(), weight.tensor().shape(), grad)
        };
        let grads: Vec<_> = self.weights.iter().zip(grads).map(place).collect();
        let tensors = self.weights.iter_mut().zip(&grads).enumerate();
        optimizer.step(tensors.map(|(index, (weight, grad))| {
            Param::from_tensors(format!("p{index}"), weight.tensor_mut(), Some(grad.tensor()))
        }))
    }

    fn step(&mut self, optimizer: &mut Optimizer, step: u64) -> Result<Report> {
        self.step_with(optimizer, &self.model.grads(step))
    }

    pub fn weights(&self) -> Vec<Vec<T>> {
        self.weights.iter().map(download).collect()
    }
}

pub fn guarded(algorithm: impl Into<Algorithm>) -> Optimizer {
    Optimizer::new(algorithm)
        .unwrap()
        .with_guard(Guard::new().max_norm(3.0).loss_scale(2.0))
        .unwrap()
}

/// All but K-FAC, which has tests of its own.
fn exact_cases() -> impl Iterator<Item = Case> {
    all().into_iter().filter(|case| case.algorithm.name() != "kfac")
}

/// Reports, weights and checkpoint must all be the CPU's, bit for bit.
fn matches_the_cpu<T: Number>(shapes: &[&[usize]], steps: u64, new: impl Fn() -> Optimizer) {
    same_on_every_device((T::DTYPE, new()), |device| {
        let (mut model, mut optimizer) = (Placed::<T>::new(&[device], shapes), new());
        let reports: Vec<_> =
            (1..=steps).map(|step| model.step(&mut optimizer, step).unwrap()).collect();
        (reports, model.weights(), saved(&optimizer))
    });
}

#[test]
fn every_optimizer_matches_the_cpu_in_f32_and_f64() {
    for case in exact_cases() {
        matches_the_cpu::<f32>(case.shapes, 7, || guarded(case.algorithm.clone()));
        matches_the_cpu::<f64>(case.shapes, 7, || guarded(case.algorithm.clone()));
    }
}

#[test]
fn every_optimizer_matches_the_cpu_in_halves() {
    for case in exact_cases() {
        matches_the_cpu::<bf16>(case.shapes, 4, || {
            guarded(case.algorithm.clone()).with_state_dtype(Dtype::Bf16).unwrap()
        });
        matches_the_cpu::<f16>(case.shapes, 4, || {
            guarded(case.algorithm.clone()).with_rounding(Rounding::Master)
        });
    }
}

#[test]
fn eight_bit_state_and_split_weights_match_the_cpu() {
    for case in exact_cases() {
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
    for case in exact_cases() {
        same_on_every_device(&case.algorithm, |device| {
            let mut model = Placed::<f32>::new(&[device], case.shapes);
            let mut optimizer = Optimizer::new(case.algorithm.clone()).unwrap();
            let reports = [f32::NAN, 1e30, f32::NEG_INFINITY].map(|value| {
                let mut grads = model.model.grads(1);
                grads[1][0] = value;
                let report = model.step_with(&mut optimizer, &grads).unwrap();
                assert_eq!(report.nonfinite().len(), usize::from(!value.is_finite()));
                report
            });
            (reports, model.weights(), saved(&optimizer))
        });
    }
}

#[test]
fn an_unguarded_step_waits_only_when_the_hundredth_bad_one_may_have_come() {
    let (gpu, emulator) = emulated(false);
    let mut model = Placed::<f32>::new(&[gpu.device()], &[&[5]]);
    let (mut optimizer, bad) = (Optimizer::new(AdamW::new()).unwrap(), [vec![f32::NAN; 5]]);
    emulator.is_behind.store(true, Relaxed);
    let downloads = emulator.downloads.load(Relaxed);
    (0..100).for_each(|_| drop(model.step_with(&mut optimizer, &bad).unwrap()));
    assert_eq!((emulator.waits.load(Relaxed), emulator.downloads.load(Relaxed)), (0, downloads));
    let error = model.step_with(&mut optimizer, &bad).unwrap_err();
    assert_eq!((error.kind(), error.parameter()), (ErrorKind::NonFinite, Some("p0")));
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

#[test]
fn launches_and_read_backs_do_not_grow_with_the_model() {
    let plain = |algorithm: Algorithm| Optimizer::new(algorithm).unwrap();
    let table: [(&dyn Fn() -> Optimizer, usize, usize); 5] = [
        (&|| plain(AdamW::new().into()), 1, 0),
        (&|| guarded(AdamW::new()), 3, 1),
        (&|| plain(Lamb::new().into()), 4, 0),
        (&|| plain(Mars::new().into()), 4, 0),
        (&|| plain(Adafactor::new().into()), 14, 0),
    ];
    for (new, launches, read_backs) in table {
        for tensors in [1, 40] {
            let (cuda, gpu) = emulated(false);
            let mut optimizer = new().with_schedule(Schedule::exponential(0.9).unwrap());
            // The first takes several blocks of threads, whose sums need a launch to merge them.
            let mut shapes = vec![&[6, 8][..]; tensors];
            shapes[0] = &[129, 128];
            let mut model = Placed::<f32>::new(&[cuda.device()], &shapes);
            model.step(&mut optimizer, 1).unwrap();
            let counts = || {
                [&gpu.launches, &gpu.downloads, &gpu.compilations]
                    .map(|count| count.swap(0, Relaxed))
            };
            counts();
            model.step(&mut optimizer, 2).unwrap();
            let name = optimizer.algorithm(0).unwrap().name();
            assert_eq!(counts(), [launches, read_backs, 0], "{tensors} tensors, {name}");
        }
    }
}

const SHAPES: &[&[usize]] = &[&[7, 5], &[33], &[2, 3, 4], &[9]];

#[test]
fn devices_share_an_optimizer_a_guard_and_a_checkpoint() {
    let (first, second) = (emulated(false).0, surefoot_cuda::Cuda::over(1, emulated(true).1));
    let (mut expected, mut on_cpu) = (Model::<f32>::new(SHAPES), guarded(AdamW::new()));
    let (mut model, mut optimizer) = (
        Placed::<f32>::new(&[first.device(), cpu(), second.device()], SHAPES),
        guarded(AdamW::new()),
    );
    for step in 1..=6 {
        let mut grads = expected.grads(step);
        if step == 2 {
            grads[2][5] = f32::NAN;
        }
        // Once into state that is already on the devices, and once into a new optimizer.
        if step == 5 {
            optimizer = guarded(AdamW::new());
        }
        if step >= 4 {
            load(&mut optimizer, &saved(&on_cpu)).unwrap();
        }
        assert_eq!(model.step_with(&mut optimizer, &grads), on_cpu.step(expected.params(&grads)));
        assert!(model.weights() == expected.weights && saved(&optimizer) == saved(&on_cpu));
    }
    assert_eq!(optimizer.skipped_steps(), 1);
}

#[test]
fn a_failure_before_the_first_write_changes_nothing() {
    let (cuda, gpu) = emulated(false);
    let mut model = Placed::<f32>::new(&[cpu(), cuda.device()], SHAPES);
    for (fault, mut optimizer) in [
        (&gpu.fail_to_compile, Optimizer::new(AdamW::new()).unwrap()),
        (&gpu.garble_downloads, guarded(AdamW::new())),
    ] {
        let before = (model.weights(), saved(&optimizer));
        fault.store(true, Relaxed);
        assert_eq!(model.step(&mut optimizer, 1).unwrap_err().kind(), ErrorKind::Device);
        fault.store(false, Relaxed);
        assert!((model.weights(), saved(&optimizer)) == before);
        model.step(&mut optimizer, 1).unwrap();
    }
    drop((model, cuda));
    assert_eq!(gpu.live_allocations(), 0);
}

#[test]
fn a_failed_launch_stops_the_run_until_a_checkpoint_is_loaded() {
    let (cuda, gpu) = emulated(false);
    let (mut model, mut optimizer) =
        (Placed::<f32>::new(&[cuda.device()], SHAPES), Optimizer::new(AdamW::new()).unwrap());
    model.step(&mut optimizer, 1).unwrap();
    let checkpoint = saved(&optimizer);

    gpu.fail_to_launch.store(true, Relaxed);
    assert_eq!(model.step(&mut optimizer, 2).unwrap_err().kind(), ErrorKind::Device);
    gpu.fail_to_launch.store(false, Relaxed);
    assert_eq!(model.step(&mut optimizer, 2).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(optimizer.save("never written").unwrap_err().kind(), ErrorKind::Interrupted);

    load(&mut optimizer, &checkpoint).unwrap();
    model.step(&mut optimizer, 2).unwrap();
}

#[test]
fn a_gpu_that_is_not_there_is_an_error_that_says_what_to_do() {
    // SAFETY: 0 is the default stream.
    let error = unsafe { surefoot_cuda::Cuda::new(surefoot_cuda::device_count(), 0) }.unwrap_err();
    let advice = ["install NVIDIA's GPU driver", "nvidia-smi", "there is no GPU"];
    assert!(
        error.kind() == ErrorKind::Device
            && advice.iter().any(|text| error.to_string().contains(text)),
        "{error}"
    );
}
