//! The device that a PyTorch tensor is on.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::Device;

/// The devices of one call.
#[derive(Default)]
pub struct Devices {}

impl Devices {
    /// `None` for a kind of device that Surefoot does not support.
    pub fn of(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<&'static Arc<dyn Device>>> {
        Ok(tensor.getattr(intern!(tensor.py(), "is_cpu"))?.is_truthy()?.then(cpu))
    }
}
