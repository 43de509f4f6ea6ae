//! What an algorithm must say: which state it keeps for a tensor, and what a step does to it.

mod average;
mod finish;
mod recorder;
mod shard;
mod sums;

use surefoot_kernels::Result;
use surefoot_kernels::blocks::Blocks;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::round::Half;

pub(crate) use finish::{Direction, Update};
pub(crate) use recorder::{Clock, MonitoredSums, Recorder, Storage};
pub use shard::{Shard, Sharding};

use crate::Dtype;
use crate::options::Options;
use crate::state::SlotSpec;
use crate::width::EightBit;

/// An algorithm, for one tensor at a time and for any device.
pub(crate) trait Method: Options {
    /// Lists the slots that the list's action needs.
    fn slots(&self, slots: &mut SlotList<'_>);

    /// Records one step of a tensor that has elements, though its shard may have none.
    fn record(&self, step: &mut Recorder<'_>);

    /// Refuses options that are each in range but do not go together.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// The same for options that a schedule may pass through, but that nobody would start with.
    fn validate_start(&self) -> Result<()> {
        Ok(())
    }

    /// Records how new state is filled, where it does not start at zero.
    fn start(&self, _step: &mut Recorder<'_>) {}

    /// Whether a sparse gradient updates its own rows alone. Otherwise it counts as its dense form.
    fn updates_rows(&self) -> bool {
        false
    }

    /// Whether it would do the same to a tensor under any other shape.
    fn ignores_shape(&self) -> bool {
        !self.sharding(&[2; 8]).needs_whole_tensor()
    }

    /// Refuses a whole tensor that the options do not fit.
    fn check_shape(&self, _shape: &[usize]) -> Result<()> {
        Ok(())
    }

    /// Whether it leaves `weight_decay` to [`Recorder::finish`].
    fn has_decoupled_decay(&self) -> bool {
        true
    }

    /// The share of the weight, per unit of learning rate, that [`Recorder::finish`] takes away.
    fn decoupled_decay(&self, _clock: &Clock) -> f64 {
        if self.has_decoupled_decay() { self.common().weight_decay } else { 0.0 }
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

    /// How a tensor of this shape can be spread over processes.
    fn sharding(&self, _shape: &[usize]) -> Sharding {
        Sharding::Elementwise
    }

    /// Whether it averages the weights by itself, and swaps that average in `record_action`.
    fn has_own_average(&self) -> bool {
        false
    }

    /// Whether it takes estimates of the Hessian.
    fn takes_hessian(&self) -> bool {
        false
    }

    /// As `record`, for an action other than a step.
    fn record_action(&self, _action: Action, _step: &mut Recorder<'_>) {}
}

/// A method that takes only some tensors, and leaves the rest to a simpler one.
pub(crate) trait Fallback {
    type Rule: Method;

    /// Whether it takes a tensor of this shape itself. This may also refuse the tensor.
    fn takes(&self, shape: &[usize], is_layer: bool) -> Result<bool>;
    /// The simpler method, with its options.
    fn fallback(&self) -> Self::Rule;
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

/// What an optimizer is asked to do with its parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Action {
    /// Turn gradients into new weights.
    #[default]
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
    /// End a step whose direction another process has found. That is given in place of the gradient.
    Finish,
}

impl Action {
    /// Whether it needs the slots of a step.
    pub fn has_slots_of_step(self) -> bool {
        matches!(self, Self::Step | Self::Allocate)
    }

    /// Whether it swaps an average of the weights in or out.
    pub fn is_swap(self) -> bool {
        matches!(self, Self::Eval | Self::Train)
    }

    /// Whether each parameter comes with a gradient, or with something in its place.
    pub fn takes_gradient(self) -> bool {
        !matches!(self, Self::Allocate | Self::Eval | Self::Train)
    }

    /// Whether it needs the weight's value.
    pub fn reads_weight(self) -> bool {
        !matches!(self, Self::Hessian | Self::HessianFromGradient(_))
    }
}

/// Collects the slots that a method wants for one tensor.
pub(crate) struct SlotList<'a> {
    pub action: Action,
    /// The weight's shape.
    pub shape: &'a [usize],
    /// The weight's dtype.
    pub dtype: Dtype,
    /// That of moments, or `U8` for 8 bits.
    pub moment_dtype: Dtype,
    pub specs: Vec<SlotSpec>,
}

impl SlotList<'_> {
    /// A slot like the weight, narrow if the user asked for that.
    pub fn moment(&mut self, name: &'static str) -> &mut SlotSpec {
        let codec = match (self.moment_dtype, EightBit::named(name)) {
            (Dtype::U8, Some(moment)) => Codec::Scaled(moment.format),
            (Dtype::U8, None) => Codec::Stochastic(Half::Bf16),
            (dtype, _) => Codec::for_dtype(dtype, Codec::Stochastic),
        };
        self.push(name, self.shape, codec)
    }

    /// Gives each 8-bit moment its two planes, once the shapes are final.
    pub fn add_scales(&mut self) {
        for index in 0..self.specs.len() {
            let codes = &mut self.specs[index];
            if codes.codec.has_blocks() {
                let [own, name] = EightBit::named(codes.array).expect("it has a format").slots;
                let (shape, codec) =
                    (Blocks::shape_of_scales(&codes.shape), Codec::Cast(Dtype::U8));
                let scales = SlotSpec { name, shape, codec, ..*codes };
                codes.name = own;
                self.specs.push(scales);
            }
        }
    }

    /// A slot that always has the precision of the arithmetic.
    pub fn exact(&mut self, name: &'static str, shape: &[usize]) -> &mut SlotSpec {
        self.push(name, shape, Codec::Cast(self.dtype.computed_in()))
    }

    pub fn push(&mut self, name: &'static str, shape: &[usize], codec: Codec) -> &mut SlotSpec {
        let [is_optional, is_consumed, is_replicated] = [false; 3];
        let shape = shape.into();
        self.specs.push(SlotSpec {
            name,
            array: name,
            shape,
            codec,
            is_optional,
            is_consumed,
            is_replicated,
        });
        self.specs.last_mut().expect("it was just added")
    }
}
