//! The step itself, over state that the caller owns. [`Optimizer`](crate::Optimizer) and the other
//! fronts are written on this. It is not a stable interface.
//!
//! A front takes a [`StepPlan`] from [`Engine::plan`], adds each parameter with the slots that the
//! plan asks for, and calls [`Engine::run`]. It keeps new slots only if that succeeds and does not
//! skip. The phases of a run are those of [`Step`], which a front can also call by itself.

mod apply;
mod class;
mod estimate;
mod headroom;
mod layers;
mod overlap;
mod parts;
mod plan;
mod step;

use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::program::Runner;
pub use surefoot_kernels::program::{Reduction, Transport};
use surefoot_kernels::{Result, ensure};

pub use crate::guard::{GuardCounters, GuardState, NormHistory, spike_sources};
pub use crate::kfac::{Form, Observation, Sums};
pub use crate::method::{Action, Shard, Sharding};
pub use crate::param::Gradient;
pub use crate::precision::{Precision, SHORTEST_8BIT_VECTOR};
pub use crate::report::QueuedStep;
pub use crate::state::{Counters, SlotSpec, WEIGHT_SLOTS};
pub use crate::width::{eight_bit_slots, is_other_width, recode};
pub use class::{Setup, kfac_options, slot_specs};
pub use estimate::Ranks;
pub use parts::{Parts, check_parts};
pub use plan::StepPlan;
pub use step::{Request, Step};

/// An optimizer as checkpoints hold it, for a front that keeps its own state.
pub mod saved {
    pub use crate::checkpoint::contents::*;
    pub use crate::checkpoint::fit::*;
}

use crate::guard::{BadSteps, Control, Inspector};
use crate::report::Warning;
use crate::{GradStats, Report, Tensor};

/// What steps keep from one to the next, other than the parameters' state.
#[derive(Default)]
pub struct Engine {
    /// Whether steps give [`Report::monitored`].
    pub is_monitoring: bool,
    /// The last step's plan, without its tensors.
    plan: StepPlan<'static>,
    runner: Runner,
    inspector: Inspector,
    control: Control,
    interrupted: bool,
    bad_steps: BadSteps,
    warned: Vec<Warning>,
}

impl Engine {
    /// A plan with no parameters yet. It starts from the last one that was [kept](Self::keep).
    pub fn plan<'a>(&mut self, action: Action) -> StepPlan<'a> {
        self.plan.renewed(action)
    }

    /// Keeps what a plan has worked out, for the next.
    pub fn keep(&mut self, mut plan: StepPlan<'_>) {
        self.plan = plan.renewed(Action::Step);
    }

    /// Applies a plan's action to all of its parameters, or to none. The report may be of a
    /// [`QueuedStep`].
    pub fn run(&mut self, mut plan: StepPlan<'_>, request: Request<'_>) -> Result<Report> {
        let mut step = self.begin(plan.action, request)?;
        let report = step.queue(&mut plan).transpose().unwrap_or_else(|| {
            step.measure(&mut plan)?;
            step.apply(&mut plan)?;
            Ok(step.finish())
        });
        self.keep(plan);
        report
    }

    /// Waits for a step's verdict. Gives the report, and the guard as the step has left it.
    pub fn settle<'s>(&mut self, step: &'s QueuedStep) -> Result<(&'s Report, &'s GuardState)> {
        let (report, guard) = step.outcome();
        self.warned.extend(report.warning().and(report.skip_warning(false)).map(|(kind, _)| kind));
        // Nobody knows whether it was applied.
        self.interrupted |= guard.is_err();
        Ok((report, guard.as_ref().map_err(Clone::clone)?))
    }

    /// Refuses a plan that [`run`](Self::run) would refuse whatever its gradients hold, and gets
    /// the memory for it. Processes that step together do this before they agree to go ahead.
    pub fn rehearse(&mut self, mut plan: StepPlan<'_>) -> Result<()> {
        self.begin(plan.action, Request::default())?.rehearse(&mut plan)?;
        self.keep(plan);
        Ok(())
    }

    /// One read-only pass over gradients that were computed at `loss_scale`.
    pub fn inspect<'a>(
        &mut self,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
        loss_scale: f64,
    ) -> Result<GradStats> {
        self.inspector.inspect(grads, loss_scale)
    }

    /// Adds an observation to a layer's two sums, or for the first of a step overwrites them.
    pub fn observe<'a>(
        &mut self,
        sums: [Tensor<'a>; 2],
        observation: Observation<'a>,
        is_first: bool,
    ) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        observation.add_to(&mut self.runner, sums, is_first)
    }

    /// Refuses to go on from state that was half written.
    pub fn check_whole(&self) -> Result<()> {
        ensure!(
            !self.interrupted,
            Interrupted,
            "an earlier failure left weights or state half written; load a checkpoint to go on"
        );
        Ok(())
    }

    /// Says whether the state is half written: not, once a checkpoint has been loaded.
    pub fn set_interrupted(&mut self, interrupted: bool) {
        self.interrupted = interrupted;
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("interrupted", &self.interrupted).finish_non_exhaustive()
    }
}
