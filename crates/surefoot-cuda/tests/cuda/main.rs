//! The CUDA device without a GPU: its real kernels, launches and arguments, run by an emulator.
//!
//! Every kernel that any test launches is also compiled by NVRTC for sm_80 and sm_90, and must not
//! spill. `scripts/test cuda` runs this.

mod compile;
mod emulator;
mod kernels;
mod kfac;
mod lbfgs;
mod optimizers;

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
            compute(emulator::emulated(backwards).0.device()) == expected,
            "{what:?}, backwards: {backwards}"
        );
    }
}
