//! The end of an iteration: the move to a trial, the pair that it makes, and what it proves.

use std::mem::swap;

use surefoot_kernels::vectors::Operand;

use super::{Driver, Phase, Progress};
use crate::Result;
use crate::lbfgs::compact::Curvature;
use crate::lbfgs::options::Reason;
use crate::lbfgs::search::Search;

/// The most steps in a row that meet a tolerance in vain, because the gradient is still large.
const MAX_DOUBTS: u32 = 20;

impl Driver {
    /// Ends an iteration at the trial. Only a `whole` step can show that little is left to gain.
    pub(super) fn take_step(&mut self, value: f64, whole: bool) -> Result<()> {
        let Self { options, progress, .. } = &*self;
        let flat = options.is_negligible(value - progress.value, progress.value);
        // A fixed step can also be flat by jumping across a valley, and any step short by scale.
        let (searched, Search { step, slope, .. }) = (self.searches(), &progress.search);
        let promised = 0.5 * slope * if searched { *step } else { step.max(1.0) };
        let settled = (searched && flat) || self.is_slight(promised);
        let confirmed = progress.carried.confirming;
        if (value - progress.value).abs() > options.value_tolerance * self.scale() {
            self.progress.carried.doubts = 0;
        }

        let longest = self.accept(value)?;
        self.progress.iterations += 1;
        let short = self.options.torch.is_some() && self.options.is_negligible(longest, 0.0);
        let met = short.then_some(Reason::StepTolerance).or(flat.then_some(Reason::ValueTolerance));
        if met.is_none() || !whole {
            self.iterate(None)
        } else if !settled {
            self.iterate(Some(Reason::Stalled))
        } else if !searched && self.is_steep() {
            self.confirm()
        } else if searched && !confirmed && self.doubts()? {
            self.iterate(None)
        } else {
            self.iterate(met)
        }
    }

    /// Whether to go on although a step met a tolerance. On a badly scaled problem steps are flat
    /// far from the minimum, until the pairs have learnt the scales, and only the gradient shows it.
    ///
    /// The bound, the tolerance's cube root, is from Gill, Murray and Wright's "Practical
    /// Optimization". The gradient is taken relative to the sizes of both `f` and `x`.
    pub(super) fn doubts(&mut self) -> Result<bool> {
        let size = self.space.norms(self.accepted.x.tensor())?.max.max(1.0);
        let bound = libm::cbrt(self.options.value_tolerance) * self.scale();
        let progress = &mut self.progress;
        let doubts = progress.stationarity * size > bound && progress.carried.doubts < MAX_DOUBTS;
        progress.carried.doubts += u32::from(doubts);
        Ok(doubts)
    }

    /// The size of `f`. Near 0 it counts as 1, unless the whole run has been far smaller.
    fn scale(&self) -> f64 {
        let Progress { value, start_value, .. } = self.progress;
        // In PyTorch each call of `step` is a start, and the tolerance is absolute.
        let least = if self.options.torch.is_some() { 1.0 } else { start_value.abs().min(1.0) };
        value.abs().max(least)
    }

    /// Moves to the trial, and keeps the pair that leads there. Returns the most that a variable moved.
    pub(super) fn accept(&mut self, value: f64) -> Result<f64> {
        // Should the pair not fit in memory, the run has a consistent end.
        self.progress.phase = Phase::Done(Reason::Stalled);
        let carried = &mut self.progress.carried;
        (carried.under_way, carried.backing_off, carried.confirming) = (true, false, false);

        // The pair overwrites the old point while that is in the cache.
        let (epsilon, Self { space, accepted: old, trial: new, .. }) = (self.epsilon(), &mut *self);
        let [s, y] = [&mut old.x, &mut old.gradient].map(|old| Operand::from(old.tensor_mut()));
        let [x, g] = [&new.x, &new.gradient].map(|new| Operand::from(new.tensor()));
        let pass = space.pass().combine(s, [(1.0, x), (-1.0, s)]).combine(y, [(1.0, g), (-1.0, y)]);
        let found = pass.dots([s, y], [s, y]).norms(s).norms(g).run()?;
        let [longest, largest] = [0, 1].map(|index| found.norms(index).max);
        let mut curvature = Curvature::from_products(found.products, epsilon);
        self.move_to_trial(value, largest);

        let (s, y) = (&mut self.trial.x, &mut self.trial.gradient);
        if self.geometry.edit_pair(&self.accepted.x, s, y) {
            curvature = Curvature::of(&mut self.space, &[s.tensor(), y.tensor()])?;
        }
        if let Some(curvature) = curvature {
            self.ring.trade(&self.space, [s, y], curvature)?;
        }
        Ok(longest)
    }

    /// `largest` is the max-norm of the trial's gradient.
    pub(super) fn move_to_trial(&mut self, value: f64, largest: f64) {
        swap(&mut self.accepted, &mut self.trial);
        let stationarity = self.geometry.stationarity(&self.accepted, largest);
        let progress = &mut self.progress;
        (progress.value, progress.stationarity) = (value, stationarity);

        let (before, idle) = progress.records;
        let records = [before[0].min(value), before[1].min(stationarity)];
        progress.records = (records, if records == before { idle.saturating_add(1) } else { 0 });
    }
}
