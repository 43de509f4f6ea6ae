//! What came of an action, kept where no signal can come between the action and its record.

use std::sync::OnceLock;

use pyo3::prelude::*;
use surefoot::{Error, ErrorKind, Report};

/// Until the engine fills it in, it says that nothing has changed.
#[pyclass(frozen, module = "surefoot._native")]
#[derive(Default)]
pub struct Outcome(OnceLock<Result<Report, Error>>);

impl Outcome {
    pub fn set(&self, result: Result<Report, Error>) {
        assert!(self.0.set(result).is_ok(), "an outcome is that of one action");
    }

    fn report(&self) -> Option<&Report> {
        self.0.get()?.as_ref().ok()
    }
}

#[pymethods]
impl Outcome {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[getter]
    fn grad_norm(&self) -> Option<f64> {
        self.report()?.grad_norm()
    }

    #[getter]
    fn clip(&self) -> Option<f64> {
        self.report()?.clip()
    }

    #[getter]
    fn skipped(&self) -> bool {
        self.report().is_none_or(Report::skipped)
    }

    /// Whether the gradients were judged, so that the action was applied, skipped or refused for them.
    #[getter]
    fn is_judged(&self) -> bool {
        self.0.get().is_some_and(|it| it.as_ref().err().is_none_or(is_nonfinite))
    }

    /// It waits for a GPU.
    #[getter]
    fn nonfinite(&self, py: Python<'_>) -> &[String] {
        match self.0.get() {
            Some(Ok(report)) if report.is_complete() => report.nonfinite(),
            Some(Ok(report)) => py.detach(|| report.nonfinite()),
            Some(Err(error)) if is_nonfinite(error) => error.parameters(),
            _ => &[],
        }
    }

    #[getter]
    fn fallbacks(&self) -> usize {
        self.report().map_or(0, Report::fallbacks)
    }

    #[getter]
    fn raised_damping(&self) -> Vec<(String, f64)> {
        self.report().map_or(Vec::new(), |report| report.raised_damping().to_vec())
    }

    #[getter]
    fn warning(&self) -> Option<&str> {
        self.report()?.warning()
    }
}

fn is_nonfinite(error: &Error) -> bool {
    error.kind() == ErrorKind::NonFinite
}
