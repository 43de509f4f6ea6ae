//! Where a PyTorch tensor's elements are, asked anew on every call since they can move.

use std::cell::RefCell;
use std::path::PathBuf;
use std::ptr::with_exposed_provenance_mut;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use surefoot::{Dtype, Tensor};
use surefoot_kernels::device::DeviceId;
use surefoot_kernels::error;
use surefoot_kernels::layout::{Axes, Layout};
use surefoot_kernels::region::Region;

use super::device::Devices;
use super::libtorch::{Libtorch, Location};
use super::openmp::{self, SharedThreads};
use crate::error::raise_in;
use crate::settings::suggest_num_threads;

/// The one part of a parameter that may be a tensor of bytes.
pub const STATE: &str = "state";

/// The objects of `torch` that every call needs.
struct Torch {
    module: Py<PyModule>,
    plain_types: [Py<PyAny>; 2],
    dtypes: [(Py<PyAny>, Dtype); 6],
    /// Each with the dtype of its real and imaginary parts.
    complex_dtypes: [(Py<PyAny>, Dtype); 3],
    strided: Py<PyAny>,
    libtorch: Option<Libtorch>,
    increment_version: Py<PyAny>,
}

impl Torch {
    fn import(py: Python<'_>) -> PyResult<Self> {
        let module = py.import("torch")?;
        let extension: PathBuf = module.getattr("_C")?.getattr("__file__")?.extract()?;
        openmp::find(&extension);
        let find = |path: &str| {
            let start = module.clone().into_any();
            path.split('.').try_fold(start, |parent, name| parent.getattr(name)).map(Bound::unbind)
        };
        Ok(Self {
            plain_types: [find("Tensor")?, find("nn.Parameter")?],
            dtypes: [
                (find("float32")?, Dtype::F32),
                (find("bfloat16")?, Dtype::Bf16),
                (find("float16")?, Dtype::F16),
                (find("float64")?, Dtype::F64),
                (find("uint8")?, Dtype::U8),
                (find("int8")?, Dtype::I8),
            ],
            complex_dtypes: [
                (find("complex64")?, Dtype::F32),
                (find("complex128")?, Dtype::F64),
                (find("complex32")?, Dtype::F16),
            ],
            strided: find("strided")?,
            libtorch: Libtorch::find(&extension, &find("Tensor")?.bind(py).call0()?),
            // Not its public wrapper, which is Python code and so lets signal handlers run.
            increment_version: find("_C._increment_version")?,
            module: module.unbind(),
        })
    }
}

/// A tensor of one number, which can be read and written without Python.
pub struct Number<'py> {
    address: usize,
    pub dtype: Dtype,
    _tensor: Bound<'py, PyAny>,
}

impl Number<'_> {
    pub fn get(&self) -> f64 {
        // SAFETY: the tensor keeps the number alive. A program must leave it alone during a step.
        unsafe {
            match self.dtype {
                Dtype::F64 => with_exposed_provenance_mut::<f64>(self.address).read_unaligned(),
                _ => with_exposed_provenance_mut::<f32>(self.address).read_unaligned().into(),
            }
        }
    }

    pub fn set(&self, value: f64) {
        // SAFETY: as in `get`.
        unsafe {
            match self.dtype {
                Dtype::F64 => {
                    with_exposed_provenance_mut::<f64>(self.address).write_unaligned(value)
                }
                _ => with_exposed_provenance_mut::<f32>(self.address).write_unaligned(value as f32),
            }
        }
    }
}

/// Lends PyTorch's tensors to Rust for one call, and keeps them alive meanwhile. Errors speak of a
/// tensor as the `part` of the parameter `name`.
pub struct Reader<'py> {
    py: Python<'py>,
    torch: &'static Torch,
    devices: RefCell<Devices>,
    lent: RefCell<Vec<Bound<'py, PyAny>>>,
    written: RefCell<Vec<Bound<'py, PyAny>>>,
    /// Writable tensors that are misaligned, as in a mapped file, each with the copy that was lent.
    copies: RefCell<Vec<[Bound<'py, PyAny>; 2]>>,
    _threads: SharedThreads,
}

