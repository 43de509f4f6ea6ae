//! What the last pairs tell of each variable, at no cost in evaluations.
//!
//! By the Cauchy–Schwarz inequality, a pair shows that variable `i` has a curvature of at least
//! `yᵢ² / s·y`. That bounds what moving it alone can gain, in any units. A variable that the run has
//! ignored, because its units make its gradient tiny, gets a tiny curvature and so a large gain.

use super::{Remaining, Site};
use crate::Result;
use crate::lbfgs::host;
use crate::lbfgs::ring::Ring;
use crate::slices::{dot, zeros};

/// Older pairs come from too far away.
const MAX_PAIRS: usize = 10;
/// The ratio of two curvatures at which a problem counts as ill-conditioned.
pub const ILL_CONDITIONED: f64 = 1e3;
/// The most that one probe multiplies a scale by, which is when the gradient has not changed at all.
const MAX_GROWTH: f64 = 1e12;

/// Sums over the newest pairs.
struct Sums {
    /// Of `sᵢ² / s·y`.
    steps: Vec<f64>,
    /// Of `yᵢ² / s·y`.
    changes: Vec<f64>,
    /// Of the curvatures `s·y / s·s` and `y·y / s·y`.
    extremes: Extremes,
}

impl Sums {
    fn of(ring: &Ring, len: usize, count: usize) -> Result<Self> {
        let [steps, changes, s, y] = [len; 4].map(zeros);
        let mut sums = Self { steps: steps?, changes: changes?, extremes: Extremes::default() };
        let (mut s, mut y) = (s?, y?);
        for pair in ring.recent().skip(ring.recent().len().saturating_sub(count)) {
            host::read_into(&mut s, pair[0].tensor())?;
            host::read_into(&mut y, pair[1].tensor())?;
            let products = s.iter().zip(&y).map(|(s, y)| [s * s, s * y, y * y]);
            let [ss, sy, yy] = products.fold([0.0; 3], |a, b| [0, 1, 2].map(|i| a[i] + b[i]));
            [sy / ss, yy / sy].into_iter().for_each(|curvature| sums.extremes.include(curvature));
            let weight = 1.0 / sy;
            for (sums, vector) in [(&mut sums.steps, &s), (&mut sums.changes, &y)] {
                sums.iter_mut().zip(vector).for_each(|(sum, it)| *sum += it * weight * it);
            }
        }
        Ok(sums)
    }
}

struct Extremes {
    least: f64,
    most: f64,
}

impl Default for Extremes {
    fn default() -> Self {
        Self { least: f64::MAX, most: 0.0 }
    }
}

impl Extremes {
    fn include(&mut self, curvature: f64) {
        (self.least, self.most) = (self.least.min(curvature), self.most.max(curvature));
    }

    fn spread(&self) -> f64 {
        if self.least > 0.0 { self.most / self.least } else { f64::INFINITY }
    }
}

/// What the pairs tell of a point.
pub struct Estimate {
    /// The most that is left along any one variable, an old step or the solver's next step.
    pub remaining: Remaining,
    /// Whether every free variable has shown some curvature.
    pub covers_all: bool,
    /// Whether the last step was short. A long one may have crossed a wall that is far steeper than
    /// anything here.
    pub is_local: bool,
    /// The largest ratio of two curvatures, among the free variables or along the pairs. The larger
    /// it is, the likelier is a shallow valley that no pair has met.
    pub spread: f64,
}

