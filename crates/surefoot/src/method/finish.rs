//! The stage that turns a direction into a new weight, in the same pass that finds the direction.
//!
//! ```text
//! w = w * (1 - lr * weight_decay) - lr * direction
//! ```
//!
//! Cautious decay (Chen et al. 2025) spares the elements that the direction moves away from zero.
//! A method that sets the weight itself gives an [`Update`] in place of a [`Direction`]. Either way,
//! the same pass keeps the [running average](super::average) and adds up a monitor's sums.

use std::marker::PhantomData;

use surefoot_kernels::fields::{Fields, Role};
use surefoot_kernels::formula::Formula;
use surefoot_kernels::lane::Lane;
use surefoot_kernels::program::{Operand, View};
use surefoot_kernels::{fields, formulas};

use super::average::{AverageRate, take_in};
use super::recorder::{MonitoredSums, Recorder};
use crate::state::AVERAGE;

/// The last part of a method's maths: what each element of the weight descends along.
pub(crate) trait Direction: 'static {
    type Coefficients<T>: Fields<T>;
    type Operands<T>: Fields<T>;

    /// As in [`Formula`].
    const FUSES_HALVES: bool = false;
    const CLAMPS_GRADIENT: bool = true;
    /// Whether halves are fused in a step with an average or a monitor too.
    const FUSES_TRACKED_HALVES: bool = false;

    /// It must be `#[inline(always)]`.
    fn direction<L: Lane>(k: &Self::Coefficients<L>, weight: L, x: &mut Self::Operands<L>) -> L;
}

/// As [`Direction`], for what each element of the weight becomes.
pub(crate) trait Update: 'static {
    type Coefficients<T>: Fields<T>;
    type Operands<T>: Fields<T>;

    const FUSES_HALVES: bool = false;
    const CLAMPS_GRADIENT: bool = true;
    const FUSES_TRACKED_HALVES: bool = false;

    fn new_weight<L: Lane>(k: &Self::Coefficients<L>, weight: L, x: &mut Self::Operands<L>) -> L;
}

fields! {
    struct Rates { lr, decay_factor, outward_decay_factor }
    struct Stored { value: Read }
    struct Weight { weight: Update }
    struct Optional { average, of_weight: RoughSquares, of_update: RoughSquares, of_gradient: RoughGradientSquares }
    struct WeightSum { weight: Read, sum: RoughSquares }
    struct GradientSum { grad: Gradient, sum: RoughGradientSquares }
}

struct Descent<D>(PhantomData<D>);

impl<D: Direction> Update for Descent<D> {
    type Coefficients<T> = (Rates<T>, D::Coefficients<T>);
    type Operands<T> = D::Operands<T>;

    const FUSES_HALVES: bool = D::FUSES_HALVES;
    const CLAMPS_GRADIENT: bool = D::CLAMPS_GRADIENT;
    const FUSES_TRACKED_HALVES: bool = D::FUSES_TRACKED_HALVES;

    #[inline(always)]
    fn new_weight<L: Lane>(
        (rates, k): &Self::Coefficients<L>,
        weight: L,
        x: &mut D::Operands<L>,
    ) -> L {
        let direction = D::direction(k, weight, x);
        let mut decayed = weight * rates.decay_factor;
        // The choice has to wait for the direction, which would lengthen every plain step.
        if !L::is_all_set(rates.outward_decay_factor.eq(rates.decay_factor)) {
            let is_outward = (direction * weight).lt(direction.lit(0.0));
            decayed = L::select(is_outward, weight * rates.outward_decay_factor, decayed);
        }
        direction.mul_add(-rates.lr, decayed)
    }
}

struct Finish<U>(PhantomData<U>);

impl<U: Update> Formula for Finish<U> {
    type Coefficients<T> = U::Coefficients<T>;
    type Operands<T> = (Weight<T>, U::Operands<T>);

    const FUSES_HALVES: bool = U::FUSES_HALVES;
    const CLAMPS_GRADIENT: bool = U::CLAMPS_GRADIENT;

    #[inline(always)]
    fn apply<L: Lane>(k: &Self::Coefficients<L>, (own, x): &mut Self::Operands<L>) {
        own.weight = U::new_weight(k, own.weight, x);
    }
}

/// The same with an average or a monitor's sums. It has loops of its own, since holding on to their
/// inputs would take registers from every plain step.
struct FinishAndTrack<U>(PhantomData<U>);

impl<U: Update> Formula for FinishAndTrack<U> {
    type Coefficients<T> = (AverageRate<T>, U::Coefficients<T>);
    type Operands<T> = ((Weight<T>, U::Operands<T>), Optional<T>);

