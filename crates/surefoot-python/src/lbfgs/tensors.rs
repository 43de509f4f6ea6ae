//! L-BFGS on flat PyTorch tensors, on their own device.

use std::collections::HashMap;

use numpy::{Element, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use surefoot::lbfgs::raw::Driver;
use surefoot::{Result, Tensor};
use surefoot_kernels::vectors::Space;
use surefoot_kernels::{ensure, error};

use super::{Ending, Options, ending};
use crate::error::raise;
use crate::torch::tensor::Reader;

type Object<'py> = Bound<'py, PyAny>;

/// Runs `work` without the GIL, on tensors of which the first is writable if `writes`.
fn on_tensors<const N: usize, R: Send>(
    objects: [Object<'_>; N],
    writes: bool,
    work: impl FnOnce([Tensor<'_>; N]) -> Result<R> + Send,
) -> PyResult<R> {
    on_list(objects[0].py(), objects.into(), writes.into(), |tensors| {
        work(tensors.try_into().expect("one tensor for each object"))
    })
}

/// The same for any number of tensors, of which so many are `written`.
fn on_list<'py, R: Send>(
    py: Python<'py>,
    objects: Vec<Object<'py>>,
    written: usize,
    work: impl FnOnce(Vec<Tensor<'_>>) -> Result<R> + Send,
) -> PyResult<R> {
    let reader = Reader::new(py)?;
    let lent = objects.iter().enumerate().map(|(index, object)| {
        let part = if index < written { "output" } else { "input" };
        // SAFETY: `Space` checks each pass for tensors that overlap.
        unsafe { reader.lend("L-BFGS", part, object, index < written) }
    });
    let tensors = lent.collect::<PyResult<Vec<_>>>()?;
    let result = py.detach(|| work(tensors)).map_err(raise)?;
    objects.into_iter().take(written).for_each(|object| reader.will_write(object));
    reader.finish_writing()?;
    Ok(result)
}

/// The solver behind `surefoot.torch.LBFGS`. It sees the parameters as one flat tensor.
#[pyclass(module = "surefoot._native.lbfgs")]
pub struct Stepper(Driver);

#[pymethods]
impl Stepper {
    #[new]
    fn new(
        options: &Options,
        flat: Object<'_>,
        bounds: Option<[PyReadonlyArray1<'_, f64>; 2]>,
    ) -> PyResult<Self> {
        let mut driver = on_tensors([flat], false, |[x]| Driver::new(options.0.clone(), x))?;
        if let Some([lower, upper]) = bounds {
            driver.set_limits(lower.as_slice()?, upper.as_slice()?, &[0.0]).map_err(raise)?;
        }
        Ok(Self(driver))
    }

    /// Begins a step from the point in `flat`, and leaves there the point to evaluate.
    fn restart(&mut self, options: &Options, flat: Object<'_>) -> PyResult<()> {
        on_tensors([flat], true, |[flat]| {
            self.0.restart(options.0.clone(), flat.share())?;
            copy(flat, self.0.ask().tensor())
        })
    }

    /// Takes the gradient from `flat`, and leaves there the next point or the result.
    fn tell(&mut self, loss: f64, flat: Object<'_>) -> PyResult<Option<Ending>> {
        on_tensors([flat], true, |[flat]| {
            self.0.tell(loss, flat.share())?;
            copy(flat, self.0.ask().tensor()).map(|()| self.0.reason().map(ending))
        })
    }

    /// As `tell`, straight from the gradients and into the parameters. All are contiguous, on the
    /// CPU and of the solver's dtype.
    fn tell_in_parts<'py>(
        &mut self,
        py: Python<'py>,
        loss: f64,
        gradients: Vec<Object<'py>>,
        params: Vec<Object<'py>>,
    ) -> PyResult<Option<Ending>> {
        let count = params.len();
        on_list(py, [params, gradients].concat(), count, |mut params| {
            self.0.tell_in_parts(loss, params.split_off(count))?;
            let point = self.0.ask().tensor();
            Space::of(&point)?.scatter(params, point).map(|()| self.0.reason().map(ending))
        })
    }

    /// Writes the last accepted point.
    fn accepted(&self, flat: Object<'_>) -> PyResult<()> {
        on_tensors([flat], true, |[flat]| copy(flat, self.0.x().tensor()))
    }

    /// The iterations and evaluations of this step.
    fn counts(&self) -> (u64, u64) {
        self.0.counts()
    }

    /// The whole state: JSON, and arrays by name.
    fn save<'py>(&self, py: Python<'py>) -> PyResult<(String, HashMap<String, Object<'py>>)> {
        let (snapshot, tensors) = self.0.export().map_err(raise)?;
        let arrays = tensors.into_iter().map(|(name, tensor)| {
            let narrow = tensor.dtype() == surefoot::Dtype::F32;
            Ok((name, if narrow { download::<f32> } else { download::<f64> }(py, &tensor)?))
        });
        Ok((serde_json::json!(snapshot).to_string(), arrays.collect::<PyResult<_>>()?))
    }

    /// Takes back what `save` gave, each array as its bytes, onto the device of `flat`.
    #[staticmethod]
    fn load(
        json: &str,
        arrays: HashMap<String, PyReadonlyArray1<'_, u8>>,
        flat: Object<'_>,
    ) -> PyResult<Self> {
        let bytes = arrays.iter().map(|(name, array)| Ok((name.as_str(), array.as_slice()?)));
        let bytes = bytes.collect::<PyResult<HashMap<_, _>>>()?;
        let read = |name: &str, mut target: Tensor<'_>| {
            let source =
                bytes.get(name).filter(|saved| saved.len() == target.region().bytes().len());
            let misfit = || error!(Mismatch, "the saved {name:?} does not fit the parameters");
            target.upload(0, source.ok_or_else(misfit)?)
        };
        on_tensors([flat], false, |[flat]| {
            let snapshot = serde_json::from_str(json).map_err(|cause| {
                error!(BadCheckpoint, "the saved L-BFGS state is damaged: {cause}")
            })?;
            let driver = Driver::import(snapshot, (flat.device(), flat.dtype()), &read)?;
            let (saved, here) = (driver.x().tensor().shape()[0], flat.region().layout.len());
            ensure!(saved == here, Mismatch, "the saved state has {saved} variables, not {here}");
            Ok(Self(driver))
        })
    }
}

fn copy(target: Tensor<'_>, source: Tensor<'_>) -> Result<()> {
    Space::of(&target)?.copy(target, source)
}

fn download<'py, T: Element>(py: Python<'py>, tensor: &Tensor<'_>) -> PyResult<Object<'py>> {
    // Through Python, where running out of memory is an exception.
    let empty = py.import("numpy")?.getattr("empty")?;
    let array = empty.call1((tensor.region().layout.len(), T::get_dtype(py)))?;
    let bytes = array.call_method1("view", ("uint8",))?.cast_into::<PyArray1<u8>>()?;
    tensor.download(0, bytes.try_readwrite()?.as_slice_mut()?).map_err(raise)?;
    Ok(array)
}
