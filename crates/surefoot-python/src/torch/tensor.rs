//! Where a PyTorch tensor's elements are, asked anew on every call since they can move.

use std::cell::RefCell;
use std::path::PathBuf;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};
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

/// The objects of `torch` that every call needs.
struct Torch {
    module: Py<PyModule>,
    plain_types: [Py<PyAny>; 2],
    dtypes: [(Py<PyAny>, Dtype); 4],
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
            ],
            strided: find("strided")?,
            libtorch: Libtorch::find(&extension, &find("Tensor")?.bind(py).call0()?),
            // Not its public wrapper, which is Python code and so lets signal handlers run.
            increment_version: find("_C._increment_version")?,
            module: module.unbind(),
        })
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

    /// Lends a tensor's elements. One that is sparse or lazily negated is copied, or refused if it
    /// is to be `writable`.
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
        let copy = match self.locate(name, part, object)? {
            Some((region, place)) if region.address.is_multiple_of(region.dtype.size()) => {
                let device = self.devices.borrow_mut().get(self.py, place)?;
                self.lent.borrow_mut().push(object.clone());
                // SAFETY: `lent` keeps the memory that PyTorch reported alive. The rest is the caller's.
                return unsafe { Tensor::from_raw(device, region, writable) }
                    .map_err(raise_in(name));
            }
            Some(_) => object.call_method0("detach")?.call_method0("clone")?,
            None if writable => return Err(unsupported(name, part, "sparse or a negated view")),
            None => object.call_method0("to_dense")?.call_method0("resolve_neg")?,
        };
        self.copies.borrow_mut().extend(writable.then(|| [object.clone(), copy.clone()]));
        // SAFETY: nothing else has the copy.
        unsafe { self.lend(name, part, &copy, writable) }
    }

    /// Looks at objects that are about to be lent. Each takes several cache misses in a row, which
    /// in a loop this short overlap with those of the next.
    pub fn prefetch(&self, objects: &[Bound<'py, PyAny>]) {
        let Some(libtorch) = &self.torch.libtorch else { return };
        // SAFETY: they are plain tensors.
        objects
            .iter()
            .filter(|it| self.is_plain(it))
            .for_each(|it| unsafe { libtorch.prefetch(it) });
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
        let (py, written) = (self.py, self.written.take());
        let bump = |list| self.torch.increment_version.call1(py, (PyList::new(py, list)?,));
        if bump(&written[..]).is_err() {
            // A tensor that began in inference mode may have no version, and so none to go stale.
            written.chunks(1).for_each(|one| drop(bump(one)));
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
        let (torch, keywords) = (self.torch.module.bind(self.py), PyDict::new(self.py));
        keywords.set_item("dtype", self.torch_dtype(dtype))?;
        if *shape == *axes(&weight.getattr("shape")?)? {
            return torch.call_method("zeros_like", (weight,), Some(&keywords));
        }
        keywords.set_item("device", weight.getattr("device")?)?;
        torch.call_method("zeros", (shape,), Some(&keywords))
    }

    /// `None` for a dtype that Surefoot does not support.
    pub fn dtype(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Dtype>> {
        let dtype = tensor.getattr(intern!(self.py, "dtype"))?;
        Ok(self.torch.dtypes.iter().find_map(|(theirs, ours)| dtype.is(theirs).then_some(*ours)))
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
        // SAFETY: `check_type` has accepted it.
        let found = self.torch.libtorch.as_ref().and_then(|it| unsafe { it.locate(object) });
        let found = found.map_or_else(|| self.ask(name, part, object), |it| Ok(Some(it)))?;
        let Some(Location { region, device, storage: (size, offset) }) = found else {
            return Ok(None);
        };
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
        let Some(dtype) = self.dtype(object)? else {
            return Err(unsupported(name, part, &object.getattr("dtype")?.to_string()));
        };
        let device = if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            DeviceId::Cpu
        } else if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            DeviceId::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            return Err(unsupported(name, part, &format!("on {}", object.getattr("device")?)));
        };
        let shape = axes(&object.getattr(intern!(py, "shape"))?)?;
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