    const FUSES_HALVES: bool = U::FUSES_TRACKED_HALVES;
    const CLAMPS_GRADIENT: bool = U::CLAMPS_GRADIENT;

    #[inline(always)]
    fn apply<L: Lane>((rate, k): &Self::Coefficients<L>, (x, optional): &mut Self::Operands<L>) {
        let old = x.0.weight;
        Finish::<U>::apply(k, x);
        optional.average = take_in(rate, optional.average, x.0.weight);
        (optional.of_weight, optional.of_update) = (old, x.0.weight - old);
    }
}

impl Direction for Stored<()> {
    type Coefficients<T> = ();
    type Operands<T> = Stored<T>;

    #[inline(always)]
    fn direction<L: Lane>((): &(), _: L, x: &mut Stored<L>) -> L {
        x.value
    }
}

impl Update for Stored<()> {
    type Coefficients<T> = ();
    type Operands<T> = Stored<T>;

    #[inline(always)]
    fn new_weight<L: Lane>((): &(), _: L, x: &mut Stored<L>) -> L {
        x.value
    }
}

formulas! {
    fn SumWeight<L>(_: (), x: WeightSum<L>) {
        x.sum = x.weight;
    }

    fn SumGradient<L>(_: (), _x: GradientSum<L>) {}
}

impl Recorder<'_> {
    /// Decays the weight, and moves it against a direction.
    pub fn finish<D: Direction>(&mut self, k: D::Coefficients<f64>, x: D::Operands<Operand>) {
        let outward_decay_factor = if self.is_decay_cautious { 1.0 } else { self.decay_factor };
        let rates = Rates { lr: self.lr, decay_factor: self.decay_factor, outward_decay_factor };
        self.update::<Descent<D>>((rates, k), x);
    }

    /// The same for a direction that is already in memory. Only such a one can be handed to other
    /// processes, which then [finish](super::Action::Finish) their own shards.
    pub fn finish_along(&mut self, direction: &View) {
        if !self.storage.writes_direction {
            return self.finish::<Stored<()>>((), Stored { value: direction.into() });
        }
        self.program.copy(self.weight, direction);
        self.sum_gradient();
    }

    /// Gives the weight the values of a view.
    pub fn replace_weight(&mut self, values: &View) {
        self.update::<Stored<()>>((), Stored { value: values.into() });
    }

    /// The one way in which a step writes the weight.
    pub fn update<U: Update>(&mut self, k: U::Coefficients<f64>, x: U::Operands<Operand>) {
        let mut has_gradient = false;
        U::Operands::from_fn(|field| has_gradient |= field.role == Role::Gradient);
        let mut optional = Optional {
            average: self.slot(AVERAGE),
            of_weight: self.monitored_sum(|sums| &mut sums.weight),
            of_update: self.monitored_sum(|sums| &mut sums.update),
            of_gradient: Operand::Absent,
        };
        match has_gradient {
            true => optional.of_gradient = self.monitored_sum(|sums| &mut sums.gradient),
            false => self.sum_gradient(),
        }

        // A sparse step reaches only some rows, but these two concern them all.
        let is_sparse = self.program.rows.is_some();
        if is_sparse {
            optional.average = Operand::Absent;
            if let sum @ Operand::Sum(_) =
                std::mem::replace(&mut optional.of_weight, Operand::Absent)
            {
                self.sweep::<SumWeight>((), WeightSum { weight: self.weight(), sum });
            }
        }
        let own = Weight { weight: self.weight() };
        if self.clock.monitored.is_none() && matches!(optional.average, Operand::Absent) {
            self.sweep::<Finish<U>>(k, (own, x));
        } else {
            self.sweep::<FinishAndTrack<U>>((self.average_rate(), k), ((own, x), optional));
        }
        if is_sparse {
            self.update_average();
        }
    }

    /// For a method whose last pass does not read the gradient.
    fn sum_gradient(&mut self) {
        if self.clock.monitored.is_some_and(|sums| sums.has_gradient) {
            let sum = self.monitored_sum(|sums| &mut sums.gradient);
            self.sweep::<SumGradient>((), GradientSum { grad: self.grad(), sum });
        }
    }

    /// A sum among the outputs, if the step is monitored. Its position goes to the given place.
    fn monitored_sum(&mut self, place: fn(&mut MonitoredSums) -> &mut Option<usize>) -> Operand {
        let Some(sums) = &mut self.clock.monitored else { return Operand::Absent };
        *place(sums) = Some(self.program.output_len());
        self.program.output_sum()
    }
}
