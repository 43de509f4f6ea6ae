//! `surefoot._native.lbfgs`: the solver and the direction, on NumPy arrays and on PyTorch's tensors.

mod arrays;
mod batch;
mod tensors;

use pyo3::prelude::*;
use surefoot::lbfgs::raw::TorchRules;
use surefoot::lbfgs::{Lbfgs, Method, Reason};

use crate::error::raise;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Options>()?;
    module.add_class::<arrays::Solver>()?;
    module.add_class::<batch::Batch>()?;
    module.add("MAX_DENSE_VARIABLES", Method::MAX_DENSE_VARIABLES)?;
    module.add_class::<tensors::Stepper>()?;
    module.add_function(wrap_pyfunction!(arrays::direction, module)?)
}

/// Options that have been checked.
#[pyclass(frozen, module = "surefoot._native.lbfgs")]
struct Options(Lbfgs);

#[pymethods]
impl Options {
    /// A tolerance of `None` is the default. `torch` is the rate and whether to search, for
    /// PyTorch's rules.
    #[new]
    #[pyo3(signature = (
        *, history_size, gradient_tolerance, value_tolerance, max_iterations, max_evaluations,
        max_trials, is_dense = false, has_rough_gradients = false, torch = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        history_size: usize,
        gradient_tolerance: Option<f64>,
        value_tolerance: Option<f64>,
        max_iterations: u64,
        max_evaluations: u64,
        max_trials: u64,
        is_dense: bool,
        has_rough_gradients: bool,
        torch: Option<(f64, bool)>,
    ) -> PyResult<Self> {
        let mut options = Lbfgs::new()
            .method(if is_dense { Method::SsBroyden } else { Method::Lbfgs })
            .history_size(history_size)
            .max_iterations(max_iterations)
            .max_evaluations(max_evaluations)
            .max_trials(max_trials)
            .rough_gradients(has_rough_gradients);
        if let Some(tolerance) = gradient_tolerance {
            options = options.gradient_tolerance(tolerance);
        }
        if let Some(tolerance) = value_tolerance {
            options = options.value_tolerance(tolerance);
        }
        if let Some((lr, line_search)) = torch {
            options = options.like_torch(TorchRules { lr, line_search });
        }
        options.check().map(|()| Self(options)).map_err(raise)
    }
}

/// A reason's name, its sentence, and whether it means convergence.
type Ending = (String, String, bool);

fn ending(reason: Reason) -> Ending {
    let name = serde_json::json!(reason).as_str().map(String::from);
    (name.expect("a reason is saved as its name"), reason.to_string(), reason.converged())
}
