//! How little may remain at a point that is called a minimum.
//!
//! The margins are wide, since an estimate from inexact curvature can be too small.

use super::pairs::ILL_CONDITIONED;
use super::{Remaining, Values};

/// A run that could go on ends within this distance, with this share of `f`'s scale left to gain.
const IN_FULL: (f64, f64) = (1e-4, 1e-7);
/// Where `f` vanishes or is lost in a constant, no gain is a small share of it. This distance does.
const BY_DISTANCE_ALONE: f64 = 1e-6;
/// Where `x` vanishes, no distance is small. These shares of `f`'s size or its fall do.
const BY_GAIN_ALONE: (f64, f64) = (1e-9, 1e-12);
/// As [`IN_FULL`], for a run that can go no further.
const AT_LEAST: (f64, f64) = (1e-3, 1e-5);

#[derive(Clone, Copy)]
pub struct Standard {
    pub values: Values,
    /// That of the variables' dtype.
    pub epsilon: f64,
    /// The [spread](super::pairs::Estimate::spread) of the pairs, if the estimate rests on them.
    pub spread: Option<f64>,
}

impl Standard {
    /// So near that even the shallowest valley has nothing to hide.
    pub const EXACT: f64 = 1e-10;

    /// Whether a run that could go on has no need to.
    pub fn is_met_in_full(self, remaining: Remaining) -> bool {
        let Self { values, epsilon, spread } = self;
        let Remaining { gain, distance, nears_origin } =
            self.with_margin(remaining, 10.0 * ILL_CONDITIONED);
        let size = values.now.abs();
        let has_no_scale = spread.is_none() || remaining.explains(values.now) || self.is_unproven();
        let is_close = distance <= IN_FULL.0.max(epsilon.sqrt())
            && gain <= IN_FULL.1.max(epsilon) * values.scale();
        // From far away, any function that grows as a power seems to head for the origin.
        let least_gain = (BY_GAIN_ALONE.0 * values.scale()).max(BY_GAIN_ALONE.1 * values.fall);
        let least_gain = least_gain.min(BY_GAIN_ALONE.0 * size.max(1.0));
        (!self.is_unproven() && (is_close || (nears_origin && gain <= least_gain)))
            || distance
                <= if has_no_scale { BY_DISTANCE_ALONE } else { Self::EXACT }.max(16.0 * epsilon)
    }

    /// Whether a run that cannot go on has found the minimum.
    pub fn is_met_at_least(self, remaining: Remaining) -> bool {
        let (Self { values, epsilon, .. }, size) = (self, self.values.now.abs());
        let Remaining { gain, distance, nears_origin } = remaining;
        let scale = size.max(values.fall);
        let is_close =
            distance <= AT_LEAST.0.max(libm::cbrt(epsilon)) && gain <= AT_LEAST.1 * scale;
        let least_gain = BY_GAIN_ALONE.0.max(epsilon) * values.fall.min(1e3 * size.max(1.0));
        (!self.is_unproven() && (is_close || (nears_origin && gain <= least_gain)))
            || distance <= BY_DISTANCE_ALONE
    }

    /// Whether it has come as near as the caller's own tolerance asks, which is relative to this
    /// `unit` of `f`. The powers are those of Gill, Murray and Wright's "Practical Optimization".
    pub fn is_met_for(self, remaining: Remaining, (tolerance, unit): (f64, f64)) -> bool {
        let (accuracy, Values { now, fall, .. }) = (libm::cbrt(tolerance), self.values);
        let is_within = |scale: f64| remaining.gain <= accuracy * accuracy * unit.min(scale);
        (remaining.distance <= 3.0 * accuracy && is_within(now.abs().max(fall)))
            || (remaining.nears_origin && is_within(fall))
    }

    /// A valley that the pairs have missed would put the minimum further off than they say. This
    /// allows for ten times as far at a `spread` of `widest`, and for less in proportion.
    pub fn with_margin(self, remaining: Remaining, widest: f64) -> Remaining {
        let factor = self.spread.map_or(1.0, |spread| (10.0 * spread / widest).clamp(1.0, 10.0));
        let (gain, distance) = (factor * factor * remaining.gain, factor * remaining.distance);
        Remaining { gain, distance, ..remaining }
    }

    /// Flat steps bear the pairs out, unless `f` is mostly a constant that makes any step flat.
    fn is_unproven(self) -> bool {
        self.spread.is_some() && self.values.is_mostly_constant()
    }
}
