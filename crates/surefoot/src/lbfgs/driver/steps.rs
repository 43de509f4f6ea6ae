//! The end of an iteration: the move to a trial, and the pair that it makes.

use std::mem::swap;

use surefoot_kernels::vectors::VectorRef;

use super::{Driver, Phase};
use crate::Result;
use crate::lbfgs::compact::Curvature;
use crate::lbfgs::inverse_hessian::Form;
use crate::lbfgs::options::Reason;

impl Driver {
    /// Ends an iteration at the trial. Only a `whole` step can show that little is left to gain.
    pub(super) fn take_step(&mut self, value: f64, whole: bool) -> Result<()> {
        if self.options.torch.is_some() {
            return self.take_step_like_torch(value, whole);
        }
        let before = self.progress.value;
        self.progress.check.goes_by_slopes &= before - value <= self.noise();
        let is_flat = whole && self.options.tolerates(value - before, before);
        self.accept(value)?;
        self.progress.iterations += 1;
        self.iterate(is_flat.then_some(Reason::ValueTolerance))
    }

    /// Moves to the trial, and keeps the pair that leads there. Returns the most that a variable moved.
    pub(super) fn accept(&mut self, value: f64) -> Result<f64> {
        // Should the pair not fit in memory, the run has a consistent end.
        self.progress.phase = Phase::Done(Reason::Stalled);
        let carried = &mut self.progress.carried;
        (carried.under_way, carried.backing_off, carried.confirming) = (true, false, false);

        // Once the estimate has its own units, the angle between `s` and `y` says nothing.
        let epsilon = if matches!(self.estimate.form, Form::Pairs) { self.epsilon() } else { 0.0 };
        // The pair overwrites the old point while that is in the cache.
        let Self { space, accepted: old, trial: new, .. } = self;
        let [s, y] = [&mut old.x, &mut old.gradient].map(|old| VectorRef::from(old.tensor_mut()));
        let [x, g] = [&new.x, &new.gradient].map(|new| VectorRef::from(new.tensor()));
        let pass = space.pass().combine(s, [(1.0, x), (-1.0, s)]).combine(y, [(1.0, g), (-1.0, y)]);
        let found = pass.dots([s, y], [s, y]).norms(s).norms(g).run()?;
        let [longest, largest] = [0, 1].map(|index| found.norms(index).max);
        let mut curvature = Curvature::from_products(found.products, epsilon);
        self.progress.last_fall = (self.progress.value - value).clamp(0.0, f64::MAX);
        self.move_to_trial(value, largest);

        let (s, y) = (&mut self.trial.x, &mut self.trial.gradient);
        if self.geometry.edit_pair(&self.accepted.x, s, y) {
            curvature =
                Curvature::with_least_cosine(&mut self.space, &[s.tensor(), y.tensor()], epsilon)?;
        }
        if let Some(curvature) = curvature {
            if let Form::Dense(broyden) = &mut self.estimate.form {
                // A measured Hessian is scaled already, and does better under the update of BFGS.
                let search = &self.progress.search;
                let is_self_scaled = self.progress.check.findings.is_none();
                let along = is_self_scaled.then_some((search.step, search.slope));
                broyden.learn([s.tensor(), y.tensor()], along)?;
            }
            self.estimate.ring.trade(&self.space, [s, y], curvature)?;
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
