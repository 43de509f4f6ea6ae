//! An algorithm and its precision, read from a parameter group.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde_json::Value;
use surefoot::engine::{Precision, Sharding};
use surefoot::{Algorithm, Dtype, Rounding};

use crate::error::{raise, raise_in};

/// A registered algorithm, with no options chosen yet.
#[pyclass(frozen, module = "surefoot._native")]
pub struct Method {
    pub defaults: Algorithm,
    /// Each option's name, that name as a key, and whether it is a flag.
    options: Vec<(&'static str, Py<PyString>, bool)>,
}

#[pymethods]
impl Method {
    #[classattr]
    const NAMES: &[&str] = Algorithm::NAMES;

    #[new]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        let defaults = Algorithm::named(name).map_err(raise)?;
        let options =
            defaults.schema().options.iter().map(|&[name, kind, _]| (name, kind == "bool"));
        let options = options.chain([
            ("cautious_weight_decay", true),
            ("average", false),
            ("maximize", true),
        ]);
        let options =
            options.map(|(name, is_flag)| (name, PyString::intern(py, name).unbind(), is_flag));
        Ok(Self { options: options.collect(), defaults })
    }

    /// Every option's default, as JSON.
    fn defaults(&self) -> String {
        self.defaults.options().to_string()
    }

    /// Its signature, its documentation, and each option's name, Rust type and documentation.
    fn schema(&self) -> (&'static str, &'static str, &'static [[&'static str; 3]]) {
        let schema = self.defaults.schema();
        (schema.signature, schema.doc, schema.options)
    }

    /// The names of the options that cannot change while a parameter has state.
    #[getter]
    fn layout_options(&self) -> &'static [&'static str] {
        self.defaults.layout_options()
    }

    /// The keys of a parameter's state that are counters, and so neither slots nor the user's.
    #[getter]
    fn counters(&self) -> Vec<&'static str> {
        ["step", "stream", "evaluating"].into_iter().chain(self.defaults.scalar_names()).collect()
    }

    /// Refuses bad options. Unless they are `for_step`, a rate may be negative.
    #[pyo3(signature = (options, for_step=false))]
    fn check(&self, options: &Bound<'_, PyDict>, for_step: bool) -> PyResult<()> {
        self.read(options, for_step)?;
        precision(options).map(drop)
    }

    /// The same for the options that a run starts with.
    fn check_start(&self, options: &Bound<'_, PyDict>) -> PyResult<()> {
        self.read(options, true)?.validated_for_start().map(drop).map_err(raise)
    }

    /// Refuses options under which a parameter's state, made under `earlier`, would be misread.
    fn check_layout(
        &self,
        name: &str,
        options: &Bound<'_, PyDict>,
        earlier: &Bound<'_, PyDict>,
    ) -> PyResult<()> {
        self.algorithm(options)?.check_layout(&self.algorithm(earlier)?).map_err(raise_in(name))
    }

    /// For a tensor of each shape, what a step needs of it, and its arithmetic if it needs it whole.
    fn sharding(
        &self,
        options: &Bound<'_, PyDict>,
        shapes: Vec<Vec<usize>>,
    ) -> PyResult<Vec<(&'static str, f64)>> {
        let algorithm = self.algorithm(options)?;
        let sharding = |shape: &Vec<usize>| match algorithm.sharding(shape) {
            Sharding::Elementwise => ("elementwise", 0.0),
            Sharding::AllReduce => ("all_reduce", 0.0),
            Sharding::WholeTensor { flops, needs_weight: false } => ("whole_gradient", flops),
            Sharding::WholeTensor { flops, needs_weight: true } => ("whole_tensor", flops),
        };
        Ok(shapes.iter().map(sharding).collect())
    }
}

