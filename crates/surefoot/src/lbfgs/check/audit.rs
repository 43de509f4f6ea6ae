//! Measures the Hessian of the free variables by differences of the gradient, one probe at a time.
//!
//! 1. Each variable moves by a small share of its own magnitude.
//! 2. Those that hardly affect `f` at that scale get longer probes, which [bracket](super::bracket)
//!    them.
//! 3. If the result is not symmetric the gradients are noisy, and it starts again with longer probes.

use serde::{Deserialize, Serialize};

use super::Site;
use super::bracket::{Bracket, Sample, Shape, Thresholds};
use super::hessian::{Column, Findings, Hessian};
use crate::Result;
use crate::lbfgs::broyden::Broyden;

/// The most variables. An audit takes an evaluation for each, and cubic time.
pub const MAX_AUDITED: usize = 256;
/// The longest first probe, relative to its variable.
const MAX_REACH: f64 = 0.02;
/// The least size that is guessed for a variable at 0.
const LEAST_GUESS: f64 = 1e-20;
/// What noise multiplies the length of the probes by.
const COARSER: f64 = 300.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Audit {
    /// The length of a first probe, relative to its variable.
    pub reach: f64,
    epsilon: f64,
    hessian: Hessian,
    /// The column that is being measured.
    current: usize,
    /// Its first probe was not finite, so it has gone the other way.
    has_turned: bool,
    /// Set once every column has had its first probe.
    bracket: Option<Bracket>,
    has_plateau: bool,
    /// The variable, the offset and the change of the lowest value that a bracket has found.
    lowest: Option<(usize, f64, f64)>,
}

impl Audit {
    /// `reach` is that of an earlier audit, or a guess at the noise of the gradients.
    pub fn new(site: &Site<'_>, epsilon: f64, reach: f64) -> Self {
        let free = site.free();
        let hessian =
            Hessian::new(free.map(|index| Column::new(index, site.size(index))).collect());
        let reach = reach.max(4.0 * epsilon.sqrt());
        let (current, has_turned, bracket, has_plateau, lowest) = Default::default();
        Self { reach, epsilon, hessian, current, has_turned, bracket, has_plateau, lowest }
    }

    /// Whether a saved one is of a run with so many variables.
    pub fn fits(&self, variables: usize) -> bool {
        self.hessian.fits(variables)
            && self.current < self.hessian.columns.len()
            && self.lowest.is_none_or(|(index, ..)| index < variables)
    }

    /// The variable to move, and how far.
    pub fn probe(&self, site: &Site<'_>) -> (usize, f64) {
        let Column { index, size, .. } = self.hessian.columns[self.current];
        let side = if (site.slopes[index] > 0.0) != self.has_turned { -1.0 } else { 1.0 };
        let first = site.offset(index, side, self.reach * size);
        (index, self.bracket.as_ref().map_or(first, |bracket| bracket.offset))
    }

    /// Takes the point of the [`probe`](Self::probe), within the bounds, and what was found there.
    /// Tells whether another is needed.
    pub fn take(&mut self, site: &Site<'_>, x: &[f64], value: f64, gradient: &[f64]) -> bool {
        let (index, wanted) = self.probe(site);
        let (offset, change) = (x[index] - site.x[index], value - site.values.now);
        let rate = |row: usize| (gradient[row] - site.gradient[row]) / offset;
        let is_finite = change.is_finite() && gradient.iter().all(|it| it.is_finite());
        let is_usable = is_finite && (0..x.len()).all(|row| rate(row).is_finite());
        let by_slope = self.hessian.least_energy(self.reach);

        if let Some(bracket) = &mut self.bracket {
            if is_usable && self.hessian.energy(self.current) < by_slope {
                self.hessian.set(self.current, offset, rate);
            }
            let penalty = site.slopes[index] - site.gradient[index];
            let sample = Sample {
                length: offset.abs(),
                change: if is_finite { change } else { f64::NAN },
                slopes: [site.slopes[index], gradient[index] + penalty]
                    .map(|it| it * wanted.signum()),
                is_at_bound: wanted.abs() >= site.room(index, wanted),
            };
            let by_value = site.values.least_gain().max(by_slope);
            let Some(shape) = bracket.take(sample, Thresholds { by_slope, by_value }) else {
                return true;
            };
            let own = bracket.lowest.map(|(offset, change)| (index, offset, change));
            self.lowest = self.lowest.into_iter().chain(own).min_by(|a, b| a.2.total_cmp(&b.2));
            self.has_plateau |= shape == Shape::Plateau;
            self.hessian.columns[self.current].is_left_out = shape != Shape::Valley;
        } else if is_usable
            && self.shortens_guess(
                site,
                offset * rate(index) * offset,
                change - offset * site.slopes[index],
            )
        {
            return true;
        } else if is_usable {
            self.hessian.set(self.current, offset, rate);
        } else if !self.has_turned {
            self.has_turned = true;
            return true;
        }
        (self.current, self.has_turned) = (self.current + 1, false);
        self.advance(site)
    }

    /// The size of a variable at 0 is a guess. It is too large if the probe has found no parabola,
    /// on which the `rise` of `f` over its tangent would be half the `energy`.
    fn shortens_guess(&mut self, site: &Site<'_>, energy: f64, rise: f64) -> bool {
        let column = &mut self.hessian.columns[self.current];
        let is_too_large = site.x[column.index] == 0.0
            && column.size > LEAST_GUESS
            && rise - 0.75 * energy > site.values.noise
            && energy > 0.0;
        if is_too_large {
            column.size /= COARSER;
        }
        is_too_large
    }

    /// Finds the next column that needs a probe, and tells whether there is one.
    fn advance(&mut self, site: &Site<'_>) -> bool {
        let count = self.hessian.columns.len();
        if self.bracket.take().is_none() {
            if self.current < count {
                return true;
            }
            self.hessian.find_faint_columns(site);
            self.current = 0;
        }
        if let Some(faint) = (self.current..count).find(|&it| self.hessian.columns[it].is_faint) {
            self.current = faint;
            let (index, first) = self.probe(site);
            let (slope, curvature) =
                (first.signum() * site.slopes[index], self.hessian.at(faint, faint));
            let least_rise = self.hessian.least_energy(self.reach);
            self.bracket = Some(Bracket::new(first, slope, curvature, least_rise));
        } else if self.hessian.is_noisy() && self.reach < MAX_REACH {
            *self = Self::new(site, self.epsilon, (COARSER * self.reach).min(MAX_REACH));
        } else {
            return false;
        }
        true
    }

    /// What it has found, and the inverse Hessian to go on with.
    pub fn finish(self, site: &Site<'_>) -> Result<(Findings, Broyden)> {
        let (mut findings, broyden) = self.hessian.analyse(site, self.reach, self.has_plateau)?;
        if let Some((axis, offset, _)) = self.lowest {
            let step = (0..site.x.len()).map(|index| if index == axis { offset } else { 0.0 });
            findings.escape = Some(step.collect());
        }
        Ok((findings, broyden))
    }
}
