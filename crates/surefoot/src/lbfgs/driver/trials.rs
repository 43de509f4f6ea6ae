//! The trials along one direction, and what becomes of a search however it ends.

use std::mem::{swap, take};

use super::{Driver, Progress};
use crate::Result;
use crate::lbfgs::options::Reason;
use crate::lbfgs::search::Verdict;

/// The relative error of a function that computes in single precision, whatever type it returns.
/// A change that small counts as rounding if the slopes contradict it.
const SINGLE_ROUNDING: f64 = 16.0 * f32::EPSILON as f64;

impl Driver {
    /// Writes the search's trial point, backing away from one that overflows. Tells if it could.
    pub(super) fn propose(&mut self) -> Result<bool> {
        loop {
            if self.place_trial(self.progress.search.step)? {
                return Ok(true);
            }
            if self.progress.search.retreat() == Verdict::GiveUp {
                return Ok(false);
            }
        }
    }

    fn place_trial(&mut self, step: f64) -> Result<bool> {
        let ray = [&self.accepted.x, &self.direction];
        self.geometry.advance(&mut self.space, ray, step, &mut self.trial.x)
    }

    /// Accepts the trial, proposes another, or ends the search.
    pub(super) fn judge(&mut self, value: f64) -> Result<()> {
        // Any element of the gradient that is not finite shows in its product with the direction.
        let slope = self.space.dot(self.trial.gradient.tensor(), self.direction.tensor())?;
        let is_torch = self.options.torch.is_some();
        let hidden_noise = if is_torch { 0.0 } else { SINGLE_ROUNDING * self.values().scale() };
        let (noise, searches, progress) = (self.noise(), self.searches(), &mut self.progress);
        let (slope, change) = (slope + progress.penalty_slope, value - progress.value);
        let (search, overdue) = (&mut progress.search, take(&mut progress.carried.unchecked));
        progress.evaluations += 1;
        search.trials += 1;

        let step = search.step;
        let must_fall = progress.carried.backing_off || progress.carried.confirming;
        let verdict = if !(slope.is_finite() && change.is_finite()) {
            (progress.carried.met_nonfinite, progress.carried.backing_off) = (true, true);
            search.retreat()
        } else if (overdue || !searches) && must_fall && change > 0.0 {
            search.retreat()
        } else if overdue {
            self.accept(value)?;
            return self.iterate(None);
        } else if !searches {
            let whole = !must_fall && !search.met_non_finite();
            return self.take_step(value, whole);
        } else {
            // Where the change drowns in rounding, the slopes at both ends still tell it.
            let estimate = step * search.slope.midpoint(slope);
            let (first, last) = (step * search.slope, step * slope);
            let is_credible = first.min(last) <= change && change <= first.max(last);
            let own_noise = noise;
            let noise = if is_credible { noise } else { noise.max(hidden_noise) };
            let drowned = change.abs() <= noise && estimate.abs() <= noise;
            let verdict = search.advance(if drowned { estimate } else { change }, slope);

            // A function that is noisier than its dtype leaves no other way to go on.
            let may_rise = (self.options.value_tolerance == 0.0 && value <= progress.start_value)
                || (progress.check.goes_by_slopes
                    && (change == 0.0 || change > own_noise || progress.check.may_rise));
            if verdict == Verdict::Wolfe && (change < 0.0 || may_rise) {
                return self.take_step(value, true);
            }
            if verdict == Verdict::Wolfe && (!is_torch || self.is_slight(estimate)) {
                return self.conclude(if is_torch {
                    Reason::ValueTolerance
                } else {
                    Reason::Stalled
                });
            }
            let progress = &mut self.progress;
            if value < progress.lowest.map_or(progress.value, |(_, lowest)| lowest) {
                progress.lowest = Some((step, value));
                swap(&mut self.lowest_gradient, &mut self.trial.gradient);
            }
            verdict
        };

        let Self { options, progress, .. } = self;
        let goes_on = verdict == Verdict::Continue && progress.search.trials < options.max_trials;
        if goes_on && progress.evaluations >= options.max_evaluations {
            return self.run_out();
        }
        if goes_on && self.propose()? { Ok(()) } else { self.give_up() }
    }

    /// Ends a search that the budget cut short.
    fn run_out(&mut self) -> Result<()> {
        if let Some(value) = self.return_to_lowest()? {
            return self.take_step(value, false);
        }
        self.progress.carried.next_step = Some(self.progress.search.step);
        self.stop(Reason::EvaluationLimit)
    }

    /// Ends a search that found no Wolfe step. That it made little progress then proves nothing,
    /// unless it went straight downhill and its bracket leaves no room for more.
    fn give_up(&mut self) -> Result<()> {
        let Progress { search, value, carried, .. } = &self.progress;
        let (blocked, before) = (search.met_non_finite(), *value);
        let modelled = !blocked && self.estimate.has_scale();
        let little_left = modelled && self.options.tolerates(search.slope, before);
        let confirmed = carried.confirming && self.is_slight(search.most_to_gain());
        let is_audited = self.progress.check.findings.is_some();
        match self.return_to_lowest()? {
            Some(value) if little_left && self.options.tolerates(value - before, before) => {
                self.accept(value)?;
                self.progress.iterations += 1;
                self.end_with_little_left()
            }
            Some(value) => self.take_step(value, confirmed),
            None if little_left => self.end_with_little_left(),
            None if confirmed => self.conclude(Reason::ValueTolerance),
            None if !is_audited && self.estimate.has_scale() && self.forget() => self.iterate(None),
            None => self.conclude(if blocked { Reason::NonFinite } else { Reason::Stalled }),
        }
    }

    fn end_with_little_left(&mut self) -> Result<()> {
        match self.options.torch {
            Some(_) => self.confirm(),
            None => self.conclude(Reason::Stalled),
        }
    }

    /// Makes the search's lowest trial the current one again, and returns its value.
    fn return_to_lowest(&mut self) -> Result<Option<f64>> {
        let Some((step, value)) = self.progress.lowest.take() else { return Ok(None) };
        self.place_trial(step)?;
        self.progress.search.step = step;
        swap(&mut self.lowest_gradient, &mut self.trial.gradient);
        Ok(Some(value))
    }
}
