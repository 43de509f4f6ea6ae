//! OWL-QN: Andrew and Gao, "Scalable training of L1-regularized log-linear models" (2007).
//!
//! `F(x) = f(x) + Σ wᵢ|xᵢ|` is smooth within each orthant. The direction is `−H ◇F`, where the
//! pseudo-gradient `◇F` takes for each variable the one-sided derivative that descends, or 0 if
//! neither does. `H` is built from gradients of `f` alone, and no step leaves the orthant.
//!
//! Departures from the paper:
//! - Only variables at a kink must agree in sign with `−◇F`, as long as the direction descends
//!   well. Holding all of them to it discards much of what the pairs know.
//! - Variables that stayed at a kink are left out of `y`, so `H` estimates the inverse of the others'
//!   Hessian, and convergence is that of L-BFGS once the zeros have settled.
//! - The direction is projected once, not each trial, so that the Wolfe search applies.
//! - A bound is treated like a kink that cannot be passed. That serves any estimate of `H`, where
//!   L-BFGS-B needs plain pairs.

use std::marker::PhantomData;
use std::sync::Arc;

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors::Space;

use super::geometry::{Geometry, Point, Ray};
use super::host::{self, elements, elements_mut, zip};
use super::inverse_hessian::{Form, InverseHessian};
use super::limits::Limits;
use super::walk;
use crate::Result;
use crate::slices::dot;

/// A projected direction descends well if it keeps this much of its slope.
const KEPT_SLOPE: f64 = 0.1;
/// The most variables for [`walk`], whose time is cubic.
const MAX_WALKED: usize = 256;

#[derive(Debug)]
pub(super) struct Orthant<T> {
    limits: Arc<Limits>,
    pseudo_gradient: Buffer,
    /// Whether the steps come from [`walk`], which needs the Hessian of all the variables.
    is_walked: bool,
    element: PhantomData<T>,
}

impl<T: Real> Orthant<T> {
    pub fn new(space: &Space, limits: Arc<Limits>, form: &Form) -> Result<Self> {
        let is_walked = matches!(form, Form::Dense(_)) && space.extent().len <= MAX_WALKED;
        Ok(Self { limits, pseudo_gradient: space.zeros()?, is_walked, element: PhantomData })
    }
}

impl Limits {
    pub fn pseudo_gradient(&self, (index, x, gradient): (usize, f64, f64)) -> f64 {
        let weight = self.l1.at(index);
        let upwards = gradient + if x >= 0.0 { weight } else { -weight };
        let downwards = gradient + if x > 0.0 { weight } else { -weight };
        if upwards < 0.0 && x < self.upper.at(index) {
            upwards
        } else if downwards > 0.0 && x > self.lower.at(index) {
            downwards
        } else {
            0.0
        }
    }

    pub fn is_at_kink(&self, index: usize, x: f64) -> bool {
        (x == 0.0 && self.l1.at(index) > 0.0)
            || x == self.lower.at(index)
            || x == self.upper.at(index)
    }
}

impl<T: Real + std::fmt::Debug> Geometry for Orthant<T> {
    fn stationarity(&self, at: &Point, _: f64) -> f64 {
        let slopes = zip::<T>(&at.x, &at.gradient).map(|at| self.limits.pseudo_gradient(at));
        slopes.map(f64::abs).fold(0.0, f64::max)
    }

    fn direction(
        &mut self,
        space: &mut Space,
        estimate: &mut InverseHessian,
        at: &Point,
        out: &mut Buffer,
    ) -> Result<Option<Ray>> {
        let (limits, pseudo) = (&self.limits, &mut self.pseudo_gradient);
        for (out, at) in elements_mut::<T>(pseudo).iter_mut().zip(zip::<T>(&at.x, &at.gradient)) {
            *out = T::from_double(limits.pseudo_gradient(at));
        }
        let slope = match &mut estimate.form {
            Form::Dense(broyden) if self.is_walked => {
                let (x, slopes) = (host::read(at.x.tensor())?, host::read(pseudo.tensor())?);
                let step = walk::step(broyden, limits, &x, &slopes)?;
                host::edit(out, |index, _| step[index]);
                dot(&step, &slopes)
            }
            _ => estimate.descend(space, pseudo, out)?,
        };
        let scale = if estimate.has_scale() { 1.0 } else { 1.0 / (-slope).sqrt() };

        let (x, slopes) = (elements::<T>(&at.x), elements::<T>(pseudo));
        let aligned =
            |index: usize, d: f64| if d * slopes[index].to_double() < 0.0 { d } else { 0.0 };
        let mut ray = limits.truncate::<T>([&at.x, pseudo], out, |index, d| {
            scale
                * if limits.is_at_kink(index, x[index].to_double()) { aligned(index, d) } else { d }
        });
        if ray.slope > KEPT_SLOPE * scale * slope {
            ray = limits.truncate::<T>([&at.x, pseudo], out, aligned);
        }
        ray.penalty_slope = ray.slope - space.dot(at.gradient.tensor(), out.tensor())?;
        Ok(Some(ray))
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

    fn penalty(&self, x: &Buffer) -> f64 {
        let x = elements::<T>(x).iter().enumerate();
        x.map(|(index, x)| self.limits.l1.at(index) * x.to_double().abs()).sum()
    }

    fn edit_pair(&self, x: &Buffer, s: &Buffer, y: &mut Buffer) -> bool {
        if self.is_walked {
            return false;
        }
        for ((index, x, s), y) in zip::<T>(x, s).zip(elements_mut::<T>(y)) {
            if s == 0.0 && self.limits.is_at_kink(index, x) {
                *y = T::from_double(0.0);
            }
        }
        true
    }
}
