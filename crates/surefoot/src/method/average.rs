//! The running average of a weight, and the swap that puts it in the weight's place.
//!
//! While an average is swapped in, the weight's own bits are parked in a slot. So a checkpoint that
//! is taken meanwhile holds both, and the run can go on from it exactly.

use surefoot_kernels::codec::Codec;
use surefoot_kernels::lane::Lane;
use surefoot_kernels::{fields, formulas};

use super::recorder::Recorder;
use super::{Action, SlotList};
use crate::state::{AVERAGE, EVALUATING, PARKED};

fields! {
    pub(super) struct AverageRate { average_rate }
    struct Averaged { average, weight: Read }
    struct Returned { weight: Update, average: Update, shown: Read, parked: Read }
}

/// The average, moved towards the weight.
#[inline(always)]
pub(super) fn take_in<L: Lane>(k: &AverageRate<L>, average: L, weight: L) -> L {
    // A mask may be a weight of minus infinity, whose distance from itself is NaN.
    let is_weight = average.eq(weight) | k.average_rate.eq(weight.lit(1.0));
    L::select(is_weight, weight, average.lerp(weight, k.average_rate))
}

formulas! {
    fn TakeIn<L>(k: AverageRate<L>, x: Averaged<L>) {
        x.average = take_in(k, x.average, x.weight);
    }

    /// An element that the user has changed meanwhile keeps its new value, and starts a new average.
    fn Return<L>(_: (), x: Returned<L>) {
        let is_unchanged = x.weight.eq(x.shown);
        x.average = L::select(is_unchanged, x.average, x.weight);
        x.weight = L::select(is_unchanged, x.parked, x.weight);
    }
}

impl SlotList<'_> {
    /// The running average. It is as wide as the arithmetic, since it moves by far less than the
    /// spacing of a half.
    pub fn average(&mut self) {
        self.exact(AVERAGE, self.shape).is_optional = true;
    }

    /// Where the weight is kept from [`Action::Eval`] to [`Action::Train`].
    pub fn parked_weight(&mut self) {
        let is_consumed = self.action == Action::Train;
        self.push(PARKED, self.shape, Codec::nearest(self.dtype)).is_consumed = is_consumed;
    }
}

impl Recorder<'_> {
    pub(super) fn average_rate(&self) -> AverageRate<f64> {
        let starts = self.clock.is_average_new || self.clock.counters.step <= 1;
        let decay = self.storage.average.filter(|_| !starts);
        AverageRate { average_rate: 1.0 - decay.unwrap_or(0.0) }
    }

    /// Takes the weight into any running average, in a pass of its own.
    pub fn update_average(&mut self) {
        if self.storage.average.is_some() && !self.storage.writes_direction {
            let x = Averaged { average: self.slot(AVERAGE), weight: self.weight() };
            self.sweep::<TakeIn>(self.average_rate(), x);
        }
    }

    /// The start of any swap: notes its direction, and parks the weight if it is to be replaced.
    pub fn begin_swap(&mut self, action: Action) {
        *self.clock.scalar(EVALUATING) = f64::from(u8::from(action == Action::Eval));
        if action == Action::Eval {
            self.program.copy(self.view(PARKED), self.weight);
        }
    }

    /// Swaps the running average in or out. A master copy or a remainder stays as it is, and so is
    /// valid again when the weight returns.
    pub fn swap_average(&mut self, action: Action) {
        if self.clock.is_average_new {
            self.update_average();
        }
        if action == Action::Eval {
            return self.program.copy(self.weight, self.view(AVERAGE));
        }
        let shown = self.program.scratch(self.weight.dtype(), self.weight.shape());
        self.program.copy(&shown, self.view(AVERAGE));
        let (weight, parked) = (self.weight.into(), self.view(PARKED).into());
        let x = Returned { weight, average: self.slot(AVERAGE), shown: shown.into(), parked };
        self.sweep::<Return>((), x);
    }
}
