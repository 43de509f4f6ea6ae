//! `surefoot._native.lbfgs`: the solver and the direction, on NumPy arrays and on PyTorch's tensors.

mod arrays;
mod tensors;

use pyo3::prelude::*;
use surefoot::lbfgs::raw::TorchRules;
use surefoot::lbfgs::{Lbfgs, Reason};

use crate::error::raise;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Options>()?;
    module.add_class::<arrays::Solver>()?;
    module.add_class::<tensors::Stepper>()?;
    module.add_class::<tensors::History>()?;
    module.add_function(wrap_pyfunction!(arrays::direction, module)?)
}

/// Options that have been checked.
#[pyclass(frozen, module = "surefoot._native.lbfgs")]
struct Options(Lbfgs);

#[pymethods]
impl Options {
    /// `torch` is the rate and whether to search, for PyTorch's rules.
    #[new]
    #[pyo3(signature = (
        *, history_size, gradient_tolerance, value_tolerance, max_iterations, max_evaluations,
        max_trials, torch = None
    ))]
    fn new(
        history_size: usize,
        gradient_tolerance: f64,
        value_tolerance: f64,
        max_iterations: u64,
        max_evaluations: u64,
        max_trials: u64,
        torch: Option<(f64, bool)>,
    ) -> PyResult<Self> {
        let options = Lbfgs::new()
            .history_size(history_size)
            .gradient_tolerance(gradient_tolerance)
            .value_tolerance(value_tolerance)
            .max_iterations(max_iterations)
            .max_evaluations(max_evaluations)
            .max_trials(max_trials);
        let options = match torch {
            Some((lr, line_search)) => options.like_torch(TorchRules { lr, line_search }),
            None => options,
        };
        options.check().map(|()| Self(options)).map_err(raise)
    }
}

/// A reason's name, its sentence, and whether it means convergence.
type Ending = (String, String, bool);

fn ending(reason: Reason) -> Ending {
    let name = serde_json::json!(reason).as_str().map(String::from);
    (name.expect("a reason is saved as its name"), reason.to_string(), reason.converged())
}
