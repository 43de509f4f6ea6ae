//! One native call per step: reads the groups, runs the engine without the GIL, and records the result.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use surefoot::engine::{
    self, Action, GuardState, Observation, QueuedStep, Ranks, Reduction, Request, StepPlan,
};
use surefoot::{GradStats, Report, Result};
use surefoot_kernels::{ensure, error};

use super::counters;
use super::group::{Entry, Groups};
use super::outcome::{Outcome, Settle};
use super::sparse::lend_gradient;
use super::tensor::Reader;
use crate::error::{raise, raise_in};
use crate::guard::{SavedCounters, guard_of};
use crate::options::Method;

/// What the processes of a job have agreed on, and a way to add up numbers with them.
#[derive(FromPyObject)]
struct Agreement {
    /// Of each one's gradients.
    summaries: Vec<Vec<f64>>,
    nonfinite: Vec<String>,
    /// Takes the number of some peers, whether it is their maximum that is wanted, and an array.
    all_reduce: Py<PyAny>,
    /// As in [`Ranks`], if they share an estimate.
    all_gather: Option<Py<PyAny>>,
    repeated: HashSet<String>,
    /// Gives each parameter's name with the norm of its gradient on all of them.
    grad_norms: Py<PyAny>,
}

/// A step that is taken in several calls.
#[pyclass(module = "surefoot._native")]
pub struct Parts(engine::Parts);

#[pymethods]
impl Parts {
    /// Refuses a method, or the guard of a group, that needs all gradients at once.
    #[new]
    fn new(method: &Method, group: &Bound<'_, PyDict>) -> PyResult<Self> {
        engine::check_parts([&method.defaults], guard_of(Some(group))?.as_ref()).map_err(raise)?;
        Ok(Self(engine::Parts::default()))
    }
}

/// An optimizer's plan and scratch memory. The package's lock keeps it to one call at a time.
#[pyclass(module = "surefoot._native")]
#[derive(Default)]
pub struct Engine(engine::Engine);

#[pymethods]
impl Engine {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Whether a device failed in mid-step, so that steps are refused until state is loaded.
    #[getter]
    fn interrupted(&self) -> bool {
        self.0.check_whole().is_err()
    }

    #[setter]
    fn set_interrupted(&mut self, interrupted: bool) {
        self.0.set_interrupted(interrupted);
    }

    /// Whether steps fill in [`Outcome::monitored`].
    #[getter]
    fn is_monitoring(&self) -> bool {
        self.0.is_monitoring
    }

    #[setter]
    fn set_is_monitoring(&mut self, is_on: bool) {
        self.0.is_monitoring = is_on;
    }

    /// Applies an action to all groups, or to none, and fills in `outcome`. The first of `guarded`
    /// gives the guard, and all of them get its new counters. `lacks_scale` says that its loss scale
    /// was not applied. With `parts`, the groups are one part of a step.
    ///
    /// Without an `agreement`, no Python code runs from the first write to the last. So no signal
    /// handler does either, which could raise `KeyboardInterrupt` or save the state.
    #[pyo3(signature = (outcome, action, groups, guarded, lacks_scale, factor=1.0, agreement=None, parts=None))]
    #[expect(clippy::too_many_arguments, reason = "a struct would cost a conversion on every step")]
    fn run(
        engine: &Bound<'_, Self>,
        outcome: &Outcome,
        action: &str,
        groups: Bound<'_, PyList>,
        guarded: Vec<Bound<'_, PyDict>>,
        lacks_scale: bool,
        factor: f64,
        agreement: Option<Agreement>,
        mut parts: Option<PyRefMut<'_, Parts>>,
    ) -> PyResult<()> {
        let (py, action) = (groups.py(), parse_action(action, factor)?);
        let (mut guard, reader) = (guard_of(guarded.first())?, Reader::new(py)?);
        let mut groups = Groups::read(&groups, action)?;
        let mut plan = engine.try_borrow_mut()?.0.plan(action);
        // SAFETY: the plan ends with this call, and `all_reduce` gets none of its tensors.
        unsafe { groups.lend(&reader, &mut plan) }?;

        let object = engine.clone();
        let (engine, exception) = (&mut engine.try_borrow_mut()?.0, OnceLock::new());
        let parts = parts.as_mut().map(|parts| &mut parts.0);
        let result = py.detach(|| {
            let stats = agreement.as_ref().map(Agreement::stats).transpose()?;
            let fail = |cause| {
                exception.get_or_init(|| cause);
                error!(Device, "a collective failed")
            };
            let mut transport = agreement.as_ref().map(|agreement| {
                |peers, reduction, numbers: &mut [f64]| {
                    Python::attach(|py| agreement.reduce(py, peers, reduction, numbers))
                        .map_err(fail)
                }
            });
            let mut gathering = agreement.as_ref().and_then(|agreement| {
                let all_gather = agreement.all_gather.as_ref()?;
                let gather = |own: &[f64]| {
                    Python::attach(|py| all_gather.call1(py, (own,))?.extract(py)).map_err(fail)
                };
                Some((gather, &agreement.repeated))
            });
            let request = Request {
                guard: guard.as_mut(),
                stats: stats.as_ref(),
                transport: transport.as_mut().map(|it| it as _),
                ranks: gathering
                    .as_mut()
                    .map(|(all_gather, repeated)| Ranks { all_gather, repeated }),
                lr_scale: None,
            };
            if lacks_scale {
                check_zero(engine, &plan, &request)?;
            }
            match parts {
                Some(parts) => engine.run_part(parts, plan, request),
                None => engine.run(plan, request),
            }
        });
        let is_applied = result.as_ref().map(Report::counts_as_applied).map_err(Clone::clone);
        let _paused = PausedCollector::new(py);
        let guard_counters =
            if result.is_ok() { keep_counters(py, guard, &guarded)? } else { None };
        let queued = result.as_ref().ok().and_then(Report::queued).cloned();
        if let Some((step, guard_counters)) = queued.zip(guard_counters) {
            let (engine, entries) = (object.unbind(), groups.entries());
            let guard_counters = guard_counters.unbind();
            outcome.settle_by(Box::new(Settlement { engine, step, entries, guard_counters }));
        }
        outcome.set(result);
        agreement.into_iter().for_each(|it| outcome.take_grad_norms_from(it.grad_norms));
        let is_applied =
            is_applied.map_err(|error| exception.into_inner().unwrap_or_else(|| raise(error)))?;
        if is_applied {
            groups.commit(&reader)?;
            reader.finish_writing()?;
        }
        Ok(())
    }

