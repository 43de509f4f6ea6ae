//! A parameter's entry in `Optimizer.state`: its counters, and the slots that it needs.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt};
use surefoot::Algorithm;
use surefoot::engine::{Counters, Form, Setup, kfac_options, slot_specs};
use surefoot_kernels::error;

use super::tensor::Reader;
use crate::error::raise_in;
use crate::options::{Method, precision};

/// Ours are plain numbers. PyTorch's are tensors, or missing, and its step count is a float.
pub fn read_counters(
    entry: &Bound<'_, PyDict>,
    algorithm: &Algorithm,
    name: &str,
) -> PyResult<Counters> {
    let py = entry.py();
    let mut counters = Counters::default();
    if let Some(stream) = entry.get_item(intern!(py, "stream"))? {
        counters.stream = whole(name, "stream", &stream)?;
    }
    counters.step = match entry.get_item(intern!(py, "step"))? {
        Some(step) => whole(name, "step", &step)?,
        // PyTorch's SGD and Muon count no steps, but a buffer shows that they have taken one.
        None => {
            entry.get_item(intern!(py, "momentum_buffer"))?.is_some_and(|it| !it.is_none()).into()
        }
    };
    for scalar in algorithm.scalar_names() {
        if let Some(value) = entry.get_item(scalar)? {
            let number = value.extract().map_err(|_| bad_state(name, scalar, &value))?;
            *counters.scalars.entry(scalar, number) = number;
        }
    }
    Ok(counters)
}

fn whole(name: &str, key: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    if let Some(Ok(number)) = value.cast_exact::<PyInt>().ok().map(|value| value.extract()) {
        return Ok(number);
    }
    let number = value.extract::<f64>().ok().filter(|&number| number as u64 as f64 == number);
    number.map(|number| number as u64).ok_or_else(|| bad_state(name, key, value))
}

fn bad_state(name: &str, key: &str, value: &Bound<'_, PyAny>) -> PyErr {
    raise_in(name)(error!(Mismatch, "its state {key:?} is {value:?}"))
}

/// The reverse of [`read_counters`].
pub fn write_counters(entry: &Bound<'_, PyDict>, counters: &Counters) -> PyResult<()> {
    entry.set_item(intern!(entry.py(), "step"), counters.step)?;
    if counters.stream != 0 {
        entry.set_item("stream", counters.stream)?;
    }
    counters.scalars.iter().try_for_each(|(name, value)| entry.set_item(name, value))
}

/// As [`surefoot::engine::SlotSpec`].
#[pyclass(frozen, get_all, module = "surefoot._native")]
pub struct SlotSpec {
    name: &'static str,
    shape: Vec<usize>,
    dtype: Py<PyAny>,
    is_of_weight: bool,
    is_optional: bool,
    is_replicated: bool,
}

/// The slots that the next step of a parameter needs. If it is the weight of a K-FAC `layer`, that
/// says whether it has a bias and whether it is transposed.
#[pyfunction]
#[pyo3(signature = (method, options, name, param, entry, layer=None))]
pub fn slots<'py>(
    method: &Method,
    options: &Bound<'py, PyDict>,
    name: &str,
    param: &Bound<'py, PyAny>,
    entry: &Bound<'py, PyDict>,
    layer: Option<(bool, bool)>,
) -> PyResult<Vec<SlotSpec>> {
    let (reader, algorithm) = (Reader::new(param.py())?, method.algorithm(options)?);
    let Some(dtype) = reader.dtype(param)? else { return Ok(Vec::new()) };
    read_counters(entry, &algorithm, name)?;
    let layer = layer.map(|(has_bias, transposed)| Form { has_bias, transposed });
    let setup = Setup { layer, ..Setup::new(&algorithm, precision(options)?) };
    let specs = slot_specs(setup, &param.getattr("shape")?.extract::<Vec<usize>>()?, dtype);
    let specs = specs.map_err(raise_in(name))?.into_iter().map(|spec| SlotSpec {
        name: spec.name,
        shape: spec.shape.to_vec(),
        dtype: reader.torch_dtype(spec.dtype()).clone_ref(param.py()),
        is_of_weight: spec.is_of_weight,
        is_optional: spec.is_optional,
        is_replicated: spec.is_replicated,
    });
    Ok(specs.collect())
}

/// The shapes of two sums, and their dtype.
type Wanted = ([[usize; 3]; 2], &'static Py<PyAny>);

/// The sums that a K-FAC layer's next step is to bring, if any.
#[pyfunction]
pub fn wanted_sums<'py>(
    method: &Method,
    options: &Bound<'py, PyDict>,
    name: &str,
    weight: &Bound<'py, PyAny>,
    entry: &Bound<'py, PyDict>,
    layer: (bool, bool),
) -> PyResult<Option<Wanted>> {
    let (reader, algorithm) = (Reader::new(weight.py())?, method.algorithm(options)?);
    // The step will refuse it.
    let Some(dtype) = reader.dtype(weight)? else { return Ok(None) };
    let (form, counters) =
        (Form { has_bias: layer.0, transposed: layer.1 }, read_counters(entry, &algorithm, name)?);
    let widths = form.widths(&weight.getattr("shape")?.extract::<Vec<usize>>()?);
    let shapes = widths
        .and_then(|widths| Ok(form.wanted_sums(kfac_options(&algorithm)?, widths, &counters)));
    Ok(shapes.map_err(raise_in(name))?.map(|it| (it, reader.torch_dtype(dtype.computed_in()))))
}
