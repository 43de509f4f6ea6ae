//! One native call per step: reads the groups, runs the engine without the GIL, and records the result.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use surefoot::engine::{self, Action, Collective, GuardState, Observation, Request, Task};
use surefoot::{GradStats, Report, Result};
use surefoot_kernels::ensure;

use super::job::Job;
use super::outcome::Outcome;
use super::state::{Group, link_biases};
use super::tensor::{Held, Reader};
use crate::error::{raise, raise_in};
use crate::guard::{SavedCounters, guard_state};

/// An optimizer's scratch memory. The package's lock keeps it to one call at a time.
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

    /// Applies an action to all groups, or to none, and fills in `outcome`. The first of `guarded`
    /// gives the guard, and all of them get its new counters. `unscaled` says that its loss scale
    /// was not applied. `job` reaches the other processes, if they take part.
    ///
    /// Without a `job`, no Python code runs from the first write to the last. So no signal handler
    /// does either, which could raise `KeyboardInterrupt` or save the state.
    #[pyo3(signature = (outcome, action, groups, guarded, unscaled, factor=1.0, job=None))]
    #[expect(clippy::too_many_arguments, reason = "a struct would cost a conversion on every step")]
    fn run(
        engine: &Bound<'_, Self>,
        outcome: &Outcome,
        action: &str,
        groups: Bound<'_, PyList>,
        guarded: Vec<Bound<'_, PyDict>>,
        unscaled: bool,
        factor: f64,
        job: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let py = groups.py();
        let action = match action {
            "step" => Action::Step,
            "allocate" => Action::Allocate,
            "hessian" => Action::Hessian,
            "hessian_from_gradient" => Action::HessianFromGradient(factor),
            "eval" => Action::Eval,
            "train" => Action::Train,
            _ => return Err(PyValueError::new_err(format!("there is no action {action:?}"))),
        };
        let mut guard = guarded.first().map(read_guard).transpose()?;
        let groups =
            groups.iter().map(|group| Group::read(&group, action)).collect::<PyResult<Vec<_>>>()?;
        let (mut reader, mut loans) = (Reader::new(py)?, Vec::new());
        for group in &groups {
            group.borrow(&mut reader, action, &mut loans)?;
        }
        link_biases(&mut loans);

        let mut tasks = Vec::with_capacity(loans.len());
        for loan in &mut loans {
            // SAFETY: the tasks go to the engine. As with any operation of PyTorch's, a program
            // must not use the tensors from another thread meanwhile.
            tasks.push(unsafe { loan.task() }?);
        }
        let mut job = job.map(|conference| Job::new(conference, unscaled));
        let engine = &mut *engine.try_borrow_mut()?;
        let result = py.detach(|| {
            let job = job.as_mut().map(|job| job as &mut dyn Collective);
            let request =
                Request { action, guard: guard.as_mut(), stats: None, job, lr_scale: 1.0 };
            engine.apply(tasks, request, unscaled)
        });
        let is_applied = result.as_ref().map(|report| !report.skipped()).map_err(Clone::clone);
        outcome.set(result);
        let is_applied =
            is_applied.map_err(|error| job.and_then(Job::exception).unwrap_or(raise(error)))?;

        let _paused = PausedCollector::new(py);
        if is_applied {
            loans.iter().try_for_each(|loan| loan.commit())?;
            groups.iter().try_for_each(Group::commit)?;
            reader.mark_written(loans.iter().flat_map(|loan| loan.written(action)))?;
        }
        if let Some(guard) = &guard {
            let counters = SavedCounters::of(guard).into_pyobject(py)?;
            for group in guarded {
                group.set_item(intern!(py, "guard_counters"), &counters)?;
            }
        }
        Ok(())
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
        let mut reader = Reader::new(py)?;
        let [first, second] = sums.map(|sum| reader.output(name, "sum", sum));
        let [inputs, grads] = rows.map(|rows| reader.input(name, "observation", rows));
        let (sums, rows) = ([first?, second?], [inputs?, grads?]);
        // SAFETY: the package made the sums for this alone, and the rest is only read.
        let lend = |held, writable| unsafe { Held::lend(held, writable) }.map_err(raise_in(name));
        let sums = [lend(&sums[0], true)?, lend(&sums[1], true)?];
        let (inputs, output_grads) = (lend(&rows[0], false)?, lend(&rows[1], false)?);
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

    /// The summary of named gradients, and the names of those that are not finite.
    fn summarize(
        &mut self,
        py: Python<'_>,
        grads: Vec<(String, Bound<'_, PyAny>)>,
        loss_scale: f64,
    ) -> PyResult<(Vec<f64>, Vec<String>)> {
        let stats = self.inspect(py, grads, loss_scale)?;
        Ok((stats.to_summary(), stats.nonfinite().to_vec()))
    }
}

impl Engine {
    fn inspect(
        &mut self,
        py: Python<'_>,
        grads: Vec<(String, Bound<'_, PyAny>)>,
        loss_scale: f64,
    ) -> PyResult<GradStats> {
        let mut reader = Reader::new(py)?;
        let held = grads
            .into_iter()
            .map(|(name, grad)| reader.input(&name, "gradient", grad).map(|grad| (name, grad)));
        let held = held.collect::<PyResult<Vec<_>>>()?;
        let tensors = held.iter().map(|(name, grad)| {
            // SAFETY: they are only read, and as in `run` no other thread may write them.
            Ok((&**name, unsafe { grad.lend(false) }.map_err(raise_in(name))?))
        });
        let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
        py.detach(|| self.0.inspect(tensors, loss_scale)).map_err(raise)
    }

    fn apply(
        &mut self,
        tasks: Vec<Task<'_>>,
        request: Request<'_>,
        unscaled: bool,
    ) -> Result<Report> {
        if unscaled && request.job.is_none() {
            let grads =
                tasks.iter().filter_map(|task| Some((task.name, task.grad.as_ref()?.share())));
            check_unscaled(&self.0.inspect(grads, 1.0)?)?;
        }
        self.0.run(tasks, request)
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

/// Zero is the same at any scale.
pub(super) fn check_unscaled(stats: &GradStats) -> Result<()> {
    ensure!(
        stats.norm() == 0.0,
        InvalidInput,
        "the guard has a loss scale, so gradients must come from optimizer.scale(loss).backward()"
    );
    Ok(())
}

fn read_guard(group: &Bound<'_, PyDict>) -> PyResult<GuardState> {
    let saved = group.get_item(intern!(group.py(), "guard_counters"))?;
    let saved = saved.map(|saved| saved.extract()).transpose()?;
    guard_state(&group.as_any().get_item(intern!(group.py(), "guard"))?, saved)
}

/// What clipping multiplies gradients by.
#[pyfunction]
pub fn clip_multiplier(norm: f64, max_norm: f64, eps: f64) -> PyResult<f64> {
    surefoot::clip_multiplier(norm, max_norm, eps).map_err(raise)
}
