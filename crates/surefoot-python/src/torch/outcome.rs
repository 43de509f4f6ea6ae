//! What came of an action, kept where no signal can come between the action and its record.

use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use surefoot::engine::spike_sources;
use surefoot::{Error, ErrorKind, Report, SkipReason};
use surefoot_kernels::pool::lock;

/// Takes a GPU's verdict into the guard's counters, and after a skip puts the others back.
pub trait Settle: Send {
    fn settle(&self, py: Python<'_>) -> PyResult<()>;
}

/// Until the engine fills it in, it says that nothing has changed.
#[pyclass(frozen, module = "surefoot._native")]
#[derive(Default)]
pub struct Outcome {
    result: OnceLock<Result<Report, Error>>,
    unsettled: Mutex<Option<Box<dyn Settle>>>,
    /// Gives the norms of the gradients, where other processes have parts of them.
    grad_norms: OnceLock<Py<PyAny>>,
    /// Likewise takes the place of the report's monitored norms.
    monitored: OnceLock<Monitored>,
}

/// Each parameter's name, with the norms of its gradient, weight and update.
type Monitored = Vec<(String, (f64, f64, f64))>;

impl Outcome {
    pub fn set(&self, result: Result<Report, Error>) {
        assert!(self.result.set(result).is_ok(), "an outcome is that of one action");
    }

    pub fn settle_by(&self, settlement: Box<dyn Settle>) {
        *lock(&self.unsettled) = Some(settlement);
    }

    pub fn take_grad_norms_from(&self, source: Py<PyAny>) {
        self.grad_norms.get_or_init(|| source);
    }

    fn report(&self) -> Option<&Report> {
        self.result.get()?.as_ref().ok()
    }
}

#[pymethods]
impl Outcome {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Whether a GPU reaches the verdict by itself, so that reading it waits.
    #[getter]
    fn is_queued(&self) -> bool {
        self.report().is_some_and(|report| report.queued().is_some())
    }

    /// Takes in such a verdict, unless that has been done. Returns the warning that is then due.
    fn settle(&self, py: Python<'_>) -> PyResult<Option<&str>> {
        let settlement = lock(&self.unsettled).take();
        settlement.map_or(Ok(None), |it| it.settle(py).map(|()| self.warning()))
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

    #[getter]
    fn skip_reason(&self) -> Option<&'static str> {
        match self.result.get() {
            Some(Ok(report)) => report
                .skip_reason()
                .map(|it| if it == SkipReason::Spike { "spike" } else { "nonfinite" }),
            Some(Err(error)) if is_nonfinite(error) => Some("nonfinite"),
            _ => Some("error"),
        }
    }

    fn grad_norms(&self, py: Python<'_>) -> PyResult<Vec<(String, f64)>> {
        let own = self.report().into_iter().flat_map(Report::grad_norms);
        match self.grad_norms.get() {
            Some(source) => source.call0(py)?.extract(py),
            None => Ok(own.map(|(name, norm)| (name.into(), norm)).collect()),
        }
    }

    #[getter]
    fn spikes(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let Some(limit) = self.report().and_then(Report::spike_limit) else {
            return Ok(Vec::new());
        };
        Ok(spike_sources(self.grad_norms(py)?, limit))
    }

    #[getter]
    fn monitored(&self) -> Monitored {
        let each = self.report().into_iter().flat_map(Report::monitored);
        let own = each.map(|it| (it.name.clone(), (it.grad_norm, it.weight_norm, it.update_norm)));
        self.monitored.get().cloned().unwrap_or_else(|| own.collect())
    }

    #[setter]
    fn set_monitored(&self, joint: Monitored) {
        self.monitored.get_or_init(|| joint);
    }

    /// Whether the gradients were judged, so that the action was applied, skipped or refused for them.
    #[getter]
    fn is_judged(&self) -> bool {
        self.result.get().is_some_and(|it| it.as_ref().err().is_none_or(is_nonfinite))
    }

    /// It waits for a GPU.
    #[getter]
    fn nonfinite(&self, py: Python<'_>) -> &[String] {
        match self.result.get() {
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
