//! DLPack's C exchange API, through which newer PyTorch describes a tensor in one plain call.
//!
//! Asking through Python takes six calls, which on small tensors cost more than the step itself.
//! The layouts are those of DLPack 1.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use surefoot::Dtype;
use surefoot_kernels::device::DeviceId;
use surefoot_kernels::layout::Layout;
use surefoot_kernels::region::Region;

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut DlTensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    earlier_entries: [*const c_void; 4],
    describe: Option<Describe>,
}

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    /// Of `i64`, as are the strides. PyTorch has 64-bit addresses, and no negative strides.
    shape: *const usize,
    strides: *const usize,
    byte_offset: u64,
}

const CPU: i32 = 1;
const CUDA: i32 = 2;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;

/// The API of one class of tensors.
pub struct Exchange(Describe);

impl Exchange {
    /// `None` if the class does not offer it.
    pub fn of(class: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let table = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api"));
        let table = table.ok()?.cast::<Table>().as_ptr();
        // SAFETY: a capsule of that name holds a static table, which starts with its version.
        unsafe { if (*table).version[0] == 1 { (*table).describe.map(Self) } else { None } }
    }

    /// `None` for all but a strided tensor of a dtype and on a device that Surefoot supports.
    ///
    /// # Safety
    /// The tensor must be of the class that this API came from.
    pub unsafe fn describe(&self, tensor: &Bound<'_, PyAny>) -> Option<(Region, DeviceId)> {
        let mut found = MaybeUninit::uninit();
        // SAFETY: the class is right and the GIL is held. Success fills in `found`.
        let found = unsafe {
            if self.0(tensor.as_ptr(), found.as_mut_ptr()) != 0 {
                drop(PyErr::take(tensor.py()));
                return None;
            }
            found.assume_init()
        };
        let place = match found.device_type {
            CPU => DeviceId::Cpu,
            CUDA => DeviceId::Cuda(found.device_id.try_into().ok()?),
            _ => return None,
        };
        let dtype = match (found.code, found.bits, found.lanes) {
            (FLOAT, 16, 1) => Dtype::F16,
            (FLOAT, 32, 1) => Dtype::F32,
            (FLOAT, 64, 1) => Dtype::F64,
            (BFLOAT, 16, 1) => Dtype::Bf16,
            _ => return None,
        };
        let axes = |numbers: *const usize| match found.ndim {
            0 => &[],
            // SAFETY: both arrays have `ndim` numbers, and last until Python code runs again.
            ndim => unsafe { std::slice::from_raw_parts(numbers, ndim as usize) },
        };
        let layout = Layout::strided(axes(found.shape), axes(found.strides)).ok()?;
        let address = found.data.expose_provenance() + found.byte_offset as usize;
        Some((Region { address, dtype, layout }, place))
    }
}
