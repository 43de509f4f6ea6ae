//! The device that a PyTorch tensor is on: the CPU, or the current stream of a GPU.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use surefoot_cuda::Cuda;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::{Device, DeviceId};

use crate::error::raise;

/// The GPUs that one call has met, by ordinal. The next call may find other streams current.
#[derive(Default)]
pub struct Devices(Vec<(usize, &'static Cuda)>);

impl Devices {
    pub fn get(&mut self, py: Python<'_>, place: DeviceId) -> PyResult<&'static Arc<dyn Device>> {
        let DeviceId::Cuda(ordinal) = place else { return Ok(cpu()) };
        if let Some((_, gpu)) = self.0.iter().find(|(known, _)| *known == ordinal) {
            return Ok(gpu.device());
        }
        let (stream, tf32) = glue(py)?.call_method1("current", (ordinal,))?.extract()?;
        let gpu = on_stream(ordinal, stream).map_err(raise)?;
        gpu.allow_tf32(tf32);
        self.0.push((ordinal, gpu));
        Ok(gpu.device())
    }
}

/// The module that asks PyTorch about CUDA. Its first use also says where the libraries are.
fn glue(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static GLUE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || {
        let module = py.import("surefoot.torch._cuda")?;
        let folders: Vec<PathBuf> = module.call_method0("library_folders")?.extract()?;
        folders.into_iter().for_each(surefoot_cuda::add_library_folder);
        PyResult::Ok(module.unbind())
    };
    Ok(GLUE.get_or_try_init(py, import)?.bind(py))
}

/// Kept for good, with its compiled kernels. PyTorch has a small, fixed pool of streams.
fn on_stream(ordinal: usize, stream: usize) -> surefoot::Result<&'static Cuda> {
    static KNOWN: Mutex<BTreeMap<(usize, usize), &Cuda>> = Mutex::new(BTreeMap::new());
    let mut known = surefoot_kernels::pool::lock(&KNOWN);
    if let Some(gpu) = known.get(&(ordinal, stream)) {
        return Ok(gpu);
    }
    // SAFETY: PyTorch's streams belong to the primary context, and it never destroys them.
    let gpu = unsafe { Cuda::new(ordinal, stream) }?;
    Ok(known.entry((ordinal, stream)).or_insert(Box::leak(Box::new(gpu))))
}
