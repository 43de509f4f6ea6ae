//! What makes a layer of a weight and a bias, and what can be wrong with one.

use surefoot_kernels::error;

use super::factor::{is_stack_for, stack_shape};
use super::sums::Sums;
use super::{FACTORS, HAS_BIAS, INVERSES, Kfac, LAYER_SCALARS, OBSERVATIONS, TRANSPOSED, UNIT};
use crate::Tensor;
use crate::matrix::refresh::is_due;
use crate::rules::prelude::*;
use crate::state::SlotSpec;

/// What decides a layer's slots, besides the shape of its weight.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Form {
    /// Whether the inputs are extended by a 1.
    pub has_bias: bool,
    /// Whether the weight's last axis holds the outputs, and not its first.
    pub transposed: bool,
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

    fn factor_shapes(self, options: &Kfac, widths: [usize; 2]) -> [[usize; 3]; 2] {
        self.lens(widths).map(|len| stack_shape(len, options.block_size))
    }

    /// Every scalar in the state of a layer's weight, with its value before any step.
    pub(crate) fn initial_scalars(self) -> [(&'static str, f64); 6] {
        let is_set =
            |name| (name == HAS_BIAS && self.has_bias) || (name == TRANSPOSED && self.transposed);
        LAYER_SCALARS.map(|name| (name, flag(is_set(name))))
    }

    /// Gives a weight's clock the scalars that it lacks, or all of them anew if its state is new.
    pub(crate) fn start(self, clock: &mut Clock) {
        if clock.is_first {
            self.initial_scalars()
                .into_iter()
                .for_each(|(name, value)| *clock.scalar(name) = value);
        }
        clock.counters.scalars.fill_in(self.initial_scalars());
    }

    /// Adds the slots that a weight needs for being that of a layer.
    pub(crate) fn list_slots(self, options: &Kfac, slots: &mut SlotList<'_>) -> Result<()> {
        let shapes = self.factor_shapes(options, self.widths(slots.shape)?);
        for (name, shape) in FACTORS.into_iter().chain(INVERSES).zip(shapes.iter().cycle()) {
            slots.exact(name, shape);
        }
        Ok(())
    }

    /// The shapes of the [`Sums`] that a layer's next step is to bring, or `None` if it takes none.
    pub fn wanted_sums(
        self,
        options: &Kfac,
        widths: [usize; 2],
        counters: &Counters,
    ) -> Option<[[usize; 3]; 2]> {
        let has_factors = counters.scalars.get(OBSERVATIONS).is_some_and(|count| count > 0.0);
        let (frequency, warmup) = (options.factor_frequency, options.precondition_warmup);
        let is_wanted = !has_factors || is_due(counters.step.saturating_add(1), frequency, warmup);
        (is_wanted && !widths.contains(&0)).then(|| self.factor_shapes(options, widths))
    }

    /// Refuses state that no run can have produced, or that was made for another form or other blocks.
    pub(crate) fn check_state<'a>(
        self,
        shape: &[usize],
        counters: &Counters,
        slots: impl Iterator<Item = (&'a SlotSpec, &'a Tensor<'a>)>,
    ) -> Result<()> {
        for (name, now) in [(HAS_BIAS, self.has_bias), (TRANSPOSED, self.transposed)] {
            let is_same = counters.scalars.get(name).is_none_or(|saved| saved == flag(now));
            ensure!(
                is_same,
                Mismatch,
                "its state is of a layer with {name} = {}, but now that is {now}",
                !now
            );
        }
        let [observations, unit] =
            [OBSERVATIONS, UNIT].map(|it| counters.scalars.get(it).unwrap_or(0.0));
        ensure!(
            observations >= 0.0 && observations.fract() == 0.0,
            Mismatch,
            "its {OBSERVATIONS:?} is no count"
        );
        ensure!(unit >= 0.0, Mismatch, "its {UNIT:?} is negative");

        let lens = self.lens(self.widths(shape)?);
        let stacks =
            slots.filter(|(spec, _)| FACTORS.contains(&spec.name) || INVERSES.contains(&spec.name));
        for ((spec, stack), &len) in stacks.zip(lens.iter().cycle()) {
            check_blocks(spec.name, len, stack.shape(), &spec.shape)?;
            ensure!(stack.region().layout.is_dense(), Mismatch, "its factors are not row-major");
        }
        Ok(())
    }

    /// Refuses sums that do not go with the layer's weight.
    pub(crate) fn check_sums(
        self,
        options: &Kfac,
        weight: &Tensor<'_>,
        sums: &Sums<'_>,
    ) -> Result<()> {
        let (widths, seen) = (self.widths(weight.shape())?, sums.widths);
        ensure!(
            seen == widths,
            InvalidInput,
            "it has {widths:?} inputs and outputs, but {seen:?} were observed"
        );
        let (dtype, place) = (weight.dtype().computed_in(), weight.place());
        let (lens, shapes) = (self.lens(widths), self.factor_shapes(options, widths));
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
        Ok(())
    }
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

/// Refuses a bias that does not go with the weight of this name. Each comes with its options.
pub(crate) fn check_bias(
    (bias, own): (&Tensor<'_>, &Kfac),
    (weight, theirs): (&Tensor<'_>, &Kfac),
    name: &str,
    form: Form,
) -> Result<()> {
    let [_, outputs] = form.widths(weight.shape())?;
    ensure!(
        own.maximize == theirs.maximize,
        InvalidOption,
        "it is the bias of {name:?}, so it must agree with that on maximize"
    );
    ensure!(
        bias.region().layout.len() == outputs,
        InvalidInput,
        "it has shape {:?}, but is the bias of {name:?}, which has {outputs} outputs",
        bias.shape()
    );
    let [own, theirs] = [bias, weight].map(|tensor| (tensor.dtype(), tensor.place()));
    ensure!(
        (own.0.computed_in(), own.1) == (theirs.0.computed_in(), theirs.1),
        InvalidInput,
        "it is {} on {}, but is the bias of {name:?}, which is {} on {}",
        own.0,
        own.1,
        theirs.0,
        theirs.1
    );
    Ok(())
}
