//! What makes a layer of a weight and a bias, as the engine is told it.

use surefoot_kernels::error;

use super::factor::{is_stack_for, stack_shape};
use super::{
    FACTORS, FAILED_BLOCKS, HAS_BIAS, INVERSES, Kfac, OBSERVATIONS, RAISED_DAMPING, Sums,
    TRANSPOSED, Traces, UNIT,
};
use crate::Algorithm;
use crate::engine::{Counters, SlotSpec, SlotSpecs, Task};
use crate::matrix::refresh::is_due;
use crate::rules::prelude::*;

/// What decides a layer's slots, besides the shape of its weight.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Form {
    /// Whether the inputs are extended by a 1.
    pub has_bias: bool,
    /// Whether the weight's last axis holds the outputs, and not its first.
    pub transposed: bool,
}

/// The layer whose weight a [`Task`] is.
pub struct LayerTask<'a> {
    /// Its form.
    pub form: Form,
    /// The position of the bias among the tasks, if it takes part in this step.
    pub bias: Option<usize>,
    /// What has been observed since the last step.
    pub sums: Option<Sums<'a>>,
    /// The engine measures these, if there are sums.
    pub(crate) traces: Traces,
}

impl<'a> LayerTask<'a> {
    /// A layer's part in one step.
    pub fn new(form: Form, bias: Option<usize>, sums: Option<Sums<'a>>) -> Self {
        Self { form, bias, sums, traces: Traces::default() }
    }
}

impl Form {
    /// The numbers of inputs and outputs of a weight.
    pub fn widths(self, shape: &[usize]) -> Result<[usize; 2]> {
        match (shape, self.transposed) {
            ([outputs, inputs @ ..], false) | ([inputs @ .., outputs], true)
                if !inputs.is_empty() =>
            {
                Ok([inputs.iter().product(), *outputs])
            }
            _ => {
                Err(error!(InvalidInput, "a layer's weight needs two axes or more, not {shape:?}"))
            }
        }
    }

    /// The sides of the two factors.
    pub(super) fn lens(self, [inputs, outputs]: [usize; 2]) -> [usize; 2] {
        [inputs + usize::from(self.has_bias), outputs]
    }

    /// As a weight's state holds it.
    fn scalars(self) -> [(&'static str, f64); 2] {
        [(HAS_BIAS, flag(self.has_bias)), (TRANSPOSED, flag(self.transposed))]
    }

    /// Every scalar in the state of a layer's weight, with its value before any step.
    pub fn initial_scalars(self) -> impl Iterator<Item = (&'static str, f64)> {
        let zeros = [OBSERVATIONS, UNIT, RAISED_DAMPING, FAILED_BLOCKS].map(|name| (name, 0.0));
        zeros.into_iter().chain(self.scalars())
    }

    /// Refuses state that was made for another form, or for other blocks.
    pub(crate) fn check(self, task: &Task<'_>) -> Result<()> {
        for (name, now) in self.scalars() {
            let saved = task.counters.scalars.get(name).copied().unwrap_or(now);
            ensure!(
                saved == now,
                Mismatch,
                "its state is of a layer with {name} = {}, but now that is {}",
                saved != 0.0,
                now != 0.0
            );
        }
        for (name, len) in FACTORS.into_iter().zip(self.lens(self.widths(task.weight.shape())?)) {
            if let Some(slot) = task.slots.iter().find(|slot| slot.spec.name == name) {
                check_blocks(name, len, slot.tensor.shape(), &slot.spec.shape)?;
            }
        }
        Ok(())
    }

    /// Adds the slots that a weight needs for being that of a layer.
    pub fn list_slots(
        self,
        algorithm: &Algorithm,
        shape: &[usize],
        dtype: Dtype,
        specs: &mut SlotSpecs,
    ) -> Result<()> {
        let shapes = kfac(algorithm)?.factor_shapes(self, self.widths(shape)?);
        let spec = |(name, shape): (&'static str, &[usize; 3])| SlotSpec {
            name: name.into(),
            shape: shape[..].into(),
            dtype: dtype.computed_in(),
            consumed: false,
            replicated: false,
        };
        specs.extend(FACTORS.into_iter().chain(INVERSES).zip(shapes.iter().cycle()).map(spec));
        Ok(())
    }

    /// The shapes of the [`Sums`] that a layer's next step is to bring, or `None` if it takes none.
    pub fn wanted_sums(
        self,
        algorithm: &Algorithm,
        widths: [usize; 2],
        counters: &Counters,
    ) -> Result<Option<[[usize; 3]; 2]>> {
        let options = kfac(algorithm)?;
        let has_factors = counters.scalars.get(OBSERVATIONS).is_some_and(|&count| count > 0.0);
        let (frequency, warmup) = (options.factor_frequency, options.precondition_warmup);
        let is_wanted = !has_factors || is_due(counters.step.saturating_add(1), frequency, warmup);
        Ok((is_wanted && !widths.contains(&0)).then(|| options.factor_shapes(self, widths)))
    }
}

impl Kfac {
    fn factor_shapes(&self, form: Form, widths: [usize; 2]) -> [[usize; 3]; 2] {
        form.lens(widths).map(|len| stack_shape(len, self.block_size))
    }
}

fn kfac(algorithm: &Algorithm) -> Result<&Kfac> {
    let name = algorithm.name();
    let refuse = || error!(Mismatch, "it is part of a layer, so it needs kfac and not {name}");
    algorithm.as_kfac().ok_or_else(refuse)
}

/// Refuses a stack that suits a factor of side `len`, but under another `block_size`.
fn check_blocks(name: &str, len: usize, found: &[usize], needed: &[usize]) -> Result<()> {
    ensure!(
        found == needed || !is_stack_for(len, found),
        Mismatch,
        "block_size cannot change in mid-run: its {name} has shape {found:?}, and would need {needed:?}"
    );
    Ok(())
}

/// Refuses a layer whose parts do not go together. Each task is known to be sound on its own.
pub(crate) fn check_layer<'a>(
    task: &Task<'a>,
    layer: &LayerTask<'_>,
    bias: Option<&Task<'a>>,
) -> Result<()> {
    if let Some(Task { name, .. }) = bias.into_iter().chain([task]).find(|it| it.shard.is_some()) {
        return Err(error!(Unsupported, "a layer cannot be sharded").in_parameter(name));
    }
    let outputs = check_weight(task, layer).map_err(|error| error.in_parameter(task.name))?;
    let Some(bias) = bias else { return Ok(()) };
    check_bias(bias, task, outputs).map_err(|error| error.in_parameter(bias.name))
}

