//! Whether a tensor's storage still holds its elements.
//!
//! A storage can shrink under its tensors, which is how FSDP frees them. PyTorch then goes on
//! reporting their shapes and addresses.

use std::path::PathBuf;

use libloading::Library;
use pyo3::intern;
use pyo3::prelude::*;

/// A getter of PyTorch's stable C interface. It takes an `at::Tensor`, which is one pointer, and
/// returns 0 if it succeeds.
type Getter = unsafe extern "C" fn(*const usize, *mut i64) -> i32;

/// Asks in C where it can, since asking through Python costs as much as the step of a small tensor.
pub struct Storages(Option<(Getter, Getter, Library)>);

impl Storages {
    pub fn new(extension: PathBuf) -> Self {
        // SAFETY: the library is loaded already, so nothing runs, and the symbols have that type.
        let found = unsafe {
            Library::new(extension).and_then(|library| {
                let size = *library.get(c"aoti_torch_get_storage_size")?;
                Ok((size, *library.get(c"aoti_torch_get_storage_offset")?, library))
            })
        };
        Self(found.ok())
    }

    /// The bytes in a tensor's storage, and how many elements come before the tensor's first.
    ///
    /// # Safety
    /// The object must be a strided `torch.Tensor`.
    pub unsafe fn size_and_offset(&self, tensor: &Bound<'_, PyAny>) -> PyResult<(usize, usize)> {
        let py = tensor.py();
        if let Some((get_size, get_offset, _)) = &self.0 {
            let implementation: usize = tensor.getattr(intern!(py, "_cdata"))?.extract()?;
            let (mut size, mut offset) = (0, 0);
            // SAFETY: the object keeps its implementation alive, and each call writes one number.
            let status = unsafe {
                get_size(&implementation, &mut size) | get_offset(&implementation, &mut offset)
            };
            if status == 0 {
                return Ok((size as usize, offset as usize));
            }
        }
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let size = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        Ok((size, tensor.call_method0(intern!(py, "storage_offset"))?.extract()?))
    }
}
