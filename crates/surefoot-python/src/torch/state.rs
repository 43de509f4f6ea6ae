//! The slots that a parameter's entry in `Optimizer.state` needs.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use surefoot::engine::{Form, Setup, kfac_options, slot_specs};

use super::counters;
use super::tensor::Reader;
use crate::error::raise_in;
use crate::options::{Method, precision};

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
    let Some((shape, dtype)) = reader.form(param)? else { return Ok(Vec::new()) };
    counters::read(&reader, entry, &algorithm, name)?;
    let layer = layer.map(|(has_bias, transposed)| Form { has_bias, transposed });
    let setup = Setup { layer, ..Setup::new(&algorithm, precision(options)?) };
    let specs = slot_specs(setup, &shape, dtype).map_err(raise_in(name))?.into_iter().map(|spec| {
        let (shape, dtype) = reader.form_of_slot(param, &spec.shape, spec.dtype())?;
        Ok(SlotSpec {
            name: spec.name,
            shape: shape.to_vec(),
            dtype: dtype.clone_ref(param.py()),
            is_of_weight: spec.is_of_weight(),
            is_optional: spec.is_optional,
            is_replicated: spec.is_replicated,
        })
    });
    specs.collect()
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
    let Some((shape, dtype)) = reader.form(weight)? else { return Ok(None) };
    let (counters, _) = counters::read(&reader, entry, &algorithm, name)?;
    let form = Form { has_bias: layer.0, transposed: layer.1 };
    let widths = form.widths(&shape);
    let shapes = widths
        .and_then(|widths| Ok(form.wanted_sums(kfac_options(&algorithm)?, widths, &counters)));
    Ok(shapes.map_err(raise_in(name))?.map(|it| (it, reader.torch_dtype(dtype.computed_in()))))
}