    /// Ends a step that was [`run`](Self::run) in parts, and fills in `outcome`.
    fn finish(
        &mut self,
        py: Python<'_>,
        outcome: &Outcome,
        parts: &mut Parts,
        guarded: Vec<Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let mut guard = guard_of(guarded.first())?;
        outcome.set(Ok(self.0.finish_parts(std::mem::take(&mut parts.0), guard.as_mut())));
        keep_counters(py, guard, &guarded).map(drop)
    }

    /// Raises what `run` would raise whatever the gradients hold, and changes nothing.
    fn rehearse(&mut self, action: &str, groups: Bound<'_, PyList>, factor: f64) -> PyResult<()> {
        let (py, action) = (groups.py(), parse_action(action, factor)?);
        let (reader, mut groups, mut plan) =
            (Reader::new(py)?, Groups::read(&groups, action)?, self.0.plan(action));
        // SAFETY: the plan ends with this call.
        unsafe { groups.lend(&reader, &mut plan) }?;
        py.detach(|| self.0.rehearse(plan)).map_err(raise)
    }

    /// Adds a layer's inputs and output gradients, as `rows`, to its two sums.
    fn observe(
        &mut self,
        py: Python<'_>,
        name: &str,
        sums: [Bound<'_, PyAny>; 2],
        rows: [Bound<'_, PyAny>; 2],
        has_bias: bool,
        loss_scale: f64,
    ) -> PyResult<()> {
        let reader = Reader::new(py)?;
        // SAFETY: the package made the sums for this alone, and the rest is only read.
        let lend = |part, object, writable| unsafe { reader.lend(name, part, object, writable) };
        let sums = [lend("sum", &sums[0], true)?, lend("sum", &sums[1], true)?];
        let (inputs, output_grads) =
            (lend("observation", &rows[0], false)?, lend("observation", &rows[1], false)?);
        let observation = Observation { inputs, output_grads, has_bias, loss_scale };
        py.detach(|| self.0.observe(sums, observation, false)).map_err(raise_in(name))
    }

    /// The Euclidean norm of gradients and their largest magnitude, or `None` if one is not finite.
    fn measure(
        &mut self,
        py: Python<'_>,
        grads: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Option<(f64, f64)>> {
        let named = grads.into_iter().enumerate().map(|(index, grad)| (index.to_string(), grad));
        let stats = self.inspect(py, named.collect(), 1.0)?;
        Ok(stats.is_finite().then(|| (stats.norm(), stats.max_abs())))
    }

    /// The summary of named gradients, the names of those that are not finite, and the norm of each.
    fn summarize(
        &mut self,
        py: Python<'_>,
        grads: Vec<(String, Bound<'_, PyAny>)>,
        loss_scale: f64,
    ) -> PyResult<(Vec<f64>, Vec<String>, Vec<f64>)> {
        let stats = self.inspect(py, grads, loss_scale)?;
        Ok((
            stats.to_summary(),
            stats.nonfinite().to_vec(),
            stats.norms().map(|(_, norm)| norm).collect(),
        ))
    }
}

impl Engine {
    fn inspect(
        &mut self,
        py: Python<'_>,
        grads: Vec<(String, Bound<'_, PyAny>)>,
        loss_scale: f64,
    ) -> PyResult<GradStats> {
        let reader = Reader::new(py)?;
        let mut rooms = Vec::from_iter(grads.iter().map(|_| None));
        // SAFETY: they are only read.
        let lend = |((name, grad), room): (&(String, _), _)| unsafe {
            lend_gradient(&reader, name, grad, room)
        };
        let lent = grads.iter().zip(&mut rooms).map(lend).collect::<PyResult<Vec<_>>>()?;
        let named = Vec::from_iter(
            grads.iter().zip(&lent).map(|((name, _), grad)| (&**name, grad.values())),
        );
        py.detach(|| self.0.inspect(named, loss_scale)).map_err(raise)
    }
}

fn parse_action(name: &str, factor: f64) -> PyResult<Action> {
    Ok(match name {
        "step" => Action::Step,
        "allocate" => Action::Allocate,
        "hessian" => Action::Hessian,
        "hessian_from_gradient" => Action::HessianFromGradient(factor),
        "eval" => Action::Eval,
        "train" => Action::Train,
        "finish" => Action::Finish,
        _ => return Err(PyValueError::new_err(format!("there is no action {name:?}"))),
    })
}

/// What is left to do of a step that a GPU judges by itself.
struct Settlement {
    engine: Py<Engine>,
    step: Arc<QueuedStep>,
    entries: Vec<Entry>,
    /// The step's own dict. It is updated in place, since a wrapper may have copied the groups.
    guard_counters: Py<PyDict>,
}

impl Settle for Settlement {
    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| _ = self.step.outcome());
        let (reader, _paused) = (Reader::new(py)?, PausedCollector::new(py));
        let (report, guard) =
            self.engine.try_borrow_mut(py)?.0.settle(&self.step).map_err(raise)?;
        let entries = self.entries.iter().zip(&self.step.earlier_counters);
        for (Entry { dict, algorithm, dtype }, earlier) in entries.filter(|_| report.skipped()) {
            let place = counters::read(&reader, dict.bind(py), algorithm, "")?.1;
            counters::write(&reader, dict.bind(py), (algorithm, *dtype), (earlier, place))?;
        }
        self.guard_counters
            .bind(py)
            .update(SavedCounters::of(guard).into_pyobject(py)?.as_mapping())
    }
}

/// Refuses gradients that lack the loss scale, unless they are zero, which is the same at any scale.
fn check_zero(
    engine: &mut engine::Engine,
    plan: &StepPlan<'_>,
    request: &Request<'_>,
) -> Result<()> {
    let stats = request.stats.cloned().map_or_else(|| engine.inspect(plan.gradients(), 1.0), Ok)?;
    let advice =
        "the guard has a loss scale, so gradients must come from optimizer.scale(loss).backward()";
    ensure!(stats.norm() == 0.0, InvalidInput, "{advice}");
    Ok(())
}

/// Gives the groups one new dict of the guard's counters, and returns that.
fn keep_counters<'py>(
    py: Python<'py>,
    guard: Option<GuardState>,
    groups: &[Bound<'_, PyDict>],
) -> PyResult<Option<Bound<'py, PyDict>>> {
    let Some(guard) = guard else { return Ok(None) };
    let counters = SavedCounters::of(&guard).into_pyobject(py)?;
    groups.iter().try_for_each(|group| group.set_item(intern!(py, "guard_counters"), &counters))?;
    Ok(Some(counters))
}

impl Agreement {
    fn stats(&self) -> Result<GradStats> {
        let mut stats = GradStats::default();
        for summary in &self.summaries {
            stats.merge(&GradStats::from_summary(summary)?);
        }
        Ok(stats.with_nonfinite(self.nonfinite.clone()))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        peers: usize,
        reduction: Reduction,
        numbers: &mut [f64],
    ) -> PyResult<()> {
        let array = PyArray1::from_slice(py, numbers);
        self.all_reduce.call1(py, (peers, reduction == Reduction::Max, &array))?;
        numbers.copy_from_slice(&array.to_vec()?);
        Ok(())
    }
}

/// Keeps the garbage collector from starting, since its callbacks are Python code.
struct PausedCollector<'py> {
    was_enabled: bool,
    _attached: Python<'py>,
}

impl<'py> PausedCollector<'py> {
    fn new(py: Python<'py>) -> Self {
        // SAFETY: the thread is attached to the interpreter.
        Self { was_enabled: unsafe { pyo3::ffi::PyGC_Disable() } != 0, _attached: py }
    }
}

impl Drop for PausedCollector<'_> {
    fn drop(&mut self) {
        if self.was_enabled {
            // SAFETY: as in `new`.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
    }
}

/// What clipping multiplies gradients by.
#[pyfunction]
pub fn clip_multiplier(norm: f64, max_norm: f64, eps: f64) -> PyResult<f64> {
    surefoot::clip_multiplier(norm, max_norm, eps).map_err(raise)
}
