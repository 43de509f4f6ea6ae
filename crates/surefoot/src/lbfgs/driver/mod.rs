//! The state machine: a direction, a search along it, and again, until the run has a conclusion.
//!
//! It holds six vectors besides the pairs, and none of them is copied to make a pair or to accept a
//! point: buffers change roles.

mod assessment;
mod conclusion;
mod detour;
mod probes;
mod steps;
mod torch;
mod trials;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use surefoot_kernels::device::DeviceId;
use surefoot_kernels::ensure;
use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vectors::{Space, VectorRef};

use conclusion::Check;

use super::bounded::Bounded;
use super::broyden::Broyden;
use super::geometry::{Geometry, Point, Ray, Unconstrained};
use super::inverse_hessian::{Form, InverseHessian};
use super::limits::Limits;
use super::options::{Lbfgs, Method, Reason};
use super::orthant::Orthant;
use super::ring::Ring;
use super::search::Search;
use crate::{Dtype, Result, Tensor};

/// The most iterations in a row that set no record for either the value or the gradient.
const PATIENCE: u32 = 50;
/// The rounding error that a value may carry, in units of its last place.
const ROUNDING: f64 = 64.0;
const ENDED: &str = "the run has ended, and asks for no more";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Phase {
    #[default]
    Start,
    Search,
    /// The trial serves the check of the accepted point.
    Probe,
    Done(Reason),
}

/// All of a run but its vectors. Every number is finite, so that it can be saved as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub phase: Phase,
    pub iterations: u64,
    pub evaluations: u64,
    /// At the accepted point, with the penalty.
    value: f64,
    stationarity: f64,
    start_value: f64,
    /// How far the last step has lowered the value.
    #[serde(default)]
    last_fall: f64,
    /// The lowest value and stationarity so far, and the iterations since either fell.
    records: ([f64; 2], u32),
    search: Search,
    penalty_slope: f64,
    /// The step and value of the search's lowest trial, if that is below the accepted point.
    lowest: Option<(f64, f64)>,
    /// What [`Driver::restart`] keeps.
    carried: Carried,
    #[serde(default)]
    pub check: Check,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Carried {
    /// A step has been taken since the history was last cleared.
    under_way: bool,
    /// The run ended on a fixed step that it did not evaluate.
    unchecked: bool,
    /// Some trial was not finite, so fixed steps are evaluated whenever the budget allows.
    #[serde(rename = "wary")]
    met_nonfinite: bool,
    /// A trial since the last step was not finite, so a fixed step must not raise the value.
    backing_off: bool,
    /// The pairs promised next to nothing, and a search straight downhill is testing that.
    confirming: bool,
    /// The next trial of a search that ran out of evaluations before it found anything.
    next_step: Option<f64>,
    /// How many steps in a row have met a tolerance while the gradient was still large.
    #[serde(rename = "doubts")]
    overruled_stops: u32,
    /// The highest value that any earlier run started from.
    earlier_start_value: Option<f64>,
}

/// The solver, on vectors of any device.
#[derive(Debug)]
pub struct Driver {
    pub(super) options: Lbfgs,
    pub(super) progress: Progress,
    pub(super) space: Space,
    pub(super) limits: Arc<Limits>,
    pub(super) geometry: Box<dyn Geometry>,
    pub(super) estimate: InverseHessian,
    pub(super) accepted: Point,
    pub(super) trial: Point,
    pub(super) direction: Buffer,
    /// The gradient at the search's lowest trial.
    pub(super) lowest_gradient: Buffer,
}

impl Driver {
    /// A run from `start`, on that tensor's device.
    pub fn new(options: Lbfgs, start: Tensor<'_>) -> Result<Self> {
        let mut driver = Self::empty(options.clone(), Space::of(&start)?)?;
        driver.restart(options, start)?;
        Ok(driver)
    }

    /// A run that has ended before its first evaluation, because the start is not finite.
    pub(super) fn abandoned(options: Lbfgs, start: Tensor<'_>) -> Result<Self> {
        let mut driver = Self::empty(options, Space::of(&start)?)?;
        driver.space.copy(driver.trial.x.tensor_mut(), start)?;
        driver.abandon();
        Ok(driver)
    }

