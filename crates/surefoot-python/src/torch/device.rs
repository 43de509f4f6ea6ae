//! The device that a PyTorch tensor is on: the CPU, or the current stream of a GPU.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use surefoot_cuda::{Allocator, Cuda};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::{Device, DeviceId};
use surefoot_kernels::error;
use surefoot_kernels::pool::lock;

use crate::error::{OutOfMemoryError, raise};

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

/// The module that asks PyTorch about CUDA. Its first use also says which libraries to take.
fn glue(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static GLUE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || {
        let module = py.import("surefoot.torch._cuda")?;
        surefoot_cuda::prefer_cuda_version(module.call_method0("major_version")?.extract()?);
        let folders: Vec<PathBuf> = module.call_method0("library_folders")?.extract()?;
        folders.into_iter().for_each(surefoot_cuda::add_library_folder);
        PyResult::Ok(module.unbind())
    };
    Ok(GLUE.get_or_try_init(py, import)?.bind(py))
}

/// Kept for good, with its compiled kernels. PyTorch has a small, fixed pool of streams.
fn on_stream(ordinal: usize, stream: usize) -> surefoot::Result<&'static Cuda> {
    static KNOWN: Mutex<BTreeMap<(usize, usize), &Cuda>> = Mutex::new(BTreeMap::new());
    let mut known = lock(&KNOWN);
    if let Some(gpu) = known.get(&(ordinal, stream)) {
        return Ok(gpu);
    }
    // SAFETY: PyTorch's streams belong to the primary context, and it never destroys them.
    let gpu = unsafe {
        Cuda::with_allocator(ordinal, stream, TorchAllocator { ordinal, tensors: Mutex::default() })
    }?;
    Ok(known.entry((ordinal, stream)).or_insert(Box::leak(Box::new(gpu))))
}

/// Takes memory from PyTorch's cache, which may hold all that the GPU has. It is used only while its
/// stream is current, since that is how the stream was chosen.
struct TorchAllocator {
    ordinal: usize,
    /// By address.
    tensors: Mutex<BTreeMap<usize, Py<PyAny>>>,
}

// SAFETY: PyTorch aligns to 512 bytes, and hands a freed block only to later work on its stream.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, bytes: usize) -> surefoot::Result<usize> {
        // These are all C functions, so no signal's handler runs in the middle of a step.
        let empty = |py: Python<'_>| {
            let (torch, keywords) = (py.import("torch")?, PyDict::new(py));
            keywords.set_item("dtype", torch.getattr("uint8")?)?;
            keywords.set_item("device", format!("cuda:{}", self.ordinal))?;
            let tensor = torch.call_method("empty", (bytes,), Some(&keywords))?;
            PyResult::Ok((tensor.call_method0("data_ptr")?.extract()?, tensor.unbind()))
        };
        let (address, tensor) = Python::attach(|py| {
            empty(py).map_err(|cause| match cause.is_instance_of::<OutOfMemoryError>(py) {
                true => error!(OutOfMemory, "{}", cause.value(py)),
                false => error!(Device, "PyTorch failed to allocate: {cause}"),
            })
        })?;
        lock(&self.tensors).insert(address, tensor);
        Ok(address)
    }

    fn free(&self, address: usize) {
        let tensor = lock(&self.tensors).remove(&address);
        Python::try_attach(|_| drop(tensor));
    }
}
