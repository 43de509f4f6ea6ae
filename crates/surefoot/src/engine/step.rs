//! The phases of an action: begin, measure, apply and finish. Only `apply` writes.

use std::sync::Arc;

use surefoot_kernels::device::DeviceId;
use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::Transport;
use surefoot_kernels::{Result, error};

use super::apply::Shared;
use super::class::Class;
use super::estimate::{self, Ranks};
use super::plan::StepPlan;
use super::{Engine, apply, headroom, layers};
use crate::guard::{GuardState, MAX_BAD_STEPS, Verdict};
use crate::method::{Action, MonitoredSums};
use crate::options::POSITIVE;
use crate::report::{QueuedStep, Warning};
use crate::{Dtype, GradStats, Report};

/// What an action is given besides its parameters.
#[derive(Default)]
pub struct Request<'a> {
    /// Judges a step, and knows the loss scale. Changed only if the action is not refused.
    pub guard: Option<&'a mut GuardState>,
    /// What to judge by, if not by the plan's own gradients.
    pub stats: Option<&'a GradStats>,
    /// Reaches the processes that have the other shards.
    pub transport: Option<&'a mut Transport<'a>>,
    /// Reaches the processes that share Prodigy's estimate.
    pub ranks: Option<Ranks<'a>>,
    /// Multiplies every learning rate.
    pub lr_scale: Option<f64>,
}

/// Whether the caller has supplied the state that only it can, once that is due.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Supply {
    #[default]
    NotDue,
    Found,
    /// With the advice to give.
    Missing(&'static str),
}

/// An action that has begun.
///
/// Call [`measure`](Self::measure) once, [`apply`](Self::apply) on any subsets of the parameters in
/// any order, and then [`finish`](Self::finish). A plan's tensors are in use only during a call.
pub struct Step<'e, 'r> {
    engine: &'e mut Engine,
    action: Action,
    request: Request<'r>,
    report: Report,
    /// The guard as it will be afterwards.
    next_guard: Option<GuardState>,
    is_measured: bool,
    /// Whether the verdict is in the engine's control.
    is_controlled: bool,
    _mode: DefaultFloatMode,
}

impl Engine {
    /// The first phase of an action.
    pub fn begin<'r>(&mut self, action: Action, request: Request<'r>) -> Result<Step<'_, 'r>> {
        self.check_whole()?;
        if let Action::HessianFromGradient(factor) = action {
            POSITIVE.check("the Hessian's factor", &factor)?;
        }
        Ok(Step::new(self, action, request))
    }
}

impl<'e, 'r> Step<'e, 'r> {
    pub(super) fn new(engine: &'e mut Engine, action: Action, request: Request<'r>) -> Self {
        let (report, _mode) = (Report::new(None, None), DefaultFloatMode::enter());
        Self {
            engine,
            action,
            request,
            report,
            next_guard: None,
            is_measured: false,
            is_controlled: false,
            _mode,
        }
    }

    /// Decides whether the action goes ahead, and under which clip. Where that takes a look at the
    /// gradients, the plan must have all of them, or the request their statistics.
    pub fn measure(&mut self, plan: &mut StepPlan<'_>) -> Result<()> {
        self.check_supply(plan)?;
        self.judge(plan)
    }

    /// [`measure`](Self::measure), for a plan that may be only a part of the step.
    pub(super) fn judge(&mut self, plan: &mut StepPlan<'_>) -> Result<()> {
        self.check(plan)?;
        let (loss_scale, engine) = (self.loss_scale(), &mut *self.engine);
        let nonfinite_curvature = layers::measure(plan, &mut engine.runner)?;
        let (given, guard) = (self.request.stats, self.request.guard.as_deref());
        let mut measure = || {
            given
                .cloned()
                .map_or_else(|| engine.inspector.inspect(plan.gradients(), loss_scale), Ok)
        };
        self.report = match (self.action, guard) {
            (Action::Step, Some(guard)) => {
                let mut stats = measure()?;
                if let Some(nonfinite_curvature) = nonfinite_curvature.filter(|_| stats.is_finite())
                {
                    stats.merge(&nonfinite_curvature);
                }
                let (report, next) = Report::judged(guard, stats)?;
                self.next_guard = Some(next);
                report
            }
            (Action::Step, None) => {
                if engine.bad_steps.is_at_limit()? {
                    let stats = nonfinite_curvature.clone().map_or_else(measure, Ok)?;
                    if !stats.is_finite() {
                        return Err(stats
                            .refusal(&format!(", as in each of the last {MAX_BAD_STEPS} steps")));
                    }
                }
                // Curvature that is not finite would stay in the factors for good.
                Report::new(
                    nonfinite_curvature.is_some().then_some(Verdict::Skip),
                    nonfinite_curvature,
                )
            }
            (Action::Hessian | Action::HessianFromGradient(_), _) => {
                let stats = measure()?;
                let verdict = match guard {
                    Some(guard) if !stats.is_finite() && guard.raises() => {
                        return Err(stats.refusal(", so it gives no estimate of the Hessian"));
                    }
                    _ if !stats.is_finite() => Verdict::Skip,
                    Some(guard) if self.action != Action::Hessian => {
                        Verdict::Apply(guard.clip(&stats)?)
                    }
                    _ => Verdict::Apply(1.0),
                };
                Report::new(Some(verdict), Some(stats))
            }
            _ => Report::new(None, None),
        };
        self.is_measured = true;
        Ok(())
    }

