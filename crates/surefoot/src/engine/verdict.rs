//! What is decided before an action writes anything: whether it goes ahead, under which clip, and
//! what the user is told.

use surefoot_kernels::{Result, ensure};

use super::{Action, Engine, GuardState, Task};
use crate::guard::{MAX_BAD_STEPS, Verdict};
use crate::{GradStats, Report};

/// The kinds of warning. An engine gives each once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Warning {
    Zeroed,
    SkippedStep,
    SkippedEstimate,
}

impl Engine {
    /// The report so far, and the guard as it will be afterwards. `given` stands in for the
    /// statistics of the tasks' own gradients.
    pub(super) fn judge(
        &mut self,
        tasks: &mut [Task<'_>],
        action: Action,
        guard: Option<&GuardState>,
        given: Option<&GradStats>,
        loss_scale: f64,
    ) -> Result<(Report, Option<GuardState>)> {
        let spoilt = self.measure_layers(tasks)?;
        let measure = |engine: &mut Self| {
            let grads =
                tasks.iter().filter_map(|task| Some((task.name, task.grad.as_ref()?.share())));
            given.cloned().map_or_else(|| engine.inspect(grads, loss_scale), Ok)
        };
        match (action, guard) {
            (Action::Step, Some(guard)) => {
                let mut stats = measure(self)?;
                if let Some(spoilt) = spoilt.filter(|_| stats.is_finite()) {
                    stats.merge(&spoilt);
                }
                let (verdict, next) = guard.judge(&stats)?;
                Ok((Report::new(Some(verdict), Some(stats)), Some(next)))
            }
            (Action::Step, None) => {
                if self.bad_steps.is_at_limit()? {
                    let stats = spoilt.clone().map_or_else(|| measure(self), Ok)?;
                    if !stats.is_finite() {
                        let why = format!(", as in each of the last {MAX_BAD_STEPS} steps");
                        return Err(stats.refusal(&why));
                    }
                }
                // Curvature that is not finite would spoil every later step.
                Ok((Report::new(spoilt.is_some().then_some(Verdict::Skip), spoilt), None))
            }
            (Action::Hessian | Action::HessianFromGradient(_), _) => {
                let stats = measure(self)?;
                let verdict = match guard {
                    Some(guard) if !stats.is_finite() && guard.raises() => {
                        return Err(stats.refusal(", so it gives no estimate of the Hessian"));
                    }
                    _ if !stats.is_finite() => Verdict::Skip,
                    Some(guard) if action != Action::Hessian => Verdict::Apply(guard.clip(&stats)?),
                    _ => Verdict::Apply(1.0),
                };
                Ok((Report::new(Some(verdict), Some(stats)), None))
            }
            _ => Ok((Report::new(None, None), None)),
        }
    }

    /// Refuses a step for which the caller should have supplied some state by now.
    pub(super) fn check_supplied(&mut self, tasks: &[Task<'_>]) -> Result<()> {
        let due = tasks.iter().find_map(|task| {
            let supplied = task.algorithm.method().supplied_slot()?;
            (task.counters.step + 1 == supplied.due_at_step).then_some(supplied)
        });
        let Some(supplied) = due else { return Ok(()) };
        let slots = tasks.iter().flat_map(|task| {
            let found = task.slots.iter().filter(|slot| slot.spec.name == supplied.name);
            found.map(|slot| (task.name, slot.tensor.share()))
        });
        let stats = self.inspect(slots, 1.0)?;
        ensure!(
            stats.max_abs() > 0.0 || stats.elements() == 0,
            InvalidInput,
            "{}",
            supplied.advice
        );
        Ok(())
    }

    /// The warning that this action's report is to carry. `guard` is as it was before the action.
    pub(super) fn warning(
        &mut self,
        report: &Report,
        action: Action,
        guard: Option<&GuardState>,
    ) -> Option<String> {
        let is_explained =
            action != Action::Hessian && guard.is_some_and(GuardState::is_finding_scale);
        let (kind, name) = match action {
            _ if !report.skipped() => (Warning::Zeroed, Some(self.bad_steps.first()?)),
            _ if is_explained => return None,
            Action::Step => (Warning::SkippedStep, report.nonfinite().first().map(|it| &**it)),
            _ => (Warning::SkippedEstimate, report.nonfinite().first().map(|it| &**it)),
        };
        if self.warned.contains(&kind) {
            return None;
        }
        self.warned.push(kind);
        let what = match kind {
            Warning::Zeroed => {
                "the gradient has elements that are not finite, which count as 0; a guard would skip \
                 such a step whole"
            }
            Warning::SkippedStep => "the gradient is not finite, so the step was skipped",
            Warning::SkippedEstimate => "the Hessian's estimate is not finite, so it was skipped",
        };
        let subject = name.map_or(String::new(), |name| format!("parameter {name:?}: "));
        Some(format!("{subject}{what}. Only each step's report will tell of later ones."))
    }
}
