//! Where a PyTorch tensor's elements are, asked anew on every call since they can move.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use surefoot::{Dtype, Tensor};
use surefoot_kernels::device::{Device, DeviceId};
use surefoot_kernels::error;
use surefoot_kernels::layout::{Axes, Layout};
use surefoot_kernels::region::Region;

use super::device::Devices;
use super::dlpack::Exchange;
use super::openmp::{self, SharedThreads};
use super::storage::Storages;
use crate::error::raise_in;
use crate::settings::suggest_num_threads;

/// The objects of `torch` that every call needs.
struct Torch {
    module: Py<PyModule>,
    plain_types: [Py<PyAny>; 2],
    dtypes: [(Py<PyAny>, Dtype); 4],
    strided: Py<PyAny>,
    exchange: Option<Exchange>,
    storages: Storages,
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
            exchange: Exchange::of(find("Tensor")?.bind(py)),
            storages: Storages::new(extension),
            // Not its public wrapper, which is Python code and so lets signal handlers run.
            increment_version: find("_C._increment_version")?,
            module: module.unbind(),
        })
    }
}

/// A PyTorch tensor that is being kept alive, and where its elements are.
pub struct Held<'py> {
    pub object: Bound<'py, PyAny>,
    /// What `region` describes if the tensor itself is misaligned, as in a mapped file.
    aligned_copy: Option<Bound<'py, PyAny>>,
    pub region: Region,
    device: &'static Arc<dyn Device>,
}

impl Held<'_> {
    /// Lends the elements.
    ///
    /// # Safety
    /// While they are lent, no other code may write or free them, nor read them if `writable`.
    pub unsafe fn lend(&self, writable: bool) -> surefoot::Result<Tensor<'_>> {
        // SAFETY: `self` keeps the memory that PyTorch reported alive. The rest is the caller's.
        unsafe { Tensor::from_raw(self.device, self.region.clone(), writable) }
    }
}