impl Method {
    /// The algorithm under those of its options that the dict holds. Other keys are ignored.
    ///
    /// Unless it is `for_step`, a negative rate counts as 0. A linear schedule leaves one behind
    /// after its last step, and the run must still be saved and evaluated.
    pub fn read(&self, options: &Bound<'_, PyDict>, for_step: bool) -> PyResult<Algorithm> {
        let mut algorithm = self.defaults.clone();
        for &(name, ref key, is_flag) in &self.options {
            let Some(given) = options.get_item(key)? else { continue };
            let value = match to_json(name, &given, MAX_DEPTH)? {
                // Python programs write 0, 1 and None for flags.
                Value::Null | Value::Number(_) if is_flag => given.is_truthy()?.into(),
                rate if !for_step && matches!(name, "lr" | "adamw_lr") => {
                    rate.as_f64().map_or(rate, |rate| rate.max(0.0).into())
                }
                value => value,
            };
            algorithm.set(name, value).map_err(|error| match error.to_string() {
                // A tensor of another size is a bad value, as in PyTorch.
                message if given.hasattr("numel").unwrap_or(false) => {
                    PyValueError::new_err(message)
                }
                message if message.contains("invalid type") => PyTypeError::new_err(message),
                message => PyValueError::new_err(message),
            })?;
        }
        algorithm.validated().map_err(raise)
    }

    /// The same for all that takes no step.
    pub fn algorithm(&self, options: &Bound<'_, PyDict>) -> PyResult<Algorithm> {
        self.read(options, false)
    }
}

/// Deeper than any option, and an end to a list that holds itself.
const MAX_DEPTH: usize = 4;

fn to_json(name: &str, value: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    let refuse = || PyTypeError::new_err(format!("{name} cannot be {value:?}"));
    let inner = |value| to_json(name, &value, depth.checked_sub(1).ok_or_else(refuse)?);
    if let Ok(flag) = value.cast::<PyBool>() {
        Ok(flag.is_true().into())
    } else if value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>() {
        number(name, value)
    } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
        value.try_iter()?.map(|item| inner(item?)).collect()
    } else if value.is_none() {
        Ok(Value::Null)
    } else if let Ok(text) = value.cast::<PyString>() {
        Ok(text.to_str()?.into())
    } else if value.hasattr(intern!(value.py(), "item"))? {
        // A tensor or an array: one number, or a short list of them.
        inner(value.call_method0("item").or_else(|_| value.call_method0("tolist"))?)
    } else if let Ok(items) = value.try_iter() {
        // Such as the lists of configuration libraries.
        items.take(16).map(|item| inner(item?)).collect()
    } else {
        number(name, value)
    }
}

fn number(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Value> {
    let number: f64 =
        value.extract().map_err(|_| PyTypeError::new_err(format!("{name} cannot be {value:?}")))?;
    if !number.is_finite() {
        return Err(PyValueError::new_err(format!("{name} must be finite, got {value}")));
    }
    // Whole numbers go as integers, which suits both counts and real options.
    let whole = number as i64;
    Ok(if whole as f64 == number { whole.into() } else { number.into() })
}

/// The `rounding`, `state_dtype` and `seed` of a parameter group.
pub fn precision(group: &Bound<'_, PyDict>) -> PyResult<Precision> {
    let (py, mut precision) = (group.py(), Precision::default());
    let refuse = |rule: &str, got| PyValueError::new_err(format!("{rule}, got {got:?}"));
    if let Some(rounding) = group.get_item(intern!(py, "rounding"))? {
        precision.rounding = match rounding.str()?.to_str()? {
            "stochastic" => Rounding::Stochastic,
            "master" => Rounding::Master,
            "split" => Rounding::Split,
            "nearest" => Rounding::Nearest,
            _ => Err(refuse(
                "rounding must be 'stochastic', 'master', 'split' or 'nearest'",
                rounding,
            ))?,
        };
    }
    if let Some(dtype) = group.get_item(intern!(py, "state_dtype"))?.filter(|it| !it.is_none()) {
        precision.state_dtype = match dtype.str()?.to_str()?.trim_start_matches("torch.") {
            "float32" => Some(Dtype::F32),
            "bfloat16" => Some(Dtype::Bf16),
            "8bit" => Some(Dtype::U8),
            _ => Err(refuse(
                "state_dtype must be None, torch.float32, torch.bfloat16 or '8bit'",
                dtype,
            ))?,
        };
    }
    if let Some(seed) = group.get_item(intern!(py, "seed"))? {
        precision.seed = count("seed", &seed)?;
    }
    Ok(precision)
}

/// A whole number that fits 64 bits and is not negative.
pub fn count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    value.extract().map_err(|cause: PyErr| {
        let message = format!("{name} must be an integer from 0 to 2**64 - 1, got {value:?}");
        match cause.is_instance_of::<PyTypeError>(value.py()) {
            true => PyTypeError::new_err(message),
            false => PyValueError::new_err(message),
        }
    })
}
