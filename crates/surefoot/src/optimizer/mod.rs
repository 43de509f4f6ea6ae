//! The optimizer that owns its state.

mod in_backward;
mod layers;
mod persist;
mod store;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use surefoot_kernels::classes::recycle;
use surefoot_kernels::{ErrorKind, Result, ensure, error, settings};

use crate::engine::{Action, Engine, GuardState, Precision, QueuedStep, Request, Setup, StepPlan};
use crate::options::{NON_NEGATIVE, RATE};
use crate::{Algorithm, Dtype, GradStats, Guard, Param, Report, Rounding, Schedule, Tensor};
pub use in_backward::InBackward;
pub use layers::Layer;
use layers::Layers;
use store::Store;

/// Turns gradients into new weights, and keeps the state that this takes.
///
/// State is keyed by parameter name, and made on a parameter's first step. The order in which
/// parameters are passed changes no bit, and one that is left out of a step stays as it is.
#[derive(Debug)]
pub struct Optimizer {
    /// The first is for every parameter that no other names.
    groups: Vec<Group>,
    group_of: HashMap<String, usize>,
    precision: Precision,
    guard: Option<GuardState>,
    schedule: Option<Schedule>,
    lr_scale: f64,
    steps: u64,
    store: Store,
    layers: Layers,
    engine: Engine,
    /// The last step, if it has been counted as applied while a GPU may yet have skipped it.
    queued: Option<Arc<QueuedStep>>,
    /// Memory for the list of a step's parameters.
    params: Vec<Param<'static>>,
}

#[derive(Debug)]
struct Group {
    algorithm: Algorithm,
    parameters: BTreeSet<String>,
    /// `lr` and `adamw_lr` as they were before [`Optimizer::set_lr`] first moved them together.
    base_rates: Option<[f64; 2]>,
}

impl Group {
    fn new(algorithm: Algorithm, parameters: BTreeSet<String>) -> Result<Self> {
        Ok(Self { algorithm: algorithm.validated_for_start()?, parameters, base_rates: None })
    }
}

impl Optimizer {
    /// An optimizer with one algorithm for every parameter, and no guard or schedule.
    pub fn new(algorithm: impl Into<Algorithm>) -> Result<Self> {
        settings::check()?;
        Ok(Self {
            groups: vec![Group::new(algorithm.into(), BTreeSet::new())?],
            group_of: HashMap::new(),
            precision: Precision::default(),
            guard: None,
            schedule: None,
            lr_scale: 1.0,
            steps: 0,
            store: Store::default(),
            layers: Layers::default(),
            engine: Engine::default(),
            queued: None,
            params: Vec::new(),
        })
    }

    /// Gives the named parameters another algorithm, or other options. Groups are numbered from 1
    /// in the order that they are added; group 0 has all other parameters.
    pub fn with_group(
        mut self,
        names: impl IntoIterator<Item = impl Into<String>>,
        algorithm: impl Into<Algorithm>,
    ) -> Result<Self> {
        self.add_group(names, algorithm)?;
        Ok(self)
    }

    /// As [`with_group`](Self::with_group), in mid-run. Returns the group's number.
    pub fn add_group(
        &mut self,
        names: impl IntoIterator<Item = impl Into<String>>,
        algorithm: impl Into<Algorithm>,
    ) -> Result<usize> {
        let group = Group::new(algorithm.into(), names.into_iter().map(Into::into).collect())?;
        let default = self.groups[0].algorithm.name();
        for name in &group.parameters {
            if let Some(other) = self.group_of.get(name) {
                return Err(
                    error!(InvalidOption, "it is already in group {other}").in_parameter(name)
                );
            }
            if self.store.contains(name) && group.algorithm.name() != default {
                return Err(
                    error!(Mismatch, "it already has the state of {default}").in_parameter(name)
                );
            }
            self.check_layout(name, &group.algorithm)?;
        }
        let number = self.groups.len();
        self.group_of.extend(group.parameters.iter().map(|name| (name.clone(), number)));
        self.groups.push(group);
        Ok(number)
    }

    /// Puts a guard in front of every step.
    pub fn with_guard(mut self, guard: Guard) -> Result<Self> {
        self.set_guard(guard)?;
        Ok(self)
    }

    /// As [`with_guard`](Self::with_guard), between a step and the next backward pass. The guard
    /// takes over the last one's counters, and its loss scale if that has the same options.
    pub fn set_guard(&mut self, guard: Guard) -> Result<()> {
        let new = GuardState::new(guard)?;
        self.settle()?;
        self.guard = Some(self.guard.as_ref().map_or(new.clone(), |old| new.succeeding(old)));
        Ok(())
    }