    /// Applies the action to all of a plan's parameters or to none, unless it is being skipped.
    /// K-FAC's layers must come in the plan that was measured.
    pub fn apply(&mut self, plan: &mut StepPlan<'_>) -> Result<()> {
        assert!(self.is_measured, "the guard has not seen the gradients");
        if self.report.skipped() { Ok(()) } else { self.run(plan, false) }
    }

    /// Updates the guard, and says what happened.
    pub fn finish(mut self) -> Report {
        if self.action == Action::Step && self.request.guard.is_none() {
            // The names that all ranks agreed on take the place of this rank's own.
            if let Some(stats) = self.request.stats {
                self.report.nonfinite = stats.nonfinite().to_vec().into();
            }
            self.engine.bad_steps.push(self.report.nonfinite.clone(), self.report.skipped());
        }
        self.report.warning = self.warning();
        if let (Some(guard), Some(next)) = (self.request.guard, self.next_guard) {
            *guard = next;
        }
        self.report
    }

    pub(super) fn rehearse(&mut self, plan: &mut StepPlan<'_>) -> Result<()> {
        self.check_supply(plan)?;
        self.check(plan)?;
        self.run(plan, true)
    }

    /// Leaves the guard and the engine's counts for a later [`finish`](Self::finish).
    pub(super) fn into_report(self) -> Report {
        self.report
    }

    /// Takes in what the parts of the step have found, in place of measuring and applying.
    pub(super) fn take_parts(&mut self, stats: GradStats, parts: Report) {
        // A guard has refused any part that was not finite, so it has no cause to refuse now.
        if let Some(Ok((report, next))) =
            self.request.guard.as_ref().map(|it| Report::judged(it, stats))
        {
            (self.report, self.next_guard) = (report, Some(next));
        }
        self.report.add_part(parts);
    }

    /// Takes a whole guarded step without waiting for the verdict, if a GPU can reach that by itself.
    pub(super) fn queue(&mut self, plan: &mut StepPlan<'_>) -> Result<Option<Report>> {
        let guard = self
            .request
            .guard
            .as_deref()
            .filter(|_| self.action == Action::Step && self.request.stats.is_none());
        let Some(guard) = guard.filter(|it| it.cannot_refuse() && !self.engine.is_monitoring)
        else {
            return Ok(None);
        };
        let place = plan.tensors.first().map_or(DeviceId::Cpu, |it| it.place());
        // New slots would have to be dropped after a skip, and an `f64` norm can overflow.
        let can_queue = place != DeviceId::Cpu
            && plan.classes.iter().all(Class::has_only_sweeps)
            && plan
                .params
                .iter()
                .all(|param| param.new_slots == 0 && plan.classes[param.class].counters.step > 0)
            && plan.tensors.iter().all(|it| it.place() == place)
            && plan.gradients().all(|(_, grad)| grad.dtype() != Dtype::F64);
        if !can_queue {
            return Ok(None);
        }
        let guard = guard.clone();
        self.check_supply(plan)?;
        self.check(plan)?;
        let Engine { inspector, control, warned, .. } = &mut *self.engine;
        let (sums, stats) = inspector.queue(plan.gradients(), guard.loss_scale())?;
        control.judge(&guard, sums)?;
        let warned = warned.clone();
        let counters = plan.params.iter().map(|param| param.counters.clone()).collect();
        self.is_controlled = true;
        self.run(plan, false)?;
        let mut report = Report::new(None, None);
        report.queued = Some(Arc::new(QueuedStep::new(stats, guard, warned, counters)));
        Ok(Some(report))
    }

