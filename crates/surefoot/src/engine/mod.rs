//! The step itself, over state that the caller owns. [`Optimizer`](crate::Optimizer) and the other
//! fronts are written on this. It is not a stable interface.
//!
//! A front asks [`slot_specs`] what each parameter needs, makes the slots that are missing, and
//! calls [`Engine::run`]. It keeps the new slots only if that succeeds and does not skip.

mod headroom;
mod layers;
mod shard;
mod validate;
mod verdict;

use smallvec::SmallVec;
use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::{Program, RECORDING_BATCH, Runner};
use surefoot_kernels::{Result, ensure, pool};

pub use crate::guard::{GuardCounters, GuardState};
pub use crate::kfac::{Form, LayerTask, Observation, Sums};
pub use crate::method::{Action, Counters, Reach, SlotSpec, SlotSpecs};
pub use crate::precision::Precision;
pub use shard::{Collective, Shard};

/// An optimizer as checkpoints hold it, for a front that keeps its own state.
pub mod saved {
    pub use crate::checkpoint::contents::*;
    pub use crate::checkpoint::fit::*;
}

use crate::guard::{BadSteps, Summing};
use crate::method::{Clock, MASTER, SlotList, Step};
use crate::{Algorithm, Dtype, GradStats, Report, Rounding, Tensor};
use verdict::Warning;

/// One parameter with everything that a step needs of it.
pub struct Task<'a> {
    /// What errors and reports call it.
    pub name: &'a str,
    /// Its algorithm.
    pub algorithm: &'a Algorithm,
    /// How it is stored.
    pub precision: Precision,
    /// The weight, writable.
    pub weight: Tensor<'a>,
    /// The gradient. Only `Allocate`, `Eval` and `Train` go without.
    pub grad: Option<Tensor<'a>>,
    /// One for each of the [`slot_specs`].
    pub slots: SmallVec<[Slot<'a>; 4]>,
    /// Changed only if the action is applied.
    pub counters: &'a mut Counters,
    /// Where the weight lies in the whole tensor, if it is a shard.
    pub shard: Option<&'a Shard>,
    /// The layer that it is the weight of, in a step. [`Form::list_slots`] then adds to its slots.
    pub layer: Option<Box<LayerTask<'a>>>,
}

/// One slot of a [`Task`].
pub struct Slot<'a> {
    /// What [`slot_specs`] asked for.
    pub spec: &'a SlotSpec,
    /// Its elements, writable.
    pub tensor: Tensor<'a>,
    /// Whether it was made for this call.
    pub fresh: bool,
}

/// The slots that an action needs for a weight. An action other than a step that needs none has
/// nothing to do with this parameter.
pub fn slot_specs(
    algorithm: &Algorithm,
    precision: Precision,
    action: Action,
    shape: &[usize],
    dtype: Dtype,
    counters: &Counters,
) -> Result<SlotSpecs> {
    let moment_dtype = precision.moment_dtype(dtype)?;
    let mut list = SlotList { shape, dtype, counters, moment_dtype, specs: SlotSpecs::new() };
    match action.has_slots_of_step() {
        true => algorithm.method().slots(&mut list)?,
        false => algorithm.method().action_slots(action, &mut list)?,
    }
    let is_swap = matches!(action, Action::Eval | Action::Train) && !list.specs.is_empty();
    let reads_weight = action.has_slots_of_step() || is_swap;
    if reads_weight && dtype.is_half() && precision.rounding == Rounding::Master {
        list.exact(MASTER, shape);
    }
    Ok(list.specs)
}

/// What one call of [`Engine::run`] is to do.
pub struct Request<'a> {
    /// The action.
    pub action: Action,
    /// Judges a step, and knows the loss scale. Changed only if the call succeeds.
    pub guard: Option<&'a mut GuardState>,
    /// What the guard judges by, if not by the tasks' own gradients.
    pub stats: Option<&'a GradStats>,
    /// The other processes, if they take part. What they agree on stands in for `stats`.
    pub job: Option<&'a mut dyn Collective>,
    /// Multiplies every learning rate.
    pub lr_scale: f64,
}

/// Scratch memory, and the knowledge of whether the state can be trusted.
#[derive(Debug, Default)]
pub struct Engine {
    runner: Runner,
    interrupted: bool,
    bad_steps: BadSteps,
    warned: Vec<Warning>,
}

