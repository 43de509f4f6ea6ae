//! What bounds and penalties change about an iteration, and the plain case that has neither.
//!
//! Every geometry yields a straight ray on which the objective is smooth, so one line search
//! serves them all.

use std::fmt::Debug;

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vectors::{Space, VectorRef};

use super::inverse_hessian::InverseHessian;
use super::triangle::Triangle;
use crate::Result;

/// A point and the gradient there, without that of the penalty.
#[derive(Debug)]
pub(super) struct Point {
    pub x: Buffer,
    pub gradient: Buffer,
}

/// What the line search needs to know of a direction.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ray {
    /// The slope of the objective at the start.
    pub slope: f64,
    /// The penalty's part of that slope, which is the same all along.
    pub penalty_slope: f64,
    /// The step to try first.
    pub first_step: f64,
    /// The step that reaches a bound or a kink.
    pub max_step: f64,
}

/// Which variables are free, and the pairs' products over each side. These are updated as
/// variables change sides, so their rounding depends on the past and they are part of a checkpoint.
#[derive(Debug)]
pub(super) struct ActiveSet {
    /// 1 or 0 for each variable.
    pub free: Buffer,
    /// `[s, y]` of the older pair, with the newer's `s` over `A` and then with its `y` over `F`.
    pub products: Triangle<4>,
}

pub(super) trait Geometry: Debug + Send + Sync {
    /// The max-norm of the part of the gradient that can be followed, given that of all of it.
    fn stationarity(&self, at: &Point, largest: f64) -> f64;

    /// Writes a direction. `None` if the pairs are too ill-conditioned to give one.
    fn direction(
        &mut self,
        space: &mut Space,
        estimate: &mut InverseHessian,
        at: &Point,
        out: &mut Buffer,
    ) -> Result<Option<Ray>>;

    /// Writes `x + step * direction`, and tells whether that is finite.
    fn advance(
        &self,
        space: &mut Space,
        ray: [&Buffer; 2],
        step: f64,
        out: &mut Buffer,
    ) -> Result<bool>;

    /// Moves a start inside the bounds.
    fn confine(&self, _x: &mut Buffer) {}

    /// What is added to the caller's value.
    fn penalty(&self, _x: &Buffer) -> f64 {
        0.0
    }

    /// Edits the change of gradient `y` over a step `s` to `x`, before the pair is kept. Tells
    /// whether it may have changed.
    fn edit_pair(&self, _x: &Buffer, _s: &Buffer, _y: &mut Buffer) -> bool {
        false
    }

    /// What must be saved besides the pairs.
    fn active_set(&self) -> Option<&ActiveSet> {
        None
    }

    fn active_set_mut(&mut self) -> Option<&mut ActiveSet> {
        None
    }
}

/// No bounds and no penalty. Everything stays on the device.
#[derive(Debug)]
pub(super) struct Unconstrained;

impl Geometry for Unconstrained {
    fn stationarity(&self, _: &Point, largest: f64) -> f64 {
        largest
    }

    fn direction(
        &mut self,
        space: &mut Space,
        estimate: &mut InverseHessian,
        at: &Point,
        out: &mut Buffer,
    ) -> Result<Option<Ray>> {
        let slope = estimate.descend(space, &at.gradient, out)?;
        // While nothing tells the scale, the first trial is at distance 1.
        let first_step = if estimate.has_scale() { 1.0 } else { 1.0 / (-slope).sqrt() };
        Ok(Some(Ray { slope, penalty_slope: 0.0, first_step, max_step: f64::INFINITY }))
    }

    fn advance(
        &self,
        space: &mut Space,
        [x, direction]: [&Buffer; 2],
        step: f64,
        out: &mut Buffer,
    ) -> Result<bool> {
        let out = VectorRef::from(out.tensor_mut());
        let pass = space.pass().combine(out, [(1.0, x.tensor()), (step, direction.tensor())]);
        Ok(pass.norms(out).run()?.norms(0).sum.is_finite())
    }
}
