//! Asks libtorch about a tensor directly. Asking through Python takes ten calls, which cost more
//! than the step of a small tensor.
//!
//! The getters are those of PyTorch's stable C interface. The three functions that it lacks go by
//! their C++ names, and must be kept from throwing. Where any is missing, as on Windows, the caller asks through Python instead.

use std::path::Path;

use libloading::Library;
use pyo3::prelude::*;
use surefoot::Dtype;
use surefoot_kernels::device::DeviceId;
use surefoot_kernels::isa::prefetch;
use surefoot_kernels::layout::Layout;
use surefoot_kernels::region::Region;

/// A reference to an `at::Tensor`, which is a single pointer to its implementation.
type Handle = *const usize;
/// It returns 0 if it succeeds.
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

pub struct Libtorch {
    /// Where a Python tensor keeps its `at::Tensor`, in words.
    position: usize,
    layout: Getter<i32>,
    dtype: Getter<i32>,
    device_type: Getter<i32>,
    device_index: Getter<i32>,
    // These are `i64`, but never negative, and PyTorch has 64-bit addresses.
    dim: Getter<usize>,
    sizes: Getter<*const usize>,
    strides: Getter<*const usize>,
    data_ptr: Getter<*mut u8>,
    storage_size: Getter<usize>,
    storage_offset: Getter<usize>,
    is_neg: unsafe extern "C" fn(Handle) -> bool,
    /// It gives a `c10::VariableVersion`, which is a single pointer that may be null.
    version_counter: unsafe extern "C" fn(Handle) -> *const usize,
    bump_version: unsafe extern "C" fn(Handle),
    // The interface's numbers for these things.
    strided: i32,
    cpu: i32,
    cuda: i32,
    dtypes: [(i32, Dtype); 6],
    _library: Library,
}

/// Where a strided tensor's elements are.
pub struct Location {
    pub region: Region,
    pub device: DeviceId,
    /// The bytes in its storage, and how many elements come before its first.
    pub storage: (usize, usize),
}

impl Libtorch {
    /// `extension` is the path of `torch._C`, and `probe` any tensor.
    pub fn find(extension: &Path, probe: &Bound<'_, PyAny>) -> Option<Self> {
        let implementation: usize = probe.getattr("_cdata").ok()?.extract().ok()?;
        let header = size_of::<pyo3::ffi::PyObject>() / size_of::<usize>();
        // SAFETY: a tensor object has at least three words after its header.
        let holds_it =
            |&at: &usize| unsafe { *probe.as_ptr().cast::<usize>().add(at) } == implementation;
        let position = (header..header + 2).find(holds_it)?;

        // SAFETY: the library is loaded already, so nothing runs.
        let library = unsafe { Library::new(extension) }.ok()?;
        macro_rules! symbol {
            ($name:expr) => {
                // SAFETY: each field has the type that PyTorch's headers declare for its symbol.
                *unsafe { library.get($name) }.ok()?
            };
        }
        let constant = |name: &str| {
            let function: extern "C" fn() -> i32 = symbol!(format!("aoti_torch_{name}"));
            Some(function())
        };
        Some(Self {
            position,
            layout: symbol!("aoti_torch_get_layout"),
            dtype: symbol!("aoti_torch_get_dtype"),
            device_type: symbol!("aoti_torch_get_device_type"),
            device_index: symbol!("aoti_torch_get_device_index"),
            dim: symbol!("aoti_torch_get_dim"),
            sizes: symbol!("aoti_torch_get_sizes"),
            strides: symbol!("aoti_torch_get_strides"),
            data_ptr: symbol!("aoti_torch_get_data_ptr"),
            storage_size: symbol!("aoti_torch_get_storage_size"),
            storage_offset: symbol!("aoti_torch_get_storage_offset"),
            is_neg: symbol!("_ZN2at6native6is_negERKNS_6TensorE"),
            version_counter: symbol!("_ZN5torch8autograd4impl15version_counterERKN2at6TensorE"),
            bump_version: symbol!("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"),
            strided: constant("layout_strided")?,
            cpu: constant("device_type_cpu")?,
            cuda: constant("device_type_cuda")?,
            dtypes: [
                (constant("dtype_float32")?, Dtype::F32),
                (constant("dtype_bfloat16")?, Dtype::Bf16),
                (constant("dtype_float16")?, Dtype::F16),
                (constant("dtype_float64")?, Dtype::F64),
                (constant("dtype_uint8")?, Dtype::U8),
                (constant("dtype_int8")?, Dtype::I8),
            ],
            _library: library,
        })
    }

