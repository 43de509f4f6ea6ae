//! The simplest kind of method: one formula, applied to each element alone.

use std::marker::PhantomData;

use surefoot_kernels::fields::Fields;
use surefoot_kernels::lane::Lane;
use surefoot_kernels::{Result, fields};

use crate::method::{Clock, Direction, Method, Recorder, SlotList};
use crate::options::Options;

/// An algorithm whose step is a single sweep.
pub(crate) trait Rule: Options + Default + 'static {
    /// What `direction` sees in place of the options, so that a schedule recompiles no GPU kernel.
    type Coefficients<T>: Fields<T>;
    /// One element of each slot. The field names are the slots' names.
    type State<T>: Fields<T>;

    /// As in [`Method::scalars`].
    const SCALARS: &[(&str, f64)] = &[];
    /// As in [`Formula`](surefoot_kernels::formula::Formula).
    const CLAMPS_GRADIENT: bool = true;

    /// As in [`Direction`]. That loop takes long to compile, so only the most used rule has it.
    const FUSES_TRACKED_HALVES: bool = false;
    /// Whether the direction is the whole step, which the rate does not multiply.
    const HAS_OWN_STEP_SIZES: bool = false;

    /// This step's coefficients, computed in `f64` with `libm`.
    fn coefficients(&self, clock: &mut Clock) -> Self::Coefficients<f64>;

    /// Updates the state, and gives what the weight descends along. It must be `#[inline(always)]`.
    fn direction<L: Lane>(k: &Self::Coefficients<L>, grad: L, s: &mut Self::State<L>) -> L;

    /// Whether `weight_decay` is an L2 penalty, which is added to the gradient, and not decoupled.
    fn has_l2_penalty(&self) -> bool {
        false
    }

    /// Refuses options that are each in range but do not go together.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// As in [`Method::validate_start`].
    fn validate_start(&self) -> Result<()> {
        Ok(())
    }

    /// As in [`Method::start`].
    fn start(&self, _step: &mut Recorder<'_>) {}

    /// As in [`Method::updates_rows`].
    fn updates_rows(&self) -> bool {
        false
    }

    /// Whether these options need a slot. One that is not kept reads as zero.
    fn keeps(&self, _slot: &str) -> bool {
        true
    }

    /// Whether a slot must keep the arithmetic's precision even if the user asked for narrow state.
    fn needs_full_precision(&self, _slot: &str) -> bool {
        false
    }
}

fields! {
    struct Penalty { l2 }
    struct Gradient { grad: Gradient }
}

/// A rule, after any L2 penalty.
struct Penalised<R>(PhantomData<R>);

impl<R: Rule> Direction for Penalised<R> {
    type Coefficients<T> = (Penalty<T>, R::Coefficients<T>);
    type Operands<T> = (Gradient<T>, R::State<T>);

    const FUSES_HALVES: bool = true;
    const CLAMPS_GRADIENT: bool = R::CLAMPS_GRADIENT;
    const FUSES_TRACKED_HALVES: bool = R::FUSES_TRACKED_HALVES;

    #[inline(always)]
    fn direction<L: Lane>(
        (penalty, k): &Self::Coefficients<L>,
        weight: L,
        (x, s): &mut Self::Operands<L>,
    ) -> L {
        // A mask may be a weight of minus infinity, and zero times that would be NaN.
        let grad = weight.zero_unless(penalty.l2.is_set()).mul_add(penalty.l2, x.grad);
        R::direction(k, grad, s)
    }
}

impl<R: Rule> Method for R {
    fn slots(&self, slots: &mut SlotList<'_>) {
        R::State::from_fn(|field| {
            let slot = match field.name {
                name if !self.keeps(name) => return,
                name if self.needs_full_precision(name) => slots.exact(name, slots.shape),
                name => slots.moment(name),
            };
            slot.is_optional = !R::default().keeps(field.name);
        });
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let l2 = if self.has_l2_penalty() { self.common().weight_decay } else { 0.0 };
        let k = (Penalty { l2 }, self.coefficients(step.clock));
        if R::HAS_OWN_STEP_SIZES {
            step.lr = 1.0;
        }
        step.finish::<Penalised<R>>(k, (Gradient { grad: step.grad() }, step.state()));
    }

    fn validate(&self) -> Result<()> {
        Rule::validate(self)
    }

    fn validate_start(&self) -> Result<()> {
        Rule::validate_start(self)
    }

    fn start(&self, step: &mut Recorder<'_>) {
        Rule::start(self, step);
    }

    fn updates_rows(&self) -> bool {
        Rule::updates_rows(self)
    }

    fn has_decoupled_decay(&self) -> bool {
        !self.has_l2_penalty()
    }

    fn scalars(&self) -> &'static [(&'static str, f64)] {
        R::SCALARS
    }
}