    /// Multiplies every group's learning rate by a factor that follows the count of applied steps.
    #[must_use]
    pub fn with_schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Chooses how `bf16` and `f16` weights are rounded. The default is stochastically.
    #[must_use]
    pub fn with_rounding(mut self, rounding: Rounding) -> Self {
        self.precision.rounding = rounding;
        self
    }

    /// Chooses the dtype of moments: `F32`, the default, `Bf16` for half the memory, or `U8` for
    /// 8-bit blocks and a quarter. An `f64` weight has `f64` moments, and is refused under the last two.
    pub fn with_state_dtype(mut self, dtype: Dtype) -> Result<Self> {
        ensure!(
            matches!(dtype, Dtype::F32 | Dtype::Bf16 | Dtype::U8),
            InvalidOption,
            "the state's dtype must be f32, bf16 or u8, got {dtype}"
        );
        self.precision.state_dtype = Some(dtype);
        Ok(self)
    }

    /// Seeds stochastic rounding and random probes. The default is 0. Replicas must share it.
    #[must_use]
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.precision.seed = seed;
        self
    }

    /// Changes all options of a group from the next step on. Its algorithm must stay the same, and
    /// so must options such as `block_size`, once a parameter has state that was laid out by them.
    pub fn set_options(&mut self, group: usize, options: impl Into<Algorithm>) -> Result<()> {
        let (old, new) = (self.algorithm(group)?.name(), options.into().validated()?);
        ensure!(old == new.name(), Mismatch, "group {group} uses {old}, not {}", new.name());
        if !new.layout_options().is_empty() {
            let is_member = |name: &&str| self.group_number(name) == group;
            let first = self.parameter_names().find(is_member);
            first.map_or(Ok(()), |name| self.check_layout(name, &new))?;
        }
        (self.groups[group].algorithm, self.groups[group].base_rates) = (new, None);
        Ok(())
    }

    /// Refuses to move a parameter to options under which its state would be misread.
    fn check_layout(&self, name: &str, new: &Algorithm) -> Result<()> {
        if !self.store.contains(name) {
            return Ok(());
        }
        let old = &self.groups[self.group_number(name)].algorithm;
        new.check_layout(old).map_err(|error| error.in_parameter(name))
    }

    /// Changes a group's `lr`. Under Muon and K-FAC, `adamw_lr` keeps its ratio to it, unless the
    /// group was given an `lr` of 0.
    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        RATE.check("lr", &lr)?;
        let mut algorithm = self.algorithm(group)?.clone();
        let own =
            || Some([algorithm.method().common().lr, algorithm.options()["adamw_lr"].as_f64()?]);
        let base_rates = self.groups[group].base_rates.or_else(own);
        if let Some([base, adamw_lr]) = base_rates.filter(|[base, _]| *base > 0.0) {
            algorithm.set("adamw_lr", (adamw_lr * (lr.max(0.0) / base)).into())?;
        }
        algorithm.set("lr", lr.max(0.0).into())?;
        self.set_options(group, algorithm)?;
        self.groups[group].base_rates = base_rates;
        Ok(())
    }

    /// A group's learning rate, before [`lr_factor`](Self::lr_factor).
    pub fn lr(&self, group: usize) -> Result<f64> {
        Ok(self.algorithm(group)?.method().common().lr)
    }

    /// A group's algorithm and options.
    pub fn algorithm(&self, group: usize) -> Result<&Algorithm> {
        let last = self.groups.len() - 1;
        ensure!(group <= last, InvalidOption, "there is no group {group}; the last is {last}");
        Ok(&self.groups[group].algorithm)
    }

    /// The names of the parameters that have state, in order.
    pub fn parameter_names(&self) -> impl Iterator<Item = &str> {
        BTreeSet::from_iter(self.store.states.keys()).into_iter().map(String::as_str)
    }

    /// Multiplies every group's learning rate by this, on top of any schedule. It starts at 1.
    pub fn set_lr_scale(&mut self, scale: f64) -> Result<()> {
        RATE.check("the learning rate's scale", &scale)?;
        self.lr_scale = scale.max(0.0);
        Ok(())
    }

    /// What [`set_lr_scale`](Self::set_lr_scale) last set.
    pub fn lr_scale(&self) -> f64 {
        self.lr_scale
    }

    /// What the next step multiplies learning rates by: the scale times the schedule's factor.
    pub fn lr_factor(&self) -> f64 {
        self.lr_scale * self.schedule.as_ref().map_or(1.0, |schedule| schedule.factor(self.steps()))
    }

    /// The number of steps that were applied, and so neither skipped nor refused.
    pub fn steps(&self) -> u64 {
        self.steps - u64::from(self.skipped_on_gpu().is_some())
    }

    /// The number of steps that the guard has skipped.
    pub fn skipped_steps(&self) -> u64 {
        self.settled_guard().map_or(0, |guard| guard.counters().skipped)
    }

    /// What to multiply the next loss by before its backward pass: 1, unless the guard scales.
    pub fn loss_scale(&self) -> f64 {
        let guard = self.guard.as_ref();
        let can_have_changed = guard.is_some_and(GuardState::has_dynamic_scale);
        (if can_have_changed { self.settled_guard() } else { guard })
            .map_or(1.0, GuardState::loss_scale)
    }

    /// The guard after any queued step, for which this waits.
    fn settled_guard(&self) -> Option<&GuardState> {
        self.queued.as_ref().and_then(|step| step.outcome().1.as_ref().ok()).or(self.guard.as_ref())
    }

    /// Any queued step that has been skipped, for which this waits.
    fn skipped_on_gpu(&self) -> Option<&QueuedStep> {
        self.queued.as_deref().filter(|step| step.outcome().0.skipped())
    }

    /// Takes in the verdict on any queued step.
    fn settle(&mut self) -> Result<()> {
        let Some(step) = self.queued.take() else { return Ok(()) };
        let (report, guard) = self.engine.settle(&step)?;
        self.guard = Some(guard.clone());
        report.warning().inspect(|warning| log::warn!("{warning}"));
        if report.skipped() {
            self.steps -= 1;
            let states = self.store.states.values_mut().zip(&step.earlier_counters);
            states.for_each(|(state, earlier)| state.counters.clone_from(earlier));
        }
        Ok(())
    }

    /// Updates every weight, or none. An error leaves weights and optimizer as they were, unless a
    /// device failed in mid-step; then further steps are refused until a checkpoint is loaded.
    pub fn step<'a>(&mut self, params: impl IntoIterator<Item = Param<'a>>) -> Result<Report> {
        self.run(params, Action::Step, None)
    }

    /// The statistics of gradients at the current loss scale, to merge with those of other
    /// optimizers or processes and then pass to [`step_with_stats`](Self::step_with_stats).
    pub fn inspect<'a>(
        &mut self,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
    ) -> Result<GradStats> {
        self.engine.inspect(grads, self.loss_scale())
    }

    /// A step that the guard judges by `stats`, which must take in the gradients of `params`.
    pub fn step_with_stats<'a>(
        &mut self,
        params: impl IntoIterator<Item = Param<'a>>,
        stats: &GradStats,
    ) -> Result<Report> {
        ensure!(self.guard.is_some(), InvalidInput, "statistics need a guard to judge them");
        self.run(params, Action::Step, Some(stats))
    }

    /// Gives [`Sophia`](crate::Sophia) an estimate of the Hessian's diagonal, passed in place of
    /// each gradient. It is skipped if not finite. Other algorithms' parameters are left alone.
    pub fn update_hessian<'a>(
        &mut self,
        estimates: impl IntoIterator<Item = Param<'a>>,
    ) -> Result<Report> {
        self.run(estimates, Action::Hessian, None)
    }

    /// As [`update_hessian`](Self::update_hessian), with `factor * gradient^2` as the estimate.
    /// For the Gauss-Newton-Bartlett estimate, pass gradients of the mean loss on labels sampled
    /// from the model, and the number of those labels as the factor.
    pub fn update_hessian_from_grads<'a>(
        &mut self,
        params: impl IntoIterator<Item = Param<'a>>,
        factor: f64,
    ) -> Result<Report> {
        self.run(params, Action::HessianFromGradient(factor), None)
    }

    /// Has the following steps give [`Report::monitored`], or stop. The norms are added up inside the
    /// step's own pass, and change no bit of the run.
    pub fn set_monitoring(&mut self, is_on: bool) {
        self.engine.is_monitoring = is_on;
    }

    /// Swaps in the weights to evaluate and to ship: the running [`average`](crate::AdamW::average),
    /// or else that of [`AdamWScheduleFree`](crate::AdamWScheduleFree). A parameter that has neither
    /// is left alone.
    pub fn eval<'a>(&mut self, params: impl IntoIterator<Item = Param<'a>>) -> Result<()> {
        self.run(params, Action::Eval, None).map(drop)
    }

    /// Undoes [`eval`](Self::eval), bit for bit. Only Schedule-Free goes on from a weight's new value,
    /// if that has been changed meanwhile.
    pub fn train<'a>(&mut self, params: impl IntoIterator<Item = Param<'a>>) -> Result<()> {
        self.run(params, Action::Train, None).map(drop)
    }

    fn group_number(&self, name: &str) -> usize {
        self.group_of.get(name).copied().unwrap_or(0)
    }

    fn run<'a>(
        &mut self,
        params: impl IntoIterator<Item = Param<'a>>,
        action: Action,
        stats: Option<&GradStats>,
    ) -> Result<Report> {
        let result = self.with_plan(params, action, stats, Engine::run);
        let is_judged = result.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::NonFinite);
        if action == Action::Step && is_judged {
            self.clear_observations();
        }
        Ok(self.conclude(action, result?))
    }

    /// Counts an action that has ended, and logs its warning.
    fn conclude(&mut self, action: Action, report: Report) -> Report {
        self.queued = report.queued().cloned();
        if let Some(warning) = self.queued.is_none().then(|| report.warning()).flatten() {
            log::warn!("{warning}");
        }
        self.steps += u64::from(action == Action::Step && report.counts_as_applied());
        report
    }

    /// Lends parameters with their state to `run`, and keeps new state only if that applies the action.
    fn with_plan<'a>(
        &mut self,
        params: impl IntoIterator<Item = Param<'a>>,
        action: Action,
        stats: Option<&GradStats>,
        run: impl FnOnce(&mut Engine, StepPlan<'_>, Request<'_>) -> Result<Report>,
    ) -> Result<Report> {
        self.settle()?;
        let mut listed = recycle(&mut self.params);
        listed.extend(params);
        let count = listed.len();
        let result = self.lend_and_run(&mut listed, action, stats, run);
        self.store.settle(count, result.as_ref().is_ok_and(Report::counts_as_applied));
        self.params = recycle(&mut listed);
        result
    }

    fn lend_and_run(
        &mut self,
        params: &mut Vec<Param<'_>>,
        action: Action,
        stats: Option<&GradStats>,
        run: impl FnOnce(&mut Engine, StepPlan<'_>, Request<'_>) -> Result<Report>,
    ) -> Result<Report> {
        let lr_scale = self.lr_factor();
        NON_NEGATIVE.check("the schedule's factor", &lr_scale)?;
        if let Some(stats) = stats {
            let grads = params.iter().filter_map(|param| param.tensors.as_ref().ok()?.1.as_ref());
            let elements: usize = grads.map(|grad| grad.values().region().layout.len()).sum();
            ensure!(
                stats.tensors() >= params.len() as u64 && stats.elements() >= elements as u64,
                InvalidInput,
                "the statistics cover {} elements, but these parameters alone have {elements}",
                stats.elements()
            );
        }
        let Self { groups, group_of, precision, store, layers, engine, guard, .. } = self;
        let algorithm_of = |name: &str| &groups[group_of.get(name).copied().unwrap_or(0)].algorithm;
        let is_step = action == Action::Step;
        ensure!(
            !(is_step
                && layers.is_empty()
                && groups.iter().any(|it| it.algorithm.as_kfac().is_some()))
                || params.iter().all(|param| algorithm_of(&param.name).as_kfac().is_none()),
            InvalidOption,
            "kfac has no layers: name them with Optimizer::with_layer, and observe them"
        );
        store.arrange(params)?;
        let count = if is_step { params.len() } else { 0 };
        layers.locate(|name| store.states.get_index_of(name).filter(|&position| position < count));

        let mut plan = engine.plan(action);
        if groups.iter().any(|group| group.algorithm.shares_estimate()) {
            store.states.values().for_each(|state| plan.add_idle(&state.counters));
        }
        let setup_of = |name: &str| Setup {
            layer: layers.form_of(name).filter(|_| is_step),
            ..Setup::new(algorithm_of(name), *precision)
        };
        store.lend(params.drain(..), &mut plan, setup_of)?;
        layers.add_to(&mut plan)?;
        run(
            engine,
            plan,
            Request {
                guard: guard.as_mut(),
                stats,
                lr_scale: Some(lr_scale),
                ..Request::default()
            },
        )
    }
}
