//! K-FAC's layers, whose sums the package keeps as PyTorch's tensors.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use surefoot::engine::{Form, LayerTask, Sums};

use super::state::read_counters;
use super::tensor::{Held, Reader};
use crate::error::raise_in;
use crate::options::Method;

/// The two sums, the rows, the examples and the loss scale.
type GivenSums<'py> = ([Bound<'py, PyAny>; 2], f64, f64, f64);

/// A layer, as the package passes it: whether it is transposed, its bias, and its sums.
#[derive(FromPyObject)]
struct Given<'py>(bool, Option<Bound<'py, PyAny>>, Option<GivenSums<'py>>);

/// The layer of a weight that is lent to the engine.
pub struct Layer<'py> {
    pub form: Form,
    pub bias: Option<Bound<'py, PyAny>>,
    /// Where the bias is among the loans.
    pub bias_position: Option<usize>,
    sums: Option<([Held<'py>; 2], f64, f64, f64)>,
}

impl<'py> Layer<'py> {
    pub fn read(reader: &mut Reader<'py>, name: &str, given: &Bound<'py, PyAny>) -> PyResult<Self> {
        let Given(transposed, bias, sums) = given.extract()?;
        let hold = |(tensors, rows, examples, loss_scale): GivenSums<'py>| {
            let [first, second] = tensors.map(|sum| reader.input(name, "observation", sum));
            PyResult::Ok(([first?, second?], rows, examples, loss_scale))
        };
        let form = Form { has_bias: bias.is_some(), transposed };
        Ok(Self { form, bias, bias_position: None, sums: sums.map(hold).transpose()? })
    }

    /// # Safety
    /// No other code may write the sums while the task lasts.
    pub unsafe fn task(&self, weight_shape: &[usize]) -> surefoot::Result<LayerTask<'_>> {
        let sums = match self.sums {
            None => None,
            Some((ref held, rows, examples, loss_scale)) => {
                // SAFETY: the caller's promise.
                let [first, second] = held.each_ref().map(|sum| unsafe { sum.lend(false) });
                let widths = self.form.widths(weight_shape)?;
                Some(Sums { tensors: [first?, second?], widths, rows, examples, loss_scale })
            }
        };
        Ok(LayerTask::new(self.form, self.bias_position, sums))
    }
}

/// The shapes of two sums, and their dtype.
type Wanted = ([[usize; 3]; 2], &'static Py<PyAny>);

/// The sums that a layer's next step is to bring, if any.
#[pyfunction]
pub fn wanted_sums<'py>(
    method: &Method,
    options: &Bound<'py, PyDict>,
    name: &str,
    weight: &Bound<'py, PyAny>,
    entry: &Bound<'py, PyDict>,
    has_bias: bool,
    transposed: bool,
) -> PyResult<Option<Wanted>> {
    let (reader, algorithm) = (Reader::new(weight.py())?, method.algorithm(options)?);
    // The step will refuse it.
    let Some(dtype) = reader.dtype(weight)? else { return Ok(None) };
    let (form, counters) = (Form { has_bias, transposed }, read_counters(entry, &algorithm, name)?);
    let widths = form.widths(&weight.getattr("shape")?.extract::<Vec<usize>>()?);
    let shapes = widths.and_then(|widths| form.wanted_sums(&algorithm, widths, &counters));
    Ok(shapes.map_err(raise_in(name))?.map(|it| (it, reader.torch_dtype(dtype.computed_in()))))
}