impl Engine {
    /// One read-only pass over gradients that were computed at `loss_scale`.
    pub fn inspect<'a>(
        &mut self,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
        loss_scale: f64,
    ) -> Result<GradStats> {
        let _mode = DefaultFloatMode::enter();
        GradStats::measure(&mut self.runner, grads, loss_scale, Summing::All)
    }

    /// Applies an action to every task, or to none.
    pub fn run(&mut self, mut tasks: Vec<Task<'_>>, request: Request<'_>) -> Result<Report> {
        let Request { action, guard, stats, mut job, lr_scale } = request;
        let _mode = DefaultFloatMode::enter();
        self.check_whole()?;
        validate::tasks(&tasks, action)?;
        match action {
            Action::Allocate => return Ok(allocate(tasks)),
            Action::Step => self.check_supplied(&tasks)?,
            _ => {}
        }
        let check_room = headroom::check_for(&tasks);
        check_room()?;
        let agreed = job.as_mut().map(|job| job.agree()).transpose()?;
        let stats = agreed.as_ref().or(stats);

        let loss_scale = match action {
            Action::Step | Action::HessianFromGradient(_) => {
                guard.as_deref().map_or(1.0, GuardState::loss_scale)
            }
            _ => 1.0,
        };
        let (mut report, next_guard) =
            self.judge(&mut tasks, action, guard.as_deref(), stats, loss_scale)?;

        if !report.skipped() {
            let scale =
                GradientScale { unscale: 1.0 / loss_scale, clip: report.clip().unwrap_or(1.0) };
            self.apply(tasks, action, (scale, lr_scale), job, check_room, &mut report)?;
        }
        if action == Action::Step && guard.is_none() {
            // This process has found only its own part of what the job has.
            if let Some(agreed) = &agreed {
                report.nonfinite = agreed.nonfinite().to_vec().into();
            }
            self.bad_steps.push(report.nonfinite.clone(), report.skipped());
        }
        report.warning = self.warning(&report, action, guard.as_deref());
        if let (Some(guard), Some(next)) = (guard, next_guard) {
            *guard = next;
        }
        Ok(report)
    }

    fn apply(
        &mut self,
        mut tasks: Vec<Task<'_>>,
        action: Action,
        (scale, lr_scale): (GradientScale<f64>, f64),
        mut job: Option<&mut dyn Collective>,
        check_room: fn() -> Result<()>,
        report: &mut Report,
    ) -> Result<()> {
        let (mut of_layers, layers) = layers::record(layers::take(&mut tasks), scale, lr_scale);
        let mut recorded = pool::map(tasks, RECORDING_BATCH, |task| {
            let (step, counters) = record(task, action, scale, lr_scale);
            (step.program, counters, step.clock.counters)
        });
        let others = recorded.iter_mut().map(|(program, ..)| program);
        let prepared = self.runner.prepare(of_layers.iter_mut().chain(others));
        let prepared = prepared.and_then(|prepared| check_room().map(|()| prepared));
        let all_ready = job.as_mut().map_or(Ok(()), |job| job.ready(prepared.is_ok()));
        let prepared = prepared.and_then(|prepared| all_ready.map(|()| prepared))?;

        // The first write is in here, so whatever cuts this short leaves the flag set.
        self.interrupted = true;
        let outcome = match job {
            Some(job) => prepared.run_with_peers(&mut |peers, numbers| job.sum(peers, numbers))?,
            None => prepared.run()?,
        };
        self.interrupted = false;

        recorded.into_iter().for_each(|(_, counters, next)| *counters = next);
        report.fallbacks = outcome.fallbacks;
        // Gradients that have been measured are known to be finite.
        if report.stats().is_none() {
            report.nonfinite = outcome.nonfinite;
        }
        layers.into_iter().for_each(|layer| layer.commit(&outcome.outputs, report));
        Ok(())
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

/// Gives each parameter the counters of one that is yet to take a step. The front has made the slots.
fn allocate(tasks: Vec<Task<'_>>) -> Report {
    for Task { algorithm, counters, layer, .. } in tasks {
        counters.fill_in(algorithm.method().scalars().iter().copied());
        counters.fill_in(layer.iter().flat_map(|layer| layer.form.initial_scalars()));
    }
    Report::new(None, None)
}

fn record<'a>(
    task: Task<'a>,
    action: Action,
    scale: GradientScale<f64>,
    lr_scale: f64,
) -> (Step<'a>, &'a mut Counters) {
    let method = task.algorithm.method();
    let (mut step, counters) = bind(program_for(&task, action, scale), task, action, lr_scale);
    match action {
        _ if step.whole_shape().contains(&0) => {}
        Action::Step => method.record(&mut step),
        _ if step.slots.is_empty() => {}
        _ => method.record_action(action, &mut step),
    }
    (step, counters)
}

fn program_for<'a>(task: &Task<'a>, action: Action, mut scale: GradientScale<f64>) -> Program<'a> {
    if action == Action::Step && task.algorithm.method().maximizes() {
        scale.clip = -scale.clip;
    }
    let mut program = Program::new(task.weight.device(), scale);
    if task.counters.stream != 0 {
        program.omit_salt();
    }
    if let Some(shard) = task.shard {
        program.number_as(shard.numbering(task.weight.shape()));
    }
    program
}

/// Takes a task's tensors into a program. Returns the counters that the step's are a copy of.
fn bind<'a>(
    mut program: Program<'a>,
    task: Task<'a>,
    action: Action,
    lr_scale: f64,
) -> (Step<'a>, &'a mut Counters) {
    let Task { name, algorithm, precision, weight, grad, slots, counters, shard, .. } = task;
    let own = || slots.iter().filter(|slot| slot.spec.name != MASTER).map(|slot| slot.fresh);
    let mut clock = Clock { counters: counters.clone(), fresh: own().any(|it| it), lr_scale };
    if action == Action::Step {
        // Moments that start from zero late in a run need their bias corrections all the same.
        if clock.fresh && own().all(|it| it) {
            clock.counters = Counters { stream: counters.stream, ..Counters::default() };
        }
        clock.fresh |= clock.counters.step == 0;
        clock.counters.step += 1;
        clock.counters.fill_in(algorithm.method().scalars().iter().copied());
    }
    let grad = grad.map(|grad| program.bind(grad));
    if let Some(grad) = grad.as_ref().filter(|_| action == Action::Step) {
        program.watch(grad, name);
    }
    let step = Step {
        weight: program.bind(weight),
        grad,
        slots: slots
            .into_iter()
            .map(|slot| (&*slot.spec.name, program.bind(slot.tensor)))
            .collect(),
        rounding: precision.rounding,
        seed: precision.seed,
        shard,
        program,
        clock,
    };
    (step, counters)
}
