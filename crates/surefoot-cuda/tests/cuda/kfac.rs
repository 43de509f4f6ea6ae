//! K-FAC through the CUDA device. Its inverse kernel rounds otherwise than the CPU's, so the bits
//! need only repeat.

use std::sync::Arc;

use surefoot::{Layer, Optimizer};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::Device;

use crate::kfac_cases::options;
use crate::model::{Number, observed, saved};
use crate::placed::{Placed, guarded};
use crate::stand_in::emulated;

/// A layer and its bias, a transposed layer, and a gain.
const SHAPES: &[&[usize]] = &[&[7, 2, 3], &[7], &[6, 6], &[33]];

fn new() -> Optimizer {
    let optimizer = guarded(options().kl_clip(Some(1e-4)).block_size(Some(4)));
    let optimizer = optimizer.with_layer(Layer::new("p0").bias("p1")).unwrap();
    optimizer.with_layer(Layer::new("p2").transposed(true)).unwrap()
}

/// The weights and the checkpoint after a few steps, of which one is skipped.
fn run<T: Number>(devices: &[&Arc<dyn Device>]) -> (Vec<f64>, Vec<u8>) {
    let (mut model, mut optimizer) = (Placed::<T>::new(devices, SHAPES), new());
    for step in 1..=5 {
        let mut grads = model.model.grads(step);
        if step == 2 {
            grads[1][0] = T::rounded(f64::NAN);
        }
        let report = model.step_with(&mut optimizer, &grads).unwrap();
        assert!(report.skipped() == (step == 2) && report.fallbacks() == 0);
        assert!(report.unobserved().is_empty());
    }
    (model.weights().concat().into_iter().map(T::value).collect(), saved(&optimizer))
}

#[test]
fn kfac_follows_the_cpu_and_repeats() {
    fn check<T: Number>(tolerance: f64) {
        let [first, second] = [false, true].map(|backwards| emulated(backwards).0);
        let (expected, found) = (run::<T>(&[cpu()]), run::<T>(&[first.device()]));
        assert!(found == run::<T>(&[second.device()]), "{}", T::DTYPE);
        // The clip is then summed over two devices.
        let mixed = run::<T>(&[first.device(), first.device(), cpu(), cpu()]);
        for weights in [found.0, mixed.0] {
            for (found, expected) in weights.iter().zip(&expected.0) {
                assert!((found - expected).abs() < tolerance, "{found} is not {expected}");
            }
        }
    }
    check::<f32>(3e-7);
    check::<f64>(1e-15);
}

#[test]
fn an_observation_that_is_not_finite_is_found_on_the_device() {
    let (cuda, mut optimizer) = (emulated(false).0, new());
    let mut model = Placed::<f32>::new(&[cuda.device()], SHAPES);
    model.model.show_layers(&mut optimizer, &[cuda.device()]);
    let spoilt = observed(1, [6, 6]).map(|values| vec![f32::INFINITY; values.len()]);
    let [inputs, grads] = spoilt.map(|values| crate::upload(cuda.device(), &[6, 6], &values));
    optimizer.observe("p2", inputs.tensor(), grads.tensor(), 6).unwrap();
    let report = model.step_as_observed(&mut optimizer, &model.model.grads(1)).unwrap();
    assert!(report.skipped() && report.nonfinite() == ["p2"]);
    assert!(model.weights() == model.model.weights);
}

#[test]
fn launches_and_read_backs_of_a_step_do_not_grow_with_the_layers() {
    // Not one layer, whose few numbers are all aligned alike and so need one kernel less.
    let [few, many] = [4, 12].map(|layers| {
        let ((cuda, gpu), kfac) = (emulated(false), options().kl_clip(Some(1e-4)));
        let mut optimizer = guarded(kfac.block_size(Some(4)));
        let mut model = Placed::<f32>::new(&[cuda.device()], &vec![&[6, 6][..]; layers]);
        model.model.show_layers(&mut optimizer, &[cuda.device()]);
        assert_eq!(gpu.get("downloaded_bytes"), 0, "an observation was read back");
        let step = || drop(model.step_as_observed(&mut optimizer, &model.model.grads(1)).unwrap());
        gpu.count(["launches", "blocking_downloads"], step)
    });
    // The gradients' statistics, those of the sums, the clip, and the blocks' statuses.
    assert_eq!((many, few[1]), (few, 4));
}
