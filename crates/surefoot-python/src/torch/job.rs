//! The other processes of a job, reached through the package's calls to `torch.distributed`.

use pyo3::prelude::*;
use surefoot::engine::Collective;
use surefoot::{GradStats, Result};
use surefoot_kernels::error;

use super::engine::check_unscaled;

/// A `surefoot.torch._distributed.conference.Conference`.
pub struct Job {
    conference: Py<PyAny>,
    /// Whether the guard has a loss scale that was not applied.
    unscaled: bool,
    exception: Option<PyErr>,
}

impl Job {
    pub fn new(conference: Py<PyAny>, unscaled: bool) -> Self {
        Self { conference, unscaled, exception: None }
    }

    /// What a call raised, which says more than the error that the engine was given for it.
    pub fn exception(self) -> Option<PyErr> {
        self.exception
    }

    fn call<T>(&mut self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| call(self.conference.bind(py))).map_err(|exception| {
            self.exception = Some(exception);
            error!(Device, "a collective failed")
        })
    }
}

impl Collective for Job {
    fn agree(&mut self) -> Result<GradStats> {
        let (summaries, offenders): (Vec<Vec<f64>>, Vec<String>) =
            self.call(|conference| conference.call_method0("agree")?.extract())?;
        let mut stats = GradStats::default();
        for summary in summaries {
            stats.merge(&GradStats::from_summary(&summary)?);
        }
        let stats = stats.with_nonfinite(offenders);
        if self.unscaled {
            check_unscaled(&stats)?;
        }
        Ok(stats)
    }

    fn ready(&mut self, is_ready: bool) -> Result<()> {
        self.call(|conference| conference.call_method1("ready", (is_ready,)).map(drop))
    }

    fn sum(&mut self, peers: usize, numbers: &mut [f64]) -> Result<()> {
        self.call(|conference| {
            let array = numpy::PyArray1::from_slice(conference.py(), numbers);
            conference.call_method1("sum", (peers, &array))?;
            numbers.copy_from_slice(&numpy::PyArrayMethods::to_vec(&array)?);
            Ok(())
        })
    }
}
