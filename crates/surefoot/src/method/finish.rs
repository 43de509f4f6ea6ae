//! The stage that turns a direction into a new weight, in the same pass that finds the direction.
//!
//! ```text
//! w = w * (1 - lr * weight_decay) - lr * direction
//! ```
//!
//! Cautious decay (Chen et al. 2025) spares the elements that the direction moves away from zero.
//!
//! Every method ends with this, but for Stiefel and Schedule-Free, which set the weight themselves.

use std::marker::PhantomData;

use surefoot_kernels::fields;
use surefoot_kernels::fields::Fields;
use surefoot_kernels::formula::Formula;
use surefoot_kernels::lane::Lane;
use surefoot_kernels::program::{Operand, View};

use super::recorder::Recorder;

/// The last part of a method's maths: what each element of the weight descends along.
pub(crate) trait Direction: 'static {
    type Coefficients<T>: Fields<T>;
    type Operands<T>: Fields<T>;

    /// As in [`Formula`].
    const FUSES_HALVES: bool = false;
    const CLAMPS_GRADIENT: bool = true;

    /// It must be `#[inline(always)]`.
    fn direction<L: Lane>(k: &Self::Coefficients<L>, weight: L, x: &mut Self::Operands<L>) -> L;
}

fields! {
    struct Rates { lr, decay_factor, outward_decay_factor }
    struct Weight { weight: Update }
    struct Stored { direction: Read }
}

struct Finish<D>(PhantomData<D>);

impl<D: Direction> Formula for Finish<D> {
    type Coefficients<T> = (Rates<T>, D::Coefficients<T>);
    type Operands<T> = (Weight<T>, D::Operands<T>);

    const FUSES_HALVES: bool = D::FUSES_HALVES;
    const CLAMPS_GRADIENT: bool = D::CLAMPS_GRADIENT;

    #[inline(always)]
    fn apply<L: Lane>((rates, k): &Self::Coefficients<L>, (own, x): &mut Self::Operands<L>) {
        let direction = D::direction(k, own.weight, x);
        let is_outward = (direction * own.weight).lt(direction.lit(0.0));
        let factor = L::select(is_outward, rates.outward_decay_factor, rates.decay_factor);
        own.weight = direction.mul_add(-rates.lr, own.weight * factor);
    }
}

impl Direction for Stored<()> {
    type Coefficients<T> = ();
    type Operands<T> = Stored<T>;

    #[inline(always)]
    fn direction<L: Lane>((): &(), _: L, x: &mut Stored<L>) -> L {
        x.direction
    }
}

impl Recorder<'_> {
    /// Decays the weight, and moves it against a direction.
    pub fn finish<D: Direction>(&mut self, k: D::Coefficients<f64>, x: D::Operands<Operand>) {
        let outward_decay_factor = if self.is_decay_cautious { 1.0 } else { self.decay_factor };
        let rates = Rates { lr: self.lr, decay_factor: self.decay_factor, outward_decay_factor };
        self.sweep::<Finish<D>>((rates, k), (Weight { weight: self.weight() }, x));
    }

    /// The same for a direction that is already in memory. Only such a one can be handed to other
    /// processes, which then [finish](super::Action::Finish) their own shards.
    pub fn finish_along(&mut self, direction: &View) {
        match self.storage.writes_direction {
            true => self.program.copy(self.weight, direction),
            false => self.finish::<Stored<()>>((), Stored { direction: direction.into() }),
        }
    }
}