pub fn estimate(site: &Site<'_>, ring: &Ring, step: &[f64]) -> Result<Estimate> {
    let Sums { changes: mut curvatures, extremes, steps: mut old_step } =
        Sums::of(ring, step.len(), MAX_PAIRS)?;
    // More pairs than variables have seen the same curvature several times.
    let repeats = (ring.recent().len().min(MAX_PAIRS) as f64 / step.len() as f64).max(1.0);
    curvatures.iter_mut().for_each(|curvature| *curvature /= repeats);
    let (mut alone, mut size, mut free) = (0.0_f64, 0.0, Extremes::default());
    for (index, &curvature) in curvatures.iter().enumerate() {
        let (x, slope) = (site.x[index], site.slopes[index]);
        if slope != 0.0 {
            let room = (site.limits.wall(index, x, -slope) - x).abs();
            alone = alone.max(slope.abs() * room.min(0.5 * slope.abs() / curvature));
        }
        if site.is_free(index) {
            free.include(curvature);
        }
        size += x * curvature * x;
    }

    // A step counts by its longest move, to be set against the size of a typical variable.
    let square = |step: &[f64]| {
        let moves = step.iter().zip(&curvatures).map(|(step, curvature)| step * curvature * step);
        moves.fold(0.0, f64::max) * step.len() as f64
    };
    let (mut gain, mut way) =
        (alone.max(-0.5 * dot(&site.slopes, step)), square(step).max(2.0 * alone));
    // An old step may have followed a valley that the estimate has forgotten.
    for (s, sy) in ring.recent_steps() {
        host::read_into(&mut old_step, s)?;
        let length = dot(&site.slopes, &old_step) / sy;
        (gain, way) =
            (gain.max(0.5 * length * sy * length), way.max(length * square(&old_step) * length));
    }
    let remaining = Remaining {
        gain,
        distance: if way == 0.0 { 0.0 } else { (way / size).sqrt() },
        nears_origin: Remaining::nears_origin(&site.x, step, |index| curvatures[index]),
    };
    Ok(Estimate {
        remaining,
        covers_all: free.least > 0.0,
        is_local: square(&old_step) <= size || remaining.nears_origin,
        spread: free.spread().max(extremes.spread()),
    })
}

/// How much of the free variables' space the pairs have been through.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Whole,
    /// All that the gradient points into, as when a symmetry keeps the run in a subspace.
    Gradient,
    /// Some of the slope may be that of a valley whose curvature no pair has seen.
    Part,
}

/// By Gram–Schmidt on the changes of gradient, which takes time in the square of the pairs.
pub fn coverage(site: &Site<'_>, ring: &Ring) -> Result<Coverage> {
    /// A change adds a direction if this share of it is new.
    const NEW: f64 = 1e-2;
    /// The share of the gradient that rounding may leave outside those directions.
    const STRAY: f64 = 1e-6;
    let Sums { changes: curvatures, .. } = Sums::of(ring, site.x.len(), MAX_PAIRS)?;
    let free: Vec<_> = site.free().collect();
    let mut basis: Vec<Vec<f64>> = Vec::new();
    let new_part = |vector: &[f64], basis: &[Vec<f64>], least: f64| {
        let mut rest: Vec<_> = free.iter().map(|&i| vector[i] / curvatures[i].sqrt()).collect();
        let whole = dot(&rest, &rest);
        for direction in basis {
            let part = dot(&rest, direction);
            rest.iter_mut().zip(direction).for_each(|(rest, it)| *rest -= part * it);
        }
        let length = dot(&rest, &rest).sqrt();
        (length > least * whole.sqrt()).then(|| rest.iter().map(|it| it / length).collect())
    };
    for [_, y] in ring.recent().skip(ring.recent().len().saturating_sub(MAX_PAIRS)) {
        basis.extend(new_part(&host::read(y.tensor())?, &basis, NEW));
    }
    Ok(match new_part(&site.slopes, &basis, STRAY) {
        _ if basis.len() >= free.len() => Coverage::Whole,
        None => Coverage::Gradient,
        Some(_) => Coverage::Part,
    })
}

/// The inverse curvature of each variable, from so many pairs that have moved them all at random.
///
/// A variable that moved too little sees mostly the others' moves, which makes its scale too small,
/// but only by the root of the mismatch. So probes that follow the last scales converge on the right
/// ones, as in Ruiz's equilibration of a matrix.
pub fn scales(ring: &Ring, len: usize, count: usize) -> Result<Vec<f64>> {
    let Sums { steps: mut scales, changes, .. } = Sums::of(ring, len, count)?;
    for (scale, change) in scales.iter_mut().zip(changes) {
        *scale = (*scale / change).sqrt().min(MAX_GROWTH * *scale);
    }
    let known = || scales.iter().filter(|scale| scale.is_normal());
    let typical = libm::exp(known().map(|it| libm::log(*it)).sum::<f64>() / known().count() as f64);
    scales.iter_mut().filter(|scale| !scale.is_normal()).for_each(|scale| *scale = typical);
    Ok(scales)
}

/// Whether [`scales`] differ by more than chance explains.
pub fn differ(scales: &[f64]) -> bool {
    let mut extremes = Extremes::default();
    scales.iter().for_each(|&scale| extremes.include(scale));
    extremes.spread() >= ILL_CONDITIONED
}