impl<'py> Reader<'py> {
    /// Also takes over PyTorch's threads, unless the user has chosen another count.
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let torch = TORCH.get_or_try_init(py, || Torch::import(py))?;
        let threads = torch.module.bind(py).call_method0(intern!(py, "get_num_threads"))?;
        let threads = threads.extract()?;
        suggest_num_threads(threads)?;
        let (devices, lent, written, copies) = Default::default();
        Ok(Self {
            py,
            torch,
            devices,
            lent,
            written,
            copies,
            _threads: SharedThreads::new(threads),
        })
    }

    /// Lends a tensor's elements. A complex one gets a last axis for the real and imaginary parts.
    /// One that is sparse, or lazily negated or conjugated, is copied, or refused if it is to be
    /// `writable`.
    ///
    /// # Safety
    /// While the result is in use, no other code may write or free the elements, nor read them if
    /// `writable`. That is what PyTorch asks of a program during any of its own operations.
    /// Writable tensors that may overlap must go to code that checks for that, as the engine does.
    pub unsafe fn lend(
        &self,
        name: &str,
        part: &str,
        object: &Bound<'py, PyAny>,
        writable: bool,
    ) -> PyResult<Tensor<'_>> {
        // SAFETY: as for this function.
        if let Some(tensor) = unsafe { self.lend_in_place(name, part, object, writable) }? {
            return Ok(tensor);
        }
        let copy = match self.locate(name, part, object)? {
            Some(_) => object.call_method0("detach")?.call_method0("clone")?,
            None if writable => {
                return Err(unsupported(name, part, "sparse, or a negated or conjugated view"));
            }
            None => ["to_dense", "resolve_conj", "resolve_neg"]
                .into_iter()
                .try_fold(object.clone(), |tensor, method| tensor.call_method0(method))?,
        };
        self.copies.borrow_mut().extend(writable.then(|| [object.clone(), copy.clone()]));
        // SAFETY: nothing else has the copy.
        unsafe { self.lend(name, part, &copy, writable) }
    }

    /// As [`lend`](Self::lend), with `None` where that would make a copy.
    pub unsafe fn lend_in_place(
        &self,
        name: &str,
        part: &str,
        object: &Bound<'py, PyAny>,
        writable: bool,
    ) -> PyResult<Option<Tensor<'_>>> {
        let is_aligned =
            |(region, _): &(Region, _)| region.address.is_multiple_of(region.dtype.size());
        let Some((region, place)) = self.locate(name, part, object)?.filter(is_aligned) else {
            return Ok(None);
        };
        let device = self.devices.borrow_mut().get(self.py, place)?;
        self.lent.borrow_mut().push(object.clone());
        // SAFETY: `lent` keeps the memory that PyTorch reported alive. The rest is the caller's.
        unsafe { Tensor::from_raw(device, region, writable) }.map(Some).map_err(raise_in(name))
    }

    /// The place of a plain tensor's one number, if that is an `f32` or `f64` on the host.
    pub fn number(&self, name: &str, object: &Bound<'py, PyAny>) -> PyResult<Option<Number<'py>>> {
        let found = match self.is_plain(object).then(|| self.locate(name, "state", object)) {
            Some(Ok(found)) => found,
            // Its storage has been freed, so not even PyTorch may read it.
            Some(Err(error)) if error.is_instance_of::<PyValueError>(self.py) => return Err(error),
            _ => None,
        };
        Ok(found.and_then(|(Region { address, dtype, layout }, place)| {
            (layout.len() == 1 && place == DeviceId::Cpu && dtype.size() >= 4).then(|| Number {
                address,
                dtype,
                _tensor: object.clone(),
            })
        }))
    }

    /// The module `torch`.
    pub fn torch(&self) -> &Bound<'py, PyModule> {
        self.torch.module.bind(self.py)
    }

    /// Prepares for objects that are about to be lent. Each would take several cache misses in a row.
    pub fn prefetch(&self, objects: &[Bound<'py, PyAny>]) {
        let Some(libtorch) = &self.torch.libtorch else { return };
        // SAFETY: they are plain tensors.
        unsafe { libtorch.prefetch(objects.iter().filter(|it| self.is_plain(it))) };
    }

    fn is_plain(&self, object: &Bound<'py, PyAny>) -> bool {
        self.torch.plain_types.iter().any(|it| it.as_ptr() == object.get_type_ptr().cast())
    }

    /// Notes a tensor that has been lent, for [`finish_writing`](Self::finish_writing).
    pub fn will_write(&self, object: Bound<'py, PyAny>) {
        self.written.borrow_mut().push(object);
    }

    /// Tells autograd of the writes, so that it refuses a stale backward pass.
    pub fn finish_writing(&self) -> PyResult<()> {
        for [object, copy] in self.copies.take() {
            object.call_method0("detach")?.call_method1("copy_", (copy,))?;
        }
        for object in self.written.take() {
            match &self.torch.libtorch {
                // SAFETY: it is a tensor.
                Some(libtorch) if self.is_plain(&object) => unsafe {
                    libtorch.bump_version(&object)
                },
                // A tensor that began in inference mode may have no version, and so none to go stale.
                _ => drop(self.torch.increment_version.call1(self.py, ((object,),))),
            }
        }
        Ok(())
    }

    /// A tensor of zeros on the weight's device, and in its memory order if they have one shape.
    pub fn zeros(
        &self,
        weight: &Bound<'py, PyAny>,
        shape: &[usize],
        dtype: Dtype,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (torch, keywords) = (self.torch(), PyDict::new(self.py));
        let (shape, dtype) = self.form_of_slot(weight, shape, dtype)?;
        keywords.set_item("dtype", dtype)?;
        // Scales must be row-major, and can have the weight's shape by chance.
        if *shape == *axes(&weight.getattr("shape")?)? && shape.last() != Some(&1) {
            return torch.call_method("zeros_like", (weight,), Some(&keywords));
        }
        keywords.set_item("device", weight.getattr("device")?)?;
        torch.call_method("zeros", (shape,), Some(&keywords))
    }

    /// The shape and dtype that a slot has in PyTorch. Those of a complex weight are complex too,
    /// if there is such a dtype.
    pub fn form_of_slot<'s>(
        &self,
        weight: &Bound<'py, PyAny>,
        shape: &'s [usize],
        dtype: Dtype,
    ) -> PyResult<(&'s [usize], &'static Py<PyAny>)> {
        let complex = self.torch.complex_dtypes.iter().find(|(_, part)| *part == dtype);
        Ok(match (shape, complex) {
            ([shape @ .., 2], Some((complex, _))) if self.is_complex(weight)? => (shape, complex),
            _ => (shape, self.torch_dtype(dtype)),
        })
    }

    pub fn is_complex(&self, tensor: &Bound<'py, PyAny>) -> PyResult<bool> {
        tensor.call_method0(intern!(self.py, "is_complex"))?.is_truthy()
    }

    /// The shape and dtype that a weight has when it is lent. `None` if that is not supported.
    pub fn form(&self, weight: &Bound<'py, PyAny>) -> PyResult<Option<(Axes, Dtype)>> {
        Ok(self.form_of_any(weight)?.filter(|(_, dtype)| dtype.size() > 1))
    }

    /// The same for state, which may be bytes.
    pub fn form_of_any(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<(Axes, Dtype)>> {
        let dtype = tensor.getattr(intern!(self.py, "dtype"))?;
        let find =
            |among: &[(Py<PyAny>, Dtype)]| among.iter().find(|it| dtype.is(&it.0)).map(|it| it.1);
        let (mut shape, of_parts) =
            (axes(&tensor.getattr("shape")?)?, find(&self.torch.complex_dtypes));
        shape.extend(of_parts.map(|_| 2));
        Ok(of_parts.or(find(&self.torch.dtypes)).map(|dtype| (shape, dtype)))
    }

    pub fn torch_dtype(&self, dtype: Dtype) -> &'static Py<PyAny> {
        let known = self.torch.dtypes.iter().find(|(_, ours)| *ours == dtype);
        &known.expect("every dtype is listed").0
    }

    /// Refuses all but tensors whose operations act on their own memory.
    fn check_type(&self, name: &str, part: &str, tensor: &Bound<'py, PyAny>) -> PyResult<()> {
        if self.is_plain(tensor) {
            return Ok(());
        }
        let (class, base) = (tensor.get_type(), self.torch.plain_types[0].bind(self.py));
        let dispatch = intern!(self.py, "__torch_dispatch__");
        if class.is_subclass(base)? && class.getattr(dispatch)?.is(base.getattr(dispatch)?) {
            return Ok(());
        }
        Err(unsupported(name, part, &format!("a {}", class.name()?)))
    }

    /// `None` if the tensor's memory does not hold its elements just as they are.
    fn locate(
        &self,
        name: &str,
        part: &str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(Region, DeviceId)>> {
        self.check_type(name, part, object)?;
        // A subclass may say other things of itself.
        let libtorch = self.torch.libtorch.as_ref().filter(|_| self.is_plain(object));
        // SAFETY: it is a plain tensor.
        let found = libtorch.and_then(|it| unsafe { it.locate(object) });
        let found = found.map_or_else(|| self.ask(name, part, object), |it| Ok(Some(it)))?;
        let Some(Location { region, device, storage: (size, offset) }) = found else {
            return Ok(None);
        };
        if region.dtype.size() == 1 && part != STATE {
            return Err(unsupported(name, part, &object.getattr("dtype")?.to_string()));
        }
        // A storage can shrink under its tensors, which is how FSDP frees them.
        let needed = offset * region.dtype.size() + region.bytes().len();
        if needed <= size || region.layout.is_empty() {
            return Ok(Some((region, device)));
        }
        Err(raise_in(name)(error!(
            InvalidInput,
            "its {part} needs a storage of {needed} bytes, which has been resized to {size}"
        )))
    }

    /// The slow way, which any PyTorch offers and which can say what is wrong.
    #[cold]
    fn ask(
        &self,
        name: &str,
        part: &str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Location>> {
        let py = self.py;
        let is_strided = object.getattr(intern!(py, "layout"))?.is(&self.torch.strided);
        if !is_strided || object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(None);
        }
        if self.is_complex(object)? {
            if object.call_method0("is_conj")?.is_truthy()? {
                return Ok(None);
            }
            let parts =
                self.torch().call_method1("view_as_real", (object.call_method0("detach")?,))?;
            return self.ask(name, part, &parts);
        }
        let Some((shape, dtype)) = self.form_of_any(object)? else {
            return Err(unsupported(name, part, &object.getattr("dtype")?.to_string()));
        };
        let device = if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            DeviceId::Cpu
        } else if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            DeviceId::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            return Err(unsupported(name, part, &format!("on {}", object.getattr("device")?)));
        };
        let layout = Layout::strided(&shape, &axes(&object.call_method0(intern!(py, "stride"))?)?);
        let address = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let storage = object.call_method0(intern!(py, "untyped_storage"))?;
        let size = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        let offset = object.call_method0(intern!(py, "storage_offset"))?.extract()?;
        let region = Region { address, dtype, layout: layout.map_err(raise_in(name))? };
        Ok(Some(Location { region, device, storage: (size, offset) }))
    }
}

fn axes(tuple: &Bound<'_, PyAny>) -> PyResult<Axes> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|len| len.extract()).collect()
}

fn unsupported(name: &str, part: &str, what: &str) -> PyErr {
    raise_in(name)(error!(Unsupported, "its {part} is {what}, which Surefoot does not support"))
}
