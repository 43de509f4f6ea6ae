//! Whether a point is a minimum, judged in no units but the problem's own.
//!
//! A tolerance assumes that `f` and `x` are near 1. So when one is met, the solver estimates what
//! is [left to do](Remaining): from a Hessian that an [`Audit`] has measured, or for many variables
//! from the [pairs].

mod audit;
mod bracket;
mod hessian;
pub(super) mod pairs;

pub(super) use audit::{Audit, MAX_AUDITED};
pub(super) use hessian::Findings;

use super::geometry::Point;
use super::host;
use super::limits::Limits;
use crate::Result;

/// The accepted point, on the host.
pub(super) struct Site<'a> {
    pub x: Vec<f64>,
    /// Without the penalty's.
    pub gradient: Vec<f64>,
    /// The part of the gradient, with the penalty's, that the bounds let a variable follow.
    pub slopes: Vec<f64>,
    pub limits: &'a Limits,
    pub values: Values,
}

/// The sizes of `f`.
#[derive(Clone, Copy)]
pub(super) struct Values {
    pub now: f64,
    /// How far it has fallen since the start.
    pub fall: f64,
    /// The change that rounding may hide.
    pub noise: f64,
}

impl Values {
    /// The least fall that is worth having.
    pub fn least_gain(self) -> f64 {
        self.noise.max(1e-9 * self.scale())
    }

    /// A size that neither a constant in `f` nor a start far away can inflate on its own.
    pub fn scale(self) -> f64 {
        self.now.abs().min(self.fall)
    }
}

impl<'a> Site<'a> {
    pub fn new(at: &Point, limits: &'a Limits, values: Values) -> Result<Self> {
        let (x, gradient) = (host::read(at.x.tensor())?, host::read(at.gradient.tensor())?);
        let mut slopes = host::zeros(x.len())?;
        for (index, slope) in slopes.iter_mut().enumerate() {
            *slope = limits.pseudo_gradient((index, x[index], gradient[index]));
        }
        Ok(Self { x, gradient, slopes, limits, values })
    }

    /// Whether no slope presses the variable against a bound or a kink.
    pub fn is_free(&self, index: usize) -> bool {
        let is_level = self.gradient[index] == 0.0 && self.limits.l1.at(index) == 0.0;
        let has_room = self.room(index, 1.0) + self.room(index, -1.0) > 0.0;
        has_room
            && (is_level
                || self.slopes[index] != 0.0
                || !self.limits.is_at_kink(index, self.x[index]))
    }

    /// The distance to the bound on one side.
    pub fn room(&self, index: usize, side: f64) -> f64 {
        (self.limits.bound(index, side) - self.x[index]).abs()
    }

    /// A variable's magnitude. Nothing tells that of one at 0, so 1 is a guess.
    pub fn size(&self, index: usize) -> f64 {
        if self.x[index].is_normal() { self.x[index].abs() } else { 1.0 }
    }

    /// A move of this length on the given side, or else on the side that has more room.
    pub fn offset(&self, index: usize, side: f64, length: f64) -> f64 {
        let is_cramped = self.room(index, side) < length.min(self.room(index, -side));
        let side = if is_cramped { -side } else { side };
        length.min(self.room(index, side)).copysign(side)
    }
}

/// What lies between a point and the minimum.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remaining {
    /// The fall of `f`.
    pub gain: f64,
    /// The way there, relative to the sizes of the variables.
    pub distance: f64,
    /// Whether the minimum may be at 0 in every variable, so that no distance is relatively small.
    pub nears_origin: bool,
}

impl Remaining {
    pub const UNKNOWN: Self =
        Self { gain: f64::INFINITY, distance: f64::INFINITY, nears_origin: false };
    pub const NOTHING: Self = Self { gain: 0.0, distance: 0.0, nears_origin: false };

    /// From a step, with `weight` to bring the variables to common units.
    fn nears_origin(x: &[f64], step: &[f64], weight: impl Fn(usize) -> f64) -> bool {
        let square = |length: f64| -> f64 {
            (0..x.len()).map(|i| weight(i) * (x[i] + length * step[i]).powi(2)).sum()
        };
        square(1.0) < 0.8 * square(0.0)
    }

    pub fn farther(self, factor: f64) -> Self {
        Self { gain: factor * factor * self.gain, distance: factor * self.distance, ..self }
    }

    /// Whether the little that is left is much of `f` itself, as when a sum of squares vanishes. Then
    /// no direction that the estimate has missed can hold much more.
    pub fn is_vanishing(self, values: Values) -> bool {
        (self.distance <= 1e-5 || self.nears_origin)
            && (0.0..=4.0 * self.gain).contains(&values.now)
    }

    /// Whether a run that could go on has no need to. The margins are wide, since an estimate from
    /// inexact curvature can be too small.
    pub fn is_negligible(self, values: Values, epsilon: f64) -> bool {
        let Self { gain, distance, nears_origin } = self;
        (distance <= 1e-4_f64.max(epsilon.sqrt()) && gain <= 1e-7_f64.max(epsilon) * values.scale())
            || distance <= 1e-6_f64.max(16.0 * epsilon)
            || (nears_origin && gain <= (1e-12 * values.fall).min(1e-9 * values.now.abs().max(1.0)))
    }

    /// Whether a run that cannot go on has found the minimum, given an estimate that can be trusted.
    pub fn is_small(self, values: Values, epsilon: f64) -> bool {
        let (Self { gain, distance, nears_origin }, size) = (self, values.now.abs());
        (distance <= 1e-3_f64.max(libm::cbrt(epsilon)) && gain <= 1e-5 * size.max(values.fall))
            || (nears_origin
                && gain <= 1e-9_f64.max(epsilon) * values.fall.min(1e3 * size.max(1.0)))
    }

    /// Whether it has come as near as the caller's own tolerance asks, which is relative to this
    /// `unit` of `f`. The powers are those of Gill, Murray and Wright's "Practical Optimization".
    pub fn is_within(self, tolerance: f64, unit: f64, values: Values) -> bool {
        let accuracy = libm::cbrt(tolerance);
        (self.nears_origin || self.distance <= 3.0 * accuracy)
            && self.gain <= accuracy * accuracy * unit.min(values.fall)
    }
}