    /// Compiles and allocates for a plan, and then runs it unless this is a rehearsal.
    fn run(&mut self, plan: &mut StepPlan<'_>, is_rehearsal: bool) -> Result<()> {
        plan.check_overlap()?;
        let clip = self.report.clip().unwrap_or(1.0);
        let scale = GradientScale { unscale: 1.0 / self.loss_scale(), clip };
        let (Engine { runner, interrupted, control, is_monitoring, .. }, has_products) =
            (&mut *self.engine, plan.has_products());
        let (is_step, lr_scale) =
            (self.action == Action::Step, self.request.lr_scale.unwrap_or(1.0));
        let mut shared = Shared { scale, lr_scale, estimates: Default::default(), monitored: None };
        if is_step {
            shared.estimates =
                estimate::renew(plan, runner, shared, self.request.ranks.as_mut(), is_rehearsal)?;
        }
        if *is_monitoring && (is_step || self.action == Action::Finish) {
            shared.monitored = Some(MonitoredSums { has_gradient: is_step, ..Default::default() });
        }
        let control = control.buffer().filter(|_| self.is_controlled);
        let outcome = apply::run(plan, runner, &shared, control, |run| {
            let go_ahead = || {
                has_products.then(headroom::check).transpose()?;
                // The first write comes next, so whatever cuts the run short leaves this set.
                *interrupted = !is_rehearsal;
                Ok(!is_rehearsal)
            };
            run.execute_if(go_ahead, self.request.transport.as_deref_mut())
        })?;
        *interrupted = false;
        if !is_rehearsal {
            apply::commit(plan, runner, &shared, &mut self.report);
            self.report.fallbacks += outcome.fallbacks;
            // Gradients that have been measured are known to be finite.
            if self.report.stats().is_none() {
                self.report.nonfinite =
                    std::mem::take(&mut self.report.nonfinite).and(outcome.nonfinite);
                self.report.mark_nonfinite_gradients();
            }
        }
        Ok(())
    }

    fn loss_scale(&self) -> f64 {
        let is_scaled = matches!(self.action, Action::Step | Action::HessianFromGradient(_));
        self.request.guard.as_deref().filter(|_| is_scaled).map_or(1.0, GuardState::loss_scale)
    }

    /// Refuses what is wrong with a plan as a whole.
    fn check(&mut self, plan: &mut StepPlan<'_>) -> Result<()> {
        assert_eq!(plan.action, self.action, "the plan is of another action");
        plan.check_overlap()?;
        plan.has_products().then(headroom::check).unwrap_or(Ok(()))
    }

    fn check_supply(&mut self, plan: &StepPlan<'_>) -> Result<()> {
        match self.supply(plan, Supply::NotDue)? {
            Supply::Missing(advice) => Err(error!(InvalidInput, "{advice}")),
            _ => Ok(()),
        }
    }

    /// What a plan adds to the `earlier` findings of its step.
    pub(super) fn supply(&mut self, plan: &StepPlan<'_>, earlier: Supply) -> Result<Supply> {
        let due =
            plan.classes.iter().filter(|it| it.action == Some(Action::Step)).find_map(|class| {
                let supplied = class.applied.method().supplied_slot()?;
                (class.counters.step + 1 == supplied.due_at_step).then_some(supplied)
            });
        let Some(supplied) = due.filter(|_| earlier != Supply::Found) else { return Ok(earlier) };
        let slots = plan.params.iter().flat_map(|param| {
            let found = plan.slots_of(param).filter(|(spec, _)| spec.name == supplied.name);
            found.map(|(_, slot)| (param.name, slot.share()))
        });
        let stats = self.engine.inspect(slots, 1.0)?;
        Ok(match () {
            () if stats.elements() == 0 => earlier,
            () if stats.max_abs() > 0.0 => Supply::Found,
            () => Supply::Missing(supplied.advice),
        })
    }

    /// The warning that the report is to carry.
    fn warning(&mut self) -> Option<String> {
        let is_explained = self.action != Action::Hessian
            && self.request.guard.as_deref().is_some_and(GuardState::is_finding_scale);
        let (kind, name) = match self.report.skip_warning(is_explained) {
            _ if !self.report.skipped() => (Warning::Zeroed, Some(self.engine.bad_steps.first()?)),
            Some((_, name)) if self.action != Action::Step => (Warning::SkippedEstimate, name),
            warning => warning?,
        };
        if self.engine.warned.contains(&kind) {
            return None;
        }
        self.engine.warned.push(kind);
        Some(kind.text(name))
    }
}
