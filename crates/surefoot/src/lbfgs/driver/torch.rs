//! Where a call of PyTorch's `step` goes on or ends. It cannot probe, and it keeps PyTorch's steps
//! unless they would end it on a steep slope.

use super::Driver;
use crate::Result;
use crate::lbfgs::geometry::Ray;
use crate::lbfgs::options::Reason;
use crate::lbfgs::search::Search;

/// The most steps in a row that meet a tolerance in vain, because the gradient is still large.
const MAX_OVERRULED_STOPS: u32 = 20;

impl Driver {
    pub(super) fn first_step(&mut self, ray: Ray) -> Result<f64> {
        let Some(torch) = self.options.torch else { return Ok(ray.first_step) };
        let carried = &mut self.progress.carried;
        Ok(match carried.next_step.take() {
            _ if torch.lr <= 0.0 => 0.0,
            Some(step) => step,
            None if carried.under_way => torch.lr,
            None => torch.lr / self.space.norms(self.direction.tensor())?.sum.max(1.0),
        })
    }

    /// PyTorch does not evaluate the last of its fixed steps, so even one evaluation buys a step.
    pub(super) fn takes_unchecked_step(&self) -> bool {
        let Self { options, progress, .. } = self;
        let is_last = match self.limit() {
            Some(Reason::IterationLimit) => false,
            Some(_) => progress.iterations == 0,
            None => {
                let is_careful = progress.carried.met_nonfinite || progress.carried.confirming;
                progress.iterations + 1 == options.max_iterations && !is_careful
            }
        };
        is_last && !options.searches()
    }

    /// As [`take_step`](Self::take_step).
    pub(super) fn take_step_like_torch(&mut self, value: f64, whole: bool) -> Result<()> {
        let Self { options, progress, .. } = &*self;
        let flat = options.tolerates(value - progress.value, progress.value);
        // A fixed step can also be flat by jumping across a valley, and any step short by scale.
        let (searched, Search { step, slope, .. }) = (self.searches(), &progress.search);
        let promised = 0.5 * slope * if searched { *step } else { step.max(1.0) };
        let settled = (searched && flat) || self.is_slight(promised);
        let confirmed = progress.carried.confirming;
        if (value - progress.value).abs() > options.value_tolerance * self.scale() {
            self.progress.carried.overruled_stops = 0;
        }

        let longest = self.accept(value)?;
        self.progress.iterations += 1;
        let short = self.options.tolerates(longest, 0.0);
        let met = short.then_some(Reason::StepTolerance).or(flat.then_some(Reason::ValueTolerance));
        if met.is_none() || !whole {
            self.iterate(None)
        } else if !settled {
            self.iterate(Some(Reason::Stalled))
        } else if !searched && self.is_steep() {
            self.confirm()
        } else if searched && !confirmed && self.gradient_overrules_stop()? {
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
    pub(super) fn gradient_overrules_stop(&mut self) -> Result<bool> {
        let size = self.space.norms(self.accepted.x.tensor())?.max.max(1.0);
        let bound = libm::cbrt(self.options.value_tolerance) * self.scale();
        let progress = &mut self.progress;
        let overrules = progress.stationarity * size > bound
            && progress.carried.overruled_stops < MAX_OVERRULED_STOPS;
        progress.carried.overruled_stops += u32::from(overrules);
        Ok(overrules)
    }

    /// Searches straight downhill, since one pair across a steep wall can make the pairs promise
    /// nothing however far off the minimum is.
    pub(super) fn confirm(&mut self) -> Result<()> {
        self.forget();
        self.progress.carried.confirming = true;
        self.iterate(None)
    }

    /// Whether the gradient alone, without the pairs, promises more than a slight gain.
    pub(super) fn is_steep(&self) -> bool {
        !self.is_slight(self.progress.stationarity * self.progress.stationarity)
    }

    fn scale(&self) -> f64 {
        self.progress.value.abs().max(1.0)
    }
}