    /// Ends a run whose first evaluation was refused.
    pub(super) fn abandon(&mut self) {
        self.progress.phase = Phase::Done(Reason::NonFinite);
    }

    pub(super) fn empty(options: Lbfgs, space: Space) -> Result<Self> {
        options.check()?;
        let point = || Ok(Point { x: space.zeros()?, gradient: space.zeros()? });
        let form = match options.method {
            Method::Lbfgs => Form::Pairs,
            Method::SsBroyden => Form::Dense(Box::new(Broyden::new(&space)?)),
        };
        Ok(Self {
            progress: Progress::default(),
            limits: Arc::default(),
            geometry: Box::new(Unconstrained),
            estimate: InverseHessian { ring: Ring::new(options.history_size)?, form },
            accepted: point()?,
            trial: point()?,
            direction: space.zeros()?,
            lowest_gradient: space.zeros()?,
            options,
            space,
        })
    }

    /// Sets the bounds and the L1 weights, each one number or one per variable, and moves the start
    /// inside the bounds.
    pub fn set_limits(&mut self, lower: &[f64], upper: &[f64], l1: &[f64]) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        self.confine(Arc::new(Limits::new(self.space.extent(), lower, upper, l1)?))
    }

    pub(super) fn confine(&mut self, limits: Arc<Limits>) -> Result<()> {
        ensure!(
            self.progress.phase == Phase::Start,
            InvalidInput,
            "bounds and penalties cannot change after the first evaluation"
        );
        self.adopt(limits)?;
        self.forget();
        self.geometry.confine(&mut self.trial.x);
        Ok(())
    }

    /// Takes the geometry that suits these limits and the form of the estimate.
    pub(super) fn adopt(&mut self, limits: Arc<Limits>) -> Result<()> {
        let space = &self.space;
        let (penalised, bounded) = (limits.has_penalty(), limits.bounds().any(|b| b.is_finite()));
        let place = space.device().id();
        ensure!(
            !(penalised || bounded) || place == DeviceId::Cpu,
            Unsupported,
            "bounds and penalties need the variables on the CPU, not on {place}"
        );
        let shared = Arc::clone(&limits);
        let form = &self.estimate.form;
        let projects = penalised || (bounded && !matches!(form, Form::Pairs));
        self.geometry = match (projects, bounded, space.extent().dtype) {
            (true, _, Dtype::F32) => Box::new(Orthant::<f32>::new(space, shared, form)?),
            (true, _, _) => Box::new(Orthant::<f64>::new(space, shared, form)?),
            (_, true, Dtype::F32) => Box::new(Bounded::<f32>::new(space, shared)?),
            (_, true, _) => Box::new(Bounded::<f64>::new(space, shared)?),
            _ => Box::new(Unconstrained),
        };
        self.limits = limits;
        Ok(())
    }

    /// Begins another run with the same pairs and fresh budgets. The objective may have changed.
    pub fn restart(&mut self, options: Lbfgs, start: Tensor<'_>) -> Result<()> {
        options.check()?;
        let is_same_method = options.method == self.options.method;
        ensure!(is_same_method, InvalidOption, "the method cannot change in a restart");
        let _mode = DefaultFloatMode::enter();
        self.space.follow("the start", &start)?;
        let finite = self.space.norms(start.share())?.sum.is_finite();
        ensure!(finite, NonFinite, "the starting point is not finite");
        self.estimate.ring.resize(options.history_size);
        self.options = options.within_precision(self.epsilon());
        if self.progress.evaluations > 0 {
            self.progress.carried.earlier_start_value = Some(self.highest_start_value());
        }
        (self.progress.iterations, self.progress.evaluations) = (0, 0);
        self.progress.check = Check::default();

        if self.progress.carried.unchecked && !self.options.searches() {
            // The first evaluation completes the last step, unless the caller has moved since.
            let gap = VectorRef::from(self.lowest_gradient.tensor_mut());
            let terms = [(1.0, start.share()), (-1.0, self.trial.x.tensor())];
            if self.space.pass().combine(gap, terms).norms(gap).run()?.norms(0).sum == 0.0 {
                self.progress.phase = Phase::Search;
                return Ok(());
            }
        }
        (self.progress.phase, self.progress.carried.unchecked) = (Phase::Start, false);
        self.space.copy(self.trial.x.tensor_mut(), start)?;
        self.geometry.confine(&mut self.trial.x);
        Ok(())
    }

    /// Why the run ended, if it has.
    pub fn reason(&self) -> Option<Reason> {
        if let Phase::Done(reason) = self.progress.phase { Some(reason) } else { None }
    }

    /// The point to evaluate next, or the result once there is a reason.
    pub fn ask(&self) -> &Buffer {
        if self.reason().is_some() { self.x() } else { &self.trial.x }
    }

    /// The point to keep if the run ends now.
    pub fn x(&self) -> &Buffer {
        let unevaluated = !self.has_begun() || self.progress.carried.unchecked;
        if unevaluated { &self.trial.x } else { &self.accepted.x }
    }

    fn has_begun(&self) -> bool {
        match self.progress.phase {
            Phase::Start => false,
            Phase::Done(_) => self.progress.evaluations > 0,
            Phase::Search | Phase::Probe => true,
        }
    }

    /// The value at the last accepted point, penalty included, and the caller's gradient there.
    pub fn evaluation(&self) -> Option<(f64, &Buffer)> {
        self.has_begun().then_some((self.progress.value, &self.accepted.gradient))
    }

    /// The steps and the evaluations since the last start.
    pub fn counts(&self) -> (u64, u64) {
        (self.progress.iterations, self.progress.evaluations)
    }

    /// Takes the value and the gradient at the point that was asked for.
    pub fn tell(&mut self, value: f64, gradient: Tensor<'_>) -> Result<()> {
        self.space.follow("the gradient", &gradient)?;
        ensure!(self.reason().is_none(), InvalidInput, "{ENDED}");
        self.space.copy(self.trial.gradient.tensor_mut(), gradient)?;
        self.absorb(value)
    }

    /// As [`tell`](Self::tell), with the gradient in parts that follow one another.
    pub fn tell_in_parts(&mut self, value: f64, parts: Vec<Tensor<'_>>) -> Result<()> {
        ensure!(self.reason().is_none(), InvalidInput, "{ENDED}");
        self.space.gather(self.trial.gradient.tensor_mut(), parts)?;
        self.absorb(value)
    }

    /// As [`tell`](Self::tell), with the gradient already in the trial.
    pub(super) fn absorb(&mut self, value: f64) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        let value = value + self.geometry.penalty(&self.trial.x);
        match self.progress.phase {
            Phase::Start => self.begin(value),
            Phase::Probe => self.take_probe(value),
            _ => self.judge(value),
        }
    }

    fn begin(&mut self, value: f64) -> Result<()> {
        ensure!(value.is_finite(), NonFinite, "the value at the starting point is {value}");
        let gradient = self.space.norms(self.trial.gradient.tensor())?;
        ensure!(
            gradient.sum.is_finite(),
            NonFinite,
            "the gradient at the starting point is not finite"
        );
        self.progress.evaluations += 1;
        (self.progress.start_value, self.progress.records) = (value, ([f64::MAX; 2], 0));
        self.move_to_trial(value, gradient.max);
        self.choose_reach();
        self.iterate(None)
    }

    /// Goes on from the accepted point. The step that led there may have `met` a tolerance.
    fn iterate(&mut self, met: Option<Reason>) -> Result<()> {
        let Self { options, progress, .. } = &*self;
        let (_, idle) = progress.records;
        let is_idle = options.searches() && idle > PATIENCE;
        let trigger = (progress.stationarity <= options.gradient_tolerance)
            .then_some(Reason::GradientTolerance)
            .or(met)
            .or((is_idle && self.limit().is_none()).then_some(Reason::Stalled));
        match trigger {
            Some(trigger) => self.conclude(trigger),
            None => self.start_search(),
        }
    }

    /// The limit that has been reached.
    fn limit(&self) -> Option<Reason> {
        let Self { options, progress, .. } = self;
        let is_spent = progress.evaluations >= options.max_evaluations;
        (progress.iterations >= options.max_iterations)
            .then_some(Reason::IterationLimit)
            .or(is_spent.then_some(Reason::EvaluationLimit))
    }

    fn start_search(&mut self) -> Result<()> {
        let unchecked = self.takes_unchecked_step();
        if let Some(limit) = self.limit().filter(|_| !unchecked) {
            return self.stop(limit);
        }
        if self.are_probes_overdue() {
            return self.start_probes(None);
        }
        let Some(ray) = self.descent()? else { return self.conclude(Reason::Stalled) };
        if self.options.torch.is_some() && self.options.tolerates(ray.slope, 0.0) {
            if !(self.estimate.has_scale() && self.is_steep()) {
                return self.conclude(Reason::ValueTolerance);
            }
            if !(self.options.searches() && self.gradient_overrules_stop()?) {
                return self.confirm();
            }
        }
        let step = self.first_step(ray)?.min(self.step_for_last_fall(ray));
        if step == 0.0 {
            return self.conclude(Reason::Stalled);
        }
        let progress = &mut self.progress;
        (progress.phase, progress.search) =
            (Phase::Search, Search::new(ray.slope, step, ray.max_step));
        (progress.penalty_slope, progress.lowest) = (ray.penalty_slope, None);
        if !self.propose()? {
            return self.conclude(Reason::NonFinite);
        }
        if unchecked {
            self.progress.carried.unchecked = true;
            self.progress.iterations += 1;
            return self.stop(self.limit().unwrap_or(Reason::EvaluationLimit));
        }
        Ok(())
    }

    /// Self-scaling makes directions too long, so that a step of 1 would seldom be taken. Such a search
    /// starts from the parabola that falls as far as the last step did (Nocedal and Wright, 3.60).
    fn step_for_last_fall(&self, ray: Ray) -> f64 {
        let Progress { last_fall, check, .. } = &self.progress;
        let is_self_scaled = self.options.method == Method::SsBroyden && check.findings.is_none();
        let is_known = self.estimate.has_scale() && *last_fall > self.noise();
        if is_self_scaled && is_known { 2.02 * last_fall / -ray.slope } else { f64::INFINITY }
    }

    /// Writes the estimate's direction, if it has one that descends.
    fn ray(&mut self) -> Result<Option<Ray>> {
        let Self { geometry, space, estimate, accepted, direction, .. } = self;
        let ray = geometry.direction(space, estimate, accepted, direction)?;
        Ok(ray.filter(|ray| ray.slope < 0.0 && (ray.slope + ray.penalty_slope).is_finite()))
    }

    /// A direction that descends, from what has been learnt or else without it.
    fn descent(&mut self) -> Result<Option<Ray>> {
        match self.ray()? {
            None if self.estimate.has_scale() && self.forget() => self.ray(),
            ray => Ok(ray),
        }
    }

    /// Tells whether there was any curvature to forget.
    fn forget(&mut self) -> bool {
        (self.progress.carried.under_way, self.progress.carried.next_step) = (false, None);
        self.progress.check.findings = None;
        self.estimate.forget()
    }

    /// Whether this iteration's step must meet the Wolfe conditions.
    fn searches(&self) -> bool {
        self.options.searches() || self.progress.carried.confirming
    }

    fn epsilon(&self) -> f64 {
        self.space.extent().dtype.limits().epsilon
    }

    /// The change of value that rounding may hide.
    fn noise(&self) -> f64 {
        ROUNDING * self.epsilon() * self.progress.value.abs()
    }

    /// Whether there is a value tolerance, and a change is within it or too small to be seen.
    fn is_slight(&self, change: f64) -> bool {
        self.options.tolerates(change, self.progress.value)
            || (self.options.value_tolerance > 0.0 && change.abs() <= self.noise())
    }

    /// Gives a run that was stuck the whole of its patience again.
    fn reset_patience(&mut self) {
        let (_, idle) = &mut self.progress.records;
        *idle = 0;
    }

    fn highest_start_value(&self) -> f64 {
        let Progress { start_value, carried, .. } = &self.progress;
        carried.earlier_start_value.map_or(*start_value, |earlier| earlier.max(*start_value))
    }

    fn stop(&mut self, reason: Reason) -> Result<()> {
        // So that the matrix that the caller reads has the last pair in it.
        if let (Form::Dense(broyden), None) = (&mut self.estimate.form, self.options.torch) {
            broyden.direction(self.accepted.gradient.tensor())?;
        }
        self.progress.phase = Phase::Done(self.end_detour().unwrap_or(reason));
        Ok(())
    }
}