/// Reads the tensors of one call. Errors speak of a tensor as the `part` of the parameter `name`.
pub struct Reader<'py> {
    py: Python<'py>,
    torch: &'static Torch,
    devices: Devices,
    keys: Vec<(&'static str, Bound<'py, PyString>)>,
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
        Ok(Self {
            py,
            torch,
            devices: Devices::default(),
            keys: Vec::new(),
            _threads: SharedThreads::new(threads),
        })
    }

    /// A tensor that will only be read. One that is sparse or lazily negated is copied.
    pub fn input(
        &mut self,
        name: &str,
        part: &str,
        tensor: Bound<'py, PyAny>,
    ) -> PyResult<Held<'py>> {
        let tensor = match self.hold(name, part, tensor)? {
            Ok(held) => return Ok(held),
            Err(tensor) => tensor.call_method0("to_dense")?.call_method0("resolve_neg")?,
        };
        self.output(name, part, tensor)
    }

    /// A tensor that will be changed in place.
    pub fn output(
        &mut self,
        name: &str,
        part: &str,
        tensor: Bound<'py, PyAny>,
    ) -> PyResult<Held<'py>> {
        self.hold(name, part, tensor)?
            .map_err(|_| unsupported(name, part, "sparse or a negated view"))
    }

    /// The name of a slot as a Python string. Every parameter has the same fixed ones.
    #[expect(clippy::ptr_arg, reason = "only a borrowed name is worth remembering")]
    pub fn key(&mut self, name: &Cow<'static, str>) -> Bound<'py, PyString> {
        let &Cow::Borrowed(name) = name else { return PyString::new(self.py, name) };
        if let Some((_, key)) = self.keys.iter().find(|(known, _)| *known == name) {
            return key.clone();
        }
        let key = PyString::intern(self.py, name);
        self.keys.push((name, key.clone()));
        key
    }

    /// A tensor of zeros on the weight's device, and in its memory order if they have one shape.
    pub fn zeros(
        &self,
        weight: &Held<'py>,
        shape: &[usize],
        dtype: Dtype,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (torch, keywords) = (self.torch.module.bind(self.py), PyDict::new(self.py));
        keywords.set_item("dtype", self.torch_dtype(dtype))?;
        if shape == weight.region.layout.shape() {
            return torch.call_method("zeros_like", (&weight.object,), Some(&keywords));
        }
        keywords.set_item("device", weight.object.getattr("device")?)?;
        torch.call_method("zeros", (shape,), Some(&keywords))
    }

    /// Finishes writing tensors, and tells autograd, so that it refuses a stale backward pass.
    pub fn mark_written<'a>(&self, tensors: impl Iterator<Item = &'a Held<'py>>) -> PyResult<()>
    where
        'py: 'a,
    {
        let mut objects = Vec::new();
        for Held { object, aligned_copy, .. } in tensors {
            if let Some(copy) = aligned_copy {
                object.call_method0("detach")?.call_method1("copy_", (copy,))?;
            }
            objects.push(object);
        }
        self.torch.increment_version.call1(self.py, (PyList::new(self.py, objects)?,)).map(drop)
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
        let (class, [base, parameter]) = (tensor.get_type(), &self.torch.plain_types);
        if class.is(base) || class.is(parameter) {
            return Ok(());
        }
        let (base, dispatch) = (base.bind(self.py), intern!(self.py, "__torch_dispatch__"));
        if class.is_subclass(base)? && class.getattr(dispatch)?.is(base.getattr(dispatch)?) {
            return Ok(());
        }
        Err(unsupported(name, part, &format!("a {}", class.name()?)))
    }

    /// Gives the tensor back if its memory does not hold its elements just as they are.
    fn hold(
        &mut self,
        name: &str,
        part: &str,
        object: Bound<'py, PyAny>,
    ) -> PyResult<Result<Held<'py>, Bound<'py, PyAny>>> {
        self.check_type(name, part, &object)?;
        if object.call_method0(intern!(self.py, "is_neg"))?.is_truthy()? {
            return Ok(Err(object));
        }
        // SAFETY: `check_type` has found it to be a tensor.
        let quick = self.torch.exchange.as_ref().and_then(|api| unsafe { api.describe(&object) });
        let (region, place) = match quick {
            Some(found) => found,
            None if object.getattr(intern!(self.py, "layout"))?.is(&self.torch.strided) => {
                self.describe(name, part, &object)?
            }
            None => return Ok(Err(object)),
        };
        self.check_storage(name, part, &object, &region)?;
        let device = self.devices.get(self.py, place)?;
        if region.address.is_multiple_of(region.dtype.size()) {
            return Ok(Ok(Held { object, aligned_copy: None, region, device }));
        }
        let copy = object.call_method0("detach")?.call_method0("clone")?;
        let (region, _) = self.describe(name, part, &copy)?;
        Ok(Ok(Held { object, aligned_copy: Some(copy), region, device }))
    }

    /// Refuses a tensor that reaches past the end of its storage.
    fn check_storage(
        &self,
        name: &str,
        part: &str,
        tensor: &Bound<'py, PyAny>,
        region: &Region,
    ) -> PyResult<()> {
        // SAFETY: only a strided tensor has a region.
        let (size, offset) = unsafe { self.torch.storages.size_and_offset(tensor) }?;
        let needed = offset * region.dtype.size() + region.bytes().len();
        if needed <= size || region.layout.is_empty() {
            return Ok(());
        }
        Err(raise_in(name)(error!(
            InvalidInput,
            "its {part} needs a storage of {needed} bytes, which has been resized to {size}"
        )))
    }

    /// The slow way, which any PyTorch offers and which can say what is wrong.
    fn describe(
        &self,
        name: &str,
        part: &str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<(Region, DeviceId)> {
        let py = self.py;
        let Some(dtype) = self.dtype(object)? else {
            return Err(unsupported(name, part, &object.getattr("dtype")?.to_string()));
        };
        let place = if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            DeviceId::Cpu
        } else if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            DeviceId::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            return Err(unsupported(name, part, &format!("on {}", object.getattr("device")?)));
        };
        let shape = axes(&object.getattr(intern!(py, "shape"))?)?;
        let layout = match object.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            true => Layout::dense(&shape),
            false => Layout::strided(&shape, &axes(&object.call_method0(intern!(py, "stride"))?)?),
        };
        let address = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok((Region { address, dtype, layout: layout.map_err(raise_in(name))? }, place))
    }
}

fn axes(tuple: &Bound<'_, PyAny>) -> PyResult<Axes> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|len| len.extract()).collect()
}

fn unsupported(name: &str, part: &str, what: &str) -> PyErr {
    raise_in(name)(error!(Unsupported, "its {part} is {what}, which Surefoot does not support"))
}
