//! Whether a point is a minimum, judged in no units but the problem's own.
//!
//! A tolerance assumes that `f` and `x` are near 1. So when one is met, the solver estimates what
//! is [left to do](Remaining): from a Hessian that an [`Audit`] has measured, or for many variables
//! from the [pairs]. A [`Standard`] says how little is enough.

mod audit;
mod bracket;
mod hessian;
pub(super) mod pairs;
mod standard;

pub(super) use audit::{Audit, MAX_AUDITED};
pub(super) use hessian::Findings;
pub(super) use standard::Standard;

use super::geometry::Point;
use super::host;
use super::limits::Limits;
use crate::Result;
use crate::slices::{square, zeros};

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
    pub fn is_mostly_constant(self) -> bool {
        self.now.abs() > 20.0 * self.fall
    }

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
        let mut slopes = zeros(x.len())?;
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

    pub fn free(&self) -> impl Iterator<Item = usize> {
        (0..self.x.len()).filter(|&index| self.is_free(index))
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

    /// Whether the gain is much of `f` itself, as when a sum of squares vanishes. Then no direction
    /// that the estimate has missed can hold much more.
    pub fn explains(self, value: f64) -> bool {
        (0.0..=10.0 * self.gain).contains(&value)
    }

    /// From a step, with `weight` to bring the variables to common units.
    fn nears_origin(x: &[f64], step: &[f64], weight: impl Fn(usize) -> f64) -> bool {
        let norm = |length: f64| -> f64 {
            (0..x.len()).map(|i| weight(i) * square(x[i] + length * step[i])).sum()
        };
        norm(1.0) < 0.8 * norm(0.0)
    }
}
