//! L-BFGS-B: Byrd, Lu, Nocedal and Zhu, "A limited memory algorithm for bound constrained
//! optimization" (1995), with the projection that Morales and Nocedal added in 2011.
//!
//! 1. The [Cauchy point](cauchy) of the quadratic model decides which variables rest on a bound.
//! 2. The model is minimised over [the others](subspace), ignoring their bounds.
//! 3. That minimiser is projected into the box. If the result is not downhill, it is instead
//!    approached from the Cauchy point until a bound is met.
//!
//! An iteration makes three passes over the pairs. For a few variables, an [explicit] matrix is faster.

mod cauchy;
mod explicit;
mod model;
mod saddle;
mod subspace;

use std::hint::select_unpredictable as select;
use std::marker::PhantomData;
use std::sync::Arc;

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors::Space;

use cauchy::Cauchy;
use explicit::Explicit;
use model::Model;
use subspace::Subspace;

use super::geometry::{ActiveSet, Geometry, Point, Ray};
use super::host::{elements, zip};
use super::inverse_hessian::InverseHessian;
use super::limits::Limits;
use crate::Result;

#[derive(Debug)]
pub(super) struct Bounded<T> {
    limits: Arc<Limits>,
    explicit: Explicit,
    cauchy: Cauchy,
    subspace: Subspace,
    scratch: Buffer,
    element: PhantomData<T>,
}

impl<T: Real> Bounded<T> {
    pub fn new(space: &Space, limits: Arc<Limits>) -> Result<Self> {
        let (subspace, scratch) = (Subspace::new(space)?, space.zeros()?);
        let (explicit, cauchy) = Default::default();
        Ok(Self { limits, explicit, cauchy, subspace, scratch, element: PhantomData })
    }

    /// With `B = I`, the minimiser is the projection of `x − g`.
    fn downhill(&self, space: &mut Space, at: &Point, out: &mut Buffer) -> Result<Ray> {
        let g = elements::<T>(&at.gradient);
        let ray =
            self.limits.truncate::<T>([&at.x, &at.gradient], out, |index, _| -g[index].to_double());
        if self.limits.bounds().all(|bound| bound.is_finite()) {
            // A closed box tells the scale.
            return Ok(ray);
        }
        let length = space.dot(out.tensor(), out.tensor())?.sqrt();
        Ok(Ray { first_step: 1.0 / length.max(1.0), ..ray })
    }

    /// Writes the free variables' step to the subspace's minimiser, and the others' to the scratch.
    /// Returns the `t` of the Cauchy point.
    fn minimize(
        &mut self,
        space: &mut Space,
        model: Model<'_>,
        at: &Point,
        out: &mut Buffer,
    ) -> Result<Option<f64>> {
        let (problem, v) = ((model, &*self.limits), &mut self.scratch);
        if space.extent().len <= explicit::MAX_VARIABLES {
            return Ok(self.explicit.minimize::<T>(
                problem,
                at,
                [&mut self.subspace.set.free, v, out],
            ));
        }
        let Some(time) = self.cauchy.time::<T>(space, problem, at, v)? else { return Ok(None) };
        self.subspace.split::<T>(problem, at, time, v);
        Ok(self.subspace.minimize::<T>(space, model, v, out)?.then_some(time))
    }

    /// Goes from the Cauchy point towards the subspace's minimiser in `out`, up to the first bound.
    fn approach(&self, at: &Point, time: f64, out: &mut Buffer) -> Ray {
        let (limits, free) = (&self.limits, elements::<T>(&self.subspace.set.free));
        let (x, g) = (elements::<T>(&at.x), elements::<T>(&at.gradient));
        // The way from `x` to the Cauchy point, and from there to the minimiser.
        let legs = |index: usize, step: f64| {
            let x = x[index].to_double();
            let first = limits.clamp(index, x - time * g[index].to_double()) - x;
            (first, free[index].to_double() * (step - first))
        };
        let fractions = zip::<T>(&at.x, out).map(|(index, x, step)| {
            let (first, second) = legs(index, step);
            ((limits.bound(index, second) - x - first) / second).abs()
        });
        let fraction = fractions.fold(1.0, f64::min);
        limits.truncate::<T>([&at.x, &at.gradient], out, |index, step| {
            let (first, second) = legs(index, step);
            first + fraction * second
        })
    }
}

impl<T: Real + std::fmt::Debug> Geometry for Bounded<T> {
    fn stationarity(&self, at: &Point, _: f64) -> f64 {
        zip::<T>(&at.x, &at.gradient).fold(0.0, |largest, (index, x, g)| {
            // SciPy counts the room alone, by which any point of a small box is a minimum.
            let (room, g) = ((self.limits.bound(index, -g) - x).abs(), g.abs());
            let gain = if g > 1.0 { room * g } else { room };
            let projected = if gain < g { gain } else { g };
            if projected > largest { projected } else { largest }
        })
    }

    fn direction(
        &mut self,
        space: &mut Space,
        estimate: &mut InverseHessian,
        at: &Point,
        out: &mut Buffer,
    ) -> Result<Option<Ray>> {
        let Some(model) = Model::new(&estimate.ring) else {
            return self.downhill(space, at, out).map(Some);
        };
        let Some(time) = self.minimize(space, model, at, out)? else { return Ok(None) };
        let (free, fixed) = (elements::<T>(&self.subspace.set.free), elements::<T>(&self.scratch));
        let projected = self.limits.truncate::<T>([&at.x, &at.gradient], out, |index, step| {
            select(free[index].to_double() > 0.0, step, fixed[index].to_double())
        });
        if projected.slope < 0.0 {
            return Ok(Some(projected));
        }
        // The projection overwrote the minimiser. This is rare enough to compute it again.
        self.minimize(space, model, at, out)?;
        Ok(Some(self.approach(at, time, out)))
    }

    fn advance(
        &self,
        _: &mut Space,
        ray: [&Buffer; 2],
        step: f64,
        out: &mut Buffer,
    ) -> Result<bool> {
        Ok(self.limits.advance::<T>(ray, step, out))
    }

    fn confine(&self, x: &mut Buffer) {
        self.limits.confine::<T>(x);
    }

    fn active_set(&self) -> Option<&ActiveSet> {
        Some(&self.subspace.set)
    }

    fn active_set_mut(&mut self) -> Option<&mut ActiveSet> {
        Some(&mut self.subspace.set)
    }
}