    fn handle(&self, tensor: &Bound<'_, PyAny>) -> Handle {
        tensor.as_ptr().cast::<usize>().wrapping_add(self.position)
    }

    /// `None` for all but a strided tensor that is not negated, of a dtype and on a device that
    /// Surefoot supports.
    ///
    /// # Safety
    /// The object must be a `torch.Tensor` with no `__torch_dispatch__` of its own.
    pub unsafe fn locate(&self, tensor: &Bound<'_, PyAny>) -> Option<Location> {
        unsafe fn get<T: Default>(getter: Getter<T>, handle: Handle) -> Option<T> {
            let mut value = T::default();
            // SAFETY: the handle is a tensor's, and the getter writes one value.
            (unsafe { getter(handle, &mut value) } == 0).then_some(value)
        }
        let handle = self.handle(tensor);
        // SAFETY: the object keeps the tensor alive. Its sizes and strides are `dim` numbers each,
        // which last until Python code runs again.
        unsafe {
            if get(self.layout, handle)? != self.strided || (self.is_neg)(handle) {
                return None;
            }
            let device = match get(self.device_type, handle)? {
                kind if kind == self.cpu => DeviceId::Cpu,
                kind if kind == self.cuda => {
                    DeviceId::Cuda(get(self.device_index, handle)? as usize)
                }
                _ => return None,
            };
            let (dtype, dim) = (get(self.dtype, handle)?, get(self.dim, handle)?);
            let &(_, dtype) = self.dtypes.iter().find(|(number, _)| *number == dtype)?;
            let axes = |getter| match dim {
                0 => Some(&[][..]),
                _ => Some(std::slice::from_raw_parts(get::<*const usize>(getter, handle)?, dim)),
            };
            let layout = Layout::strided(axes(self.sizes)?, axes(self.strides)?).ok()?;
            let storage = (get(self.storage_size, handle)?, get(self.storage_offset, handle)?);
            let address = get(self.data_ptr, handle)?.expose_provenance();
            Some(Location { region: Region { address, dtype, layout }, device, storage })
        }
    }

    /// Tells autograd that a tensor has been written.
    ///
    /// # Safety
    /// The object must be a `torch.Tensor`.
    pub unsafe fn bump_version(&self, tensor: &Bound<'_, PyAny>) {
        let handle = self.handle(tensor);
        // SAFETY: `VariableVersion::bump` throws only if that pointer is null, as it is for a tensor
        // that began in inference mode.
        unsafe {
            if *(self.version_counter)(handle) != 0 {
                (self.bump_version)(handle);
            }
        }
    }

    /// Requests what [`locate`](Self::locate) will read: each tensor's implementation, and then its
    /// storage, which is the first member there. These are mere hints, so they may be wrong.
    ///
    /// # Safety
    /// The objects must be `torch.Tensor`s.
    pub unsafe fn prefetch<'a, 'py: 'a>(
        &self,
        tensors: impl Iterator<Item = &'a Bound<'py, PyAny>> + Clone,
    ) {
        let request = |address: usize, lines: usize| {
            (0..lines)
                .for_each(|line| prefetch(std::ptr::without_provenance::<u8>(address + line * 64)));
        };
        // SAFETY: a handle points to the address of an implementation.
        let implementations = tensors.map(|tensor| unsafe { *self.handle(tensor) });
        implementations.clone().for_each(|address| request(address, 4));
        for address in implementations {
            // SAFETY: an implementation is much longer. Before its members come a table of
            // methods and a word of reference counts.
            let storage = unsafe { *std::ptr::with_exposed_provenance::<usize>(address).add(2) };
            request(storage & usize::MAX >> 1, 2);
        }
    }
}
