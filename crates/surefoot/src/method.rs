//! What an algorithm must say: which state it keeps for a tensor, and what a step does to it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use surefoot_kernels::device::Narrowing;
use surefoot_kernels::fields::Fields;
use surefoot_kernels::formula::Formula;
use surefoot_kernels::layout::{Axes, axes};
use surefoot_kernels::noise::Key;
use surefoot_kernels::program::{Operand, Program, View};
use surefoot_kernels::{Result, error};
use xxhash_rust::xxh3::xxh3_64;

use crate::engine::Shard;
use crate::options::Options;
use crate::{Dtype, Rounding};

/// An algorithm, for one tensor at a time and for any device.
pub(crate) trait Method: Options {
    /// Refuses options that are each in range but do not go together.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// The numbers that only the weight of a layer keeps.
    fn layer_scalar_names(&self) -> &'static [&'static str] {
        &[]
    }

    /// The numbers that every parameter keeps in [`Clock::scalar`], as they are before any step.
    fn scalars(&self) -> &'static [(&'static str, f64)] {
        &[]
    }

    /// The options that decide what the entries of its slots mean, and so cannot change in mid-run.
    fn layout_options(&self) -> &'static [&'static str] {
        &[]
    }

    /// The slot that only the caller can fill, if it has one.
    fn supplied_slot(&self) -> Option<SuppliedSlot> {
        None
    }

    /// How much of a tensor of this shape it takes to update one element.
    fn reach(&self, _shape: &[usize]) -> Reach {
        Reach::Element
    }

    /// Lists the slots that a step needs, or refuses the tensor.
    fn slots(&self, slots: &mut SlotList<'_>) -> Result<()>;

    /// Records one step of a tensor that has elements, though its shard may have none.
    fn record(&self, step: &mut Step<'_>);

    /// As `slots`, for an action other than a step. By default there is nothing to do, and the
    /// tensor is left alone whenever no slot is listed.
    fn action_slots(&self, _action: Action, _slots: &mut SlotList<'_>) -> Result<()> {
        Ok(())
    }

    /// As `record`, for an action other than a step.
    fn record_action(&self, _action: Action, _step: &mut Step<'_>) {}
}

/// State that steps read but never write, such as Sophia's Hessian.
#[derive(Clone, Copy)]
pub(crate) struct SuppliedSlot {
    pub name: &'static str,
    /// The step that is refused if the slot is still zero in every parameter.
    pub due_at_step: u64,
    /// The message of that refusal.
    pub advice: &'static str,
}

/// What a method needs of a tensor, and so how the tensor can be spread over processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// Each element is updated alone.
    Element,
    /// A few sums over the tensor, which shards can add up.
    Sums,
    /// All of it in one place.
    Whole {
        /// Roughly the arithmetic of a step, for sharing out the work.
        flops: f64,
    },
}

/// What an optimizer is asked to do with its parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Turn gradients into new weights.
    Step,
    /// Make the state that a first step would start from, and change nothing else.
    Allocate,
    /// Take in an estimate of the Hessian's diagonal, given in place of the gradient.
    Hessian,
    /// Estimate the Hessian's diagonal as this factor times the squared gradient.
    HessianFromGradient(f64),
    /// Put the weights to evaluate in place of those that are trained.
    Eval,
    /// Undo `Eval`.
    Train,
}

impl Action {
    /// Whether it needs the slots of a step.
    pub fn has_slots_of_step(self) -> bool {
        matches!(self, Self::Step | Self::Allocate)
    }
}

/// One named tensor of a parameter's state. A new one is all zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotSpec {
    /// Its key in checkpoints. It holds no `/`.
    pub name: Cow<'static, str>,
    /// Its shape.
    pub shape: Axes,
    /// Its dtype.
    pub dtype: Dtype,
    /// Whether the action uses it up, so that its owner drops it afterwards.
    pub consumed: bool,
    /// Whether each shard of the weight keeps all of it, and not just its own elements.
    pub replicated: bool,
}

/// The slots of one parameter.
pub type SlotSpecs = SmallVec<[SlotSpec; 4]>;

/// The slot that holds a half-width weight's `f32` copy.
pub(crate) const MASTER: &str = "master";

/// Collects the slots that a method wants for one tensor.
pub(crate) struct SlotList<'a> {
    /// The weight's shape.
    pub shape: &'a [usize],
    /// The weight's dtype.
    pub dtype: Dtype,
    pub counters: &'a Counters,
    pub moment_dtype: Dtype,
    pub specs: SlotSpecs,
}

impl SlotList<'_> {
    /// A slot like the weight, narrow if the user asked for that.
    pub fn moment(&mut self, name: &'static str) {
        self.push(name, self.shape, self.moment_dtype);
    }

    /// A slot that always has the precision of the arithmetic.
    pub fn exact(&mut self, name: impl Into<Cow<'static, str>>, shape: &[usize]) {
        self.push(name, shape, self.dtype.computed_in());
    }

    pub fn push(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        shape: &[usize],
        dtype: Dtype,
    ) -> &mut SlotSpec {
        let index = self.specs.len();
        self.specs.push(SlotSpec {
            name: name.into(),
            shape: axes(shape),
            dtype,
            consumed: false,
            replicated: false,
        });
        &mut self.specs[index]
    }
}

