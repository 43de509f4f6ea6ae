//! A guard's options and counters as dicts of plain values, which is how PyTorch can save them.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use surefoot::engine::saved::SavedGuard;
use surefoot::engine::{GuardCounters, GuardState, NormHistory};
use surefoot::{DynamicLossScale, Guard, NonFinite, Spike};

use crate::error::raise;
use crate::options::count;

/// A [`SavedGuard`] on its way to or from Python. Its dict has a history only if the guard has,
/// since a distributed checkpoint fails on any key that its files lack.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SavedCounters {
    loss_scale: f64,
    applied_in_a_row: u64,
    skipped_in_a_row: u64,
    skipped: u64,
    dynamic: bool,
    #[pyo3(default)]
    history: Option<History>,
}

#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
struct History {
    count: u64,
    mean: f64,
    variance: f64,
    backlog: u64,
    least_spike: f64,
}

impl<'py> IntoPyObject<'py> for SavedCounters {
    type Target = PyDict;
    type Output = Bound<'py, PyDict>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let dict = PyDict::new(py);
        dict.set_item(intern!(py, "loss_scale"), self.loss_scale)?;
        dict.set_item(intern!(py, "applied_in_a_row"), self.applied_in_a_row)?;
        dict.set_item(intern!(py, "skipped_in_a_row"), self.skipped_in_a_row)?;
        dict.set_item(intern!(py, "skipped"), self.skipped)?;
        dict.set_item(intern!(py, "dynamic"), self.dynamic)?;
        self.history.map_or(Ok(()), |history| dict.set_item(intern!(py, "history"), history))?;
        Ok(dict)
    }
}

impl SavedCounters {
    pub fn of(guard: &GuardState) -> Self {
        let SavedGuard { counters, dynamic } = SavedGuard::of(guard);
        let GuardCounters { loss_scale, applied_in_a_row, skipped_in_a_row, skipped, history } =
            counters;
        let history = history.map(|NormHistory { count, mean, variance, backlog, least_spike }| {
            History { count, mean, variance, backlog, least_spike }
        });
        Self { loss_scale, applied_in_a_row, skipped_in_a_row, skipped, dynamic, history }
    }

    fn resume(self, guard: &GuardState) -> PyResult<GuardState> {
        let Self { loss_scale, applied_in_a_row, skipped_in_a_row, skipped, dynamic, history } =
            self;
        let history = history.map(|History { count, mean, variance, backlog, least_spike }| {
            NormHistory { count, mean, variance, backlog, least_spike }
        });
        let counters =
            GuardCounters { loss_scale, applied_in_a_row, skipped_in_a_row, skipped, history };
        SavedGuard { counters, dynamic }.resume(guard).map_err(raise)
    }
}

/// The guard that has the fields of a `surefoot.Guard` and, if it has been at work, these counters.
fn guard_state(options: &Bound<'_, PyAny>, saved: Option<SavedCounters>) -> PyResult<GuardState> {
    let fresh = GuardState::new(guard(options)?).map_err(raise)?;
    match saved {
        Some(saved) => saved.resume(&fresh),
        None => Ok(fresh),
    }
}

/// The guard that a parameter group has a copy of, if it has one.
pub fn guard_of(group: Option<&Bound<'_, PyDict>>) -> PyResult<Option<GuardState>> {
    let Some(group) = group else { return Ok(None) };
    let options = group.get_item(intern!(group.py(), "guard"))?.filter(|it| !it.is_none());
    let counters = group.get_item(intern!(group.py(), "guard_counters"))?;
    let counters = counters.map(|it| it.extract()).transpose()?;
    options.map(|options| guard_state(&options, counters)).transpose()
}

/// Validates a guard, and gives the counters that it starts or resumes with. Given the options of
/// the guard that it `replaces`, the saved counters are that one's.
#[pyfunction]
#[pyo3(signature = (options, saved=None, replaces=None))]
pub fn guard_counters(
    options: &Bound<'_, PyAny>,
    saved: Option<SavedCounters>,
    replaces: Option<Bound<'_, PyAny>>,
) -> PyResult<SavedCounters> {
    Ok(SavedCounters::of(&match replaces {
        Some(old) => guard_state(options, None)?.succeeding(&guard_state(&old, saved)?),
        None => guard_state(options, saved)?,
    }))
}

fn guard(options: &Bound<'_, PyAny>) -> PyResult<Guard> {
    let py = options.py();
    let given = |key| options.get_item(key).map(|value| Some(value).filter(|it| !it.is_none()));
    let refuse = |rule: &str, got| PyValueError::new_err(format!("{rule}, got {got:?}"));

    let mut guard = Guard::new().eps(options.get_item(intern!(py, "eps"))?.extract()?);
    let nonfinite = options.get_item(intern!(py, "nonfinite"))?;
    guard = guard.nonfinite(match nonfinite.str()?.to_str()? {
        "skip" => NonFinite::Skip,
        "raise" => NonFinite::Raise,
        _ => Err(refuse("nonfinite must be 'skip' or 'raise'", nonfinite))?,
    });
    if let Some(limit) = given(intern!(py, "max_norm"))? {
        guard = guard.max_norm(limit.extract()?);
    }
    let spike = options.cast::<PyDict>()?.get_item(intern!(py, "spike"))?;
    if let Some(spike) = spike.filter(|it| !it.is_none()) {
        guard = guard.spike(match spike.str()?.to_str()? {
            "skip" => Spike::Skip,
            "clip" => Spike::Clip,
            _ => Err(refuse("spike must be None, 'skip' or 'clip'", spike))?,
        });
    }
    let most = given(intern!(py, "max_skips"))?.map(|most| count("max_skips", &most));
    guard = guard.max_skips(most.transpose()?.unwrap_or(u64::MAX));
    Ok(match given(intern!(py, "loss_scale"))? {
        None => guard,
        Some(scale) if !scale.is_instance_of::<PyString>() => guard.loss_scale(scale.extract()?),
        Some(scale) if scale.eq("dynamic")? => guard.dynamic_loss_scale(DynamicLossScale::new()),
        Some(scale) => Err(refuse("loss_scale must be None, a number or 'dynamic'", scale))?,
    })
}
