//! The CUDA device without a GPU: all of this crate, on the stand-ins in `../stand_ins`.
//!
//! Every kernel that any test launches is compiled by the real NVRTC, and must not spill.
//! `scripts/test cuda cuda-driver` runs this.

mod driver;
mod kernels;
mod kfac;
mod lbfgs;
mod optimizers;
mod placed;
mod stand_in;

// The table of optimizers that the CPU's suite goes through.
#[allow(dead_code)]
#[path = "../../../surefoot/tests/optimizers/cases.rs"]
mod cases;
#[path = "../../../surefoot/tests/optimizers/kfac_cases.rs"]
mod kfac_cases;
#[path = "../../../surefoot/tests/optimizers/matrix_cases.rs"]
mod matrix_cases;
#[allow(dead_code)]
#[path = "../../../surefoot/tests/optimizers/model.rs"]
mod model;
#[path = "../../../surefoot/tests/optimizers/references.rs"]
mod references;

use std::sync::Arc;

use surefoot::Element;
use surefoot_kernels::device::Device;
use surefoot_kernels::tensor::Buffer;

use model::upload;

fn download<T: Element>(buffer: &Buffer) -> Vec<T> {
    let mut values = vec![T::zeroed(); buffer.tensor().shape().iter().product()];
    buffer.tensor().download(0, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

/// Asserts that the CPU and the emulated GPU, in both orders of its threads, give one result.
fn same_on_every_device<R: PartialEq>(
    what: impl std::fmt::Debug,
    compute: impl Fn(&Arc<dyn Device>) -> R,
) {
    let expected = compute(surefoot_kernels::cpu::cpu());
    for backwards in [false, true] {
        assert!(
            compute(stand_in::emulated(backwards).0.device()) == expected,
            "{what:?}, backwards: {backwards}"
        );
    }
}
