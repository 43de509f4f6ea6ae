//! A parameter's counters in `Optimizer.state`, where each is a tensor of one number on the host.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use surefoot::engine::Counters;
use surefoot::{Algorithm, Dtype};
use surefoot_kernels::error;

use super::tensor::{Number, Reader};
use crate::error::raise_in;
use crate::options::Method;

/// The scalars that `torch.optim` has too, in its default dtype. They are rounded to the precision of
/// the arithmetic, and the others need all of an `f64`.
const SCALARS_OF_TORCH: [&str; 3] = ["mu_product", "eta", "mu"];

/// Takes tensors anywhere, and plain numbers. Also gives the place of the step count, if it has one.
pub fn read<'py>(
    reader: &Reader<'py>,
    entry: &Bound<'py, PyDict>,
    algorithm: &Algorithm,
    name: &str,
) -> PyResult<(Counters, Option<Number<'py>>)> {
    let (py, mut counters, mut place) = (entry.py(), Counters::default(), None);
    let refuse =
        |key, value: &_| raise_in(name)(error!(Mismatch, "its state {key:?} is {value:?}"));
    if let Some(stream) = entry.get_item(intern!(py, "stream"))? {
        counters.stream = stream.extract().map_err(|_| refuse("stream", &stream))?;
    }
    counters.step = match entry.get_item(intern!(py, "step"))? {
        Some(step) => {
            place = reader.number(name, &step)?;
            let number = place.as_ref().map(Number::get).or_else(|| step.extract().ok());
            let whole = number.filter(|&number| number as u64 as f64 == number);
            whole.ok_or_else(|| refuse("step", &step))? as u64
        }
        // PyTorch's SGD and Muon count no steps, but a buffer shows that they have taken one.
        None => {
            entry.get_item(intern!(py, "momentum_buffer"))?.is_some_and(|it| !it.is_none()).into()
        }
    };
    for scalar in algorithm.scalar_names() {
        if let Some(value) = entry.get_item(scalar)? {
            let number =
                reader.number(name, &value)?.map(|it| it.get()).or_else(|| value.extract().ok());
            let number = number.ok_or_else(|| refuse(scalar, &value))?;
            *counters.scalars.entry(scalar, number) = number;
        }
    }
    Ok((counters, place))
}

/// Whether a step count is -0, which marks state that was made only to be saved. PyTorch takes that
/// for 0, and `zero_` does not give it.
pub fn marks_placeholder(step: &Number<'_>) -> bool {
    step.get().is_sign_negative()
}

/// The reverse of [`read`]. As in PyTorch, tensors are updated in place.
pub fn write<'py>(
    reader: &Reader<'py>,
    entry: &Bound<'py, PyDict>,
    (algorithm, weight_dtype): (&Algorithm, Dtype),
    (counters, place): (&Counters, Option<Number<'py>>),
) -> PyResult<()> {
    let py = entry.py();
    let write =
        |key: &Bound<'py, PyString>, place: Option<Number<'py>>, value: f64, needs_double: bool| {
            if let Some(place) = place.filter(|place| place.dtype == Dtype::F64 || !needs_double) {
                place.set(value);
                return Ok(());
            }
            let (torch, keywords) = (reader.torch(), PyDict::new(py));
            let is_double = needs_double
                || torch.call_method0("get_default_dtype")?.is(reader.torch_dtype(Dtype::F64));
            keywords.set_item(
                "dtype",
                reader.torch_dtype(if is_double { Dtype::F64 } else { Dtype::F32 }),
            )?;
            keywords.set_item("device", "cpu")?;
            entry.set_item(key, torch.call_method("scalar_tensor", (value,), Some(&keywords))?)
        };
    match algorithm.name() {
        // The one class of `torch.optim` that counts in an `int`.
        "sparse_adam" => entry.set_item(intern!(py, "step"), counters.step)?,
        // An `f32` would stop counting at 2^24.
        _ => write(intern!(py, "step"), place, counters.step as f64, counters.step > 1 << 24)?,
    }
    if counters.stream != 0 {
        entry.set_item("stream", counters.stream)?;
    }
    counters.scalars.iter().try_for_each(|(name, value)| {
        let key = PyString::intern(py, name);
        let place = entry.get_item(&key)?.and_then(|old| reader.number(name, &old).ok()?);
        write(&key, place, value, weight_dtype == Dtype::F64 || !SCALARS_OF_TORCH.contains(&name))
    })
}

/// New copies of the counters of a saved entry, in the form that a step leaves them in.
#[pyfunction]
pub fn counters<'py>(
    method: &Method,
    options: &Bound<'py, PyDict>,
    name: &str,
    param: &Bound<'py, PyAny>,
    entry: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyDict>> {
    let (reader, algorithm) = (Reader::new(entry.py())?, method.algorithm(options)?);
    let ((counters, place), copies) =
        (read(&reader, entry, &algorithm, name)?, PyDict::new(entry.py()));
    let dtype = reader.form(param)?.map_or(Dtype::F32, |(_, dtype)| dtype);
    write(&reader, &copies, (&algorithm, dtype), (&counters, None))?;
    if let Some(old) = place.filter(marks_placeholder) {
        let new = reader.number(name, &copies.as_any().get_item("step")?)?;
        new.inspect(|new| new.set(old.get()));
    }
    Ok(copies)
}