/// Returns the number of outputs.
fn check_weight(task: &Task<'_>, layer: &LayerTask<'_>) -> Result<usize> {
    let (options, weight) = (kfac(task.algorithm)?, &task.weight);
    let widths = layer.form.widths(weight.shape())?;
    let names = [FACTORS, INVERSES].concat();
    let mut stacks = task.slots.iter().filter(|slot| names.contains(&&*slot.spec.name));
    ensure!(
        stacks.all(|slot| slot.tensor.region().layout.is_dense()),
        Mismatch,
        "its factors are not row-major"
    );
    let is_count = |value: &f64| *value >= 0.0 && value.fract() == 0.0;
    let observations = task.counters.scalars.get(OBSERVATIONS);
    ensure!(observations.is_none_or(is_count), Mismatch, "its {OBSERVATIONS:?} is no count");
    let unit = task.counters.scalars.get(UNIT);
    ensure!(unit.is_none_or(|&unit| unit >= 0.0), Mismatch, "its {UNIT:?} is negative");

    let Some(sums) = &layer.sums else { return Ok(widths[1]) };
    ensure!(
        sums.widths == widths,
        InvalidInput,
        "it has {widths:?} inputs and outputs, but {:?} were observed",
        sums.widths
    );
    let (dtype, place) = (weight.dtype().computed_in(), weight.place());
    let (lens, shapes) = (layer.form.lens(widths), options.factor_shapes(layer.form, widths));
    for (which, (sum, shape)) in sums.tensors.iter().zip(shapes).enumerate() {
        check_blocks(FACTORS[which], lens[which], sum.shape(), &shape)?;
        ensure!(
            (sum.dtype(), sum.shape(), sum.place()) == (dtype, &shape[..], place),
            InvalidInput,
            "its observations make a factor of {} {:?} on {}, but it needs {dtype} {shape:?} on {place}",
            sum.dtype(),
            sum.shape(),
            sum.place()
        );
    }
    Ok(widths[1])
}

fn check_bias(bias: &Task<'_>, of: &Task<'_>, outputs: usize) -> Result<()> {
    let (own, weight, name) = (&bias.weight, &of.weight, of.name);
    ensure!(
        kfac(bias.algorithm)?.maximize == kfac(of.algorithm)?.maximize,
        InvalidOption,
        "it is the bias of {name:?}, so it must agree with that on maximize"
    );
    ensure!(
        own.region().layout.len() == outputs && bias.layer.is_none(),
        InvalidInput,
        "it has shape {:?}, but is the bias of {name:?}, which has {outputs} outputs",
        own.shape()
    );
    ensure!(
        (own.dtype().computed_in(), own.place()) == (weight.dtype().computed_in(), weight.place()),
        InvalidInput,
        "it is {} on {}, but is the bias of {name:?}, which is {} on {}",
        own.dtype(),
        own.place(),
        weight.dtype(),
        weight.place()
    );
    Ok(())
}
