//! A step that takes its parameters a few at a time, in separate calls, as a backward pass yields them.

use surefoot_kernels::{Result, ensure};

use super::Engine;
use super::plan::StepPlan;
use super::step::{Request, Step, Supply};
use crate::guard::GuardState;
use crate::method::Action;
use crate::{Algorithm, GradStats, Report};

/// What the parts of a step have found so far.
#[derive(Debug)]
pub struct Parts {
    stats: GradStats,
    report: Report,
    supply: Supply,
}

impl Default for Parts {
    fn default() -> Self {
        Self {
            stats: GradStats::default(),
            report: Report::new(None, None),
            supply: Supply::NotDue,
        }
    }
}

/// Refuses what needs all gradients before any weight moves.
pub fn check_parts<'a>(
    algorithms: impl IntoIterator<Item = &'a Algorithm>,
    guard: Option<&GuardState>,
) -> Result<()> {
    for algorithm in algorithms {
        let consequence = "so it cannot step during the backward pass";
        ensure!(
            algorithm.as_kfac().is_none(),
            InvalidOption,
            "kfac limits the step of all layers together, {consequence}"
        );
        ensure!(
            algorithm.as_prodigy().is_none(),
            InvalidOption,
            "prodigy finds its rate from all gradients, {consequence}"
        );
    }
    ensure!(
        guard.is_none_or(GuardState::judges_each_alone),
        InvalidOption,
        "a guard that clips or skips needs all gradients before any weight moves, so it cannot step \
         during the backward pass; use no guard, or one that raises and has no max_norm or spike"
    );
    Ok(())
}

impl Engine {
    /// Steps all of a plan's parameters or none, as one part of a step. The report is of that part.
    pub fn run_part(
        &mut self,
        parts: &mut Parts,
        mut plan: StepPlan<'_>,
        request: Request<'_>,
    ) -> Result<Report> {
        check_parts(plan.classes.iter().map(|class| &class.algorithm), request.guard.as_deref())?;
        let mut step = self.begin(Action::Step, request)?;
        let supply = step.supply(&plan, parts.supply)?;
        let outcome = step.judge(&mut plan).and_then(|()| step.apply(&mut plan));
        let report = step.into_report();
        self.keep(plan);
        outcome?;

        report.stats().inspect(|stats| parts.stats.merge(stats));
        parts.report.add_part(report.clone());
        parts.supply = supply;
        Ok(report)
    }

    /// Ends such a step: updates the guard, and says what happened.
    pub fn finish_parts(&mut self, parts: Parts, guard: Option<&mut GuardState>) -> Report {
        let mut step = Step::new(self, Action::Step, Request { guard, ..Request::default() });
        step.take_parts(parts.stats, parts.report);
        let mut report = step.finish();
        // No part could tell that all others lack it too, so it is too late to refuse.
        if let Supply::Missing(advice) = parts.supply {
            report.warning = Some(advice.into());
        }
        report
    }
}
