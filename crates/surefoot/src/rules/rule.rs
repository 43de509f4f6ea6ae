//! The simplest kind of method: one formula, applied to each element alone.

use std::marker::PhantomData;

use surefoot_kernels::fields::Fields;
use surefoot_kernels::formula::Formula;

use super::prelude::*;

/// An algorithm whose step is a single sweep.
pub(crate) trait Rule: Options + 'static {
    /// What `update` sees in place of the options, so that a schedule recompiles no GPU kernel.
    type Coefficients<T>: Fields<T>;
    /// One element of each slot. The field names are the slots' names.
    type State<T>: Fields<T>;

    /// As in [`Method`].
    const SCALARS: &[(&str, f64)] = &[];
    /// As in [`Formula`].
    const CLAMPS_GRADIENT: bool = true;

    /// Refuses options that are each in range but do not go together.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Whether these options need a slot. One that is not kept reads as zero.
    fn keeps(&self, _slot: &str) -> bool {
        true
    }

    /// Whether a slot must keep the arithmetic's precision even if the user asked for `bf16` state.
    fn is_delicate(&self, _slot: &str) -> bool {
        false
    }

    /// This step's coefficients, computed in `f64` with `libm`.
    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64>;

    /// The new weight. It must be `#[inline(always)]`.
    fn update<L: Lane>(k: &Self::Coefficients<L>, weight: L, grad: L, s: &mut Self::State<L>) -> L;
}

fields! {
    /// The operands that every update has.
    pub(crate) struct Inputs { weight: Update, grad: Gradient }
}

impl Inputs<Operand> {
    pub fn of(step: &Step<'_>) -> Self {
        Self { weight: step.weight(), grad: step.grad() }
    }
}

/// A rule as a formula.
struct Sweep<R>(PhantomData<R>);

impl<R: Rule> Formula for Sweep<R> {
    type Coefficients<T> = R::Coefficients<T>;
    type Operands<T> = (Inputs<T>, R::State<T>);

    const STREAMS_BF16: bool = true;
    const CLAMPS_GRADIENT: bool = R::CLAMPS_GRADIENT;

    #[inline(always)]
    fn apply<L: Lane>(k: &R::Coefficients<L>, (x, state): &mut Self::Operands<L>) {
        x.weight = R::update(k, x.weight, x.grad, state);
    }
}

impl<R: Rule> Method for R {
    fn validate(&self) -> Result<()> {
        Rule::validate(self)
    }

    fn scalars(&self) -> &'static [(&'static str, f64)] {
        R::SCALARS
    }

    fn slots(&self, slots: &mut SlotList<'_>) -> Result<()> {
        R::State::from_fn(|field| match field.name {
            name if !self.keeps(name) => {}
            name if self.is_delicate(name) => slots.exact(name, slots.shape),
            name => slots.moment(name),
        });
        Ok(())
    }

    fn record(&self, step: &mut Step<'_>) {
        let k = self.coefficients(&mut step.clock);
        step.sweep::<Sweep<R>>(k, (Inputs::of(step), step.state()));
    }
}