/// The part of a parameter's state that is plain numbers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// How many steps have been applied to this parameter.
    pub step: u64,
    /// 0, but for a run that began in release 0.1. That gave each parameter random numbers of its
    /// own in place of a salt, and such a run goes on with them.
    pub stream: u64,
    /// The algorithm's own.
    pub scalars: BTreeMap<Cow<'static, str>, f64>,
}

impl Counters {
    /// Adds the scalars that are missing.
    pub(crate) fn fill_in(&mut self, scalars: impl IntoIterator<Item = (&'static str, f64)>) {
        for (name, value) in scalars {
            self.scalars.entry(name.into()).or_insert(value);
        }
    }

    /// Refuses numbers that no run can have produced.
    pub(crate) fn check(&self) -> Result<()> {
        match self.scalars.iter().find(|(_, value)| !value.is_finite()) {
            Some((name, value)) => Err(error!(Mismatch, "its state {name:?} is {value}")),
            None if self.step >= 1 << 53 => {
                Err(error!(Mismatch, "its step count is {}", self.step))
            }
            None => Ok(()),
        }
    }
}

/// Where one parameter stands in time.
pub(crate) struct Clock {
    /// A copy, kept only if the step is applied. Its `step` already counts this one.
    pub counters: Counters,
    /// Whether this is the first step, or a slot of the method's is new.
    pub fresh: bool,
    pub lr_scale: f64,
}

impl Clock {
    /// This step's number, from 1.
    pub fn step(&self) -> f64 {
        self.counters.step as f64
    }

    /// A learning rate, after the schedule.
    pub fn rate(&self, lr: f64) -> f64 {
        lr.max(0.0) * self.lr_scale
    }

    /// `1 - beta^step`: the total weight of a moving average that started at zero.
    pub fn filled(&self, beta: f64) -> f64 {
        1.0 - libm::pow(beta, self.step())
    }

    /// A number that is kept from step to step.
    pub fn scalar(&mut self, name: &'static str, initial: f64) -> &mut f64 {
        self.counters.scalars.entry(name.into()).or_insert(initial)
    }
}

/// One tensor's step, while it is being recorded.
pub(crate) struct Step<'a> {
    pub program: Program<'a>,
    pub clock: Clock,
    /// As stored. Sweep it through [`Step::weight`], which knows how to round.
    pub weight: View,
    /// As given. It is unscaled and clipped only where a formula takes it as a `Gradient`.
    pub grad: Option<View>,
    pub slots: SmallVec<[(&'a str, View); 4]>,
    pub rounding: Rounding,
    pub seed: u64,
    pub shard: Option<&'a Shard>,
}

impl Step<'_> {
    /// The dtype of the arithmetic.
    pub fn dtype(&self) -> Dtype {
        self.weight.dtype().computed_in()
    }

    /// A sweep in the step's own precision.
    pub fn sweep<F: Formula>(&mut self, k: F::Coefficients<f64>, x: F::Operands<Operand>) {
        self.program.sweep::<F>(self.weight.dtype(), k, x);
    }

    /// Calls `record` on the step of another tensor that is bound to this step's program.
    pub fn lend_program(&mut self, other: &mut Self, record: impl FnOnce(&mut Self)) {
        std::mem::swap(&mut self.program, &mut other.program);
        record(other);
        std::mem::swap(&mut self.program, &mut other.program);
    }

    /// One `f64` of scratch, as a reduction needs.
    pub fn number(&mut self) -> View {
        self.program.scratch(Dtype::F64, &[])
    }

    /// The whole weight, rounded as the user chose.
    pub fn weight(&self) -> Operand {
        self.as_weight(&self.weight)
    }

    /// A view like the weight, read and rounded as that is.
    pub fn as_weight(&self, view: &View) -> Operand {
        let narrowing = match self.rounding {
            _ if !self.weight.dtype().is_half() => Narrowing::Nearest,
            Rounding::Stochastic => Narrowing::Stochastic(self.key("weight")),
            Rounding::Master => Narrowing::Master(Box::new(self.view(MASTER))),
            Rounding::Nearest => Narrowing::Nearest,
        };
        Operand::Tensor(view.clone(), narrowing)
    }

    /// The whole gradient.
    pub fn grad(&self) -> Operand {
        self.grad.as_ref().map_or(Operand::Absent, Operand::from)
    }

    /// A whole slot, or nothing if the method did not list it.
    pub fn slot(&self, name: &str) -> Operand {
        match self.find(name) {
            Some(view) if view.dtype().is_half() => {
                Operand::Tensor(view.clone(), Narrowing::Stochastic(self.key(name)))
            }
            Some(view) => view.into(),
            None => Operand::Absent,
        }
    }

    /// The slots that the fields of `S` name.
    pub fn state<S: Fields<Operand>>(&self) -> S {
        S::from_fn(|field| self.slot(field.name))
    }

    /// A slot that the method listed.
    pub fn view(&self, name: &str) -> View {
        self.find(name).expect("the method listed this slot").clone()
    }

    fn find(&self, name: &str) -> Option<&View> {
        self.slots.iter().find_map(|(slot, view)| (*slot == name).then_some(view))
    }

    /// The key to this step's random numbers for one purpose.
    pub fn key(&self, purpose: &str) -> Key {
        let Counters { stream, step, .. } = self.clock.counters;
        Key(self.seed).with(stream).with(xxh3_64(purpose.as_bytes())).with(step)
    }
}
