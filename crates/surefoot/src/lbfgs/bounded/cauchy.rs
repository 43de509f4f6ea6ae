//! The generalised Cauchy point: the first minimiser of the quadratic model along the path
//! `clamp(x − t g)`, which bends wherever a variable meets its bound.
//!
//! On each straight piece the model is a parabola. With `d` the piece's direction and `z` the way
//! covered so far, its slope is `g·d + d'B z` and its curvature `d'B d`. Both are updated at a bend
//! in `O(m²)`, from `p = W'd` and `c = W'z`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hint::select_unpredictable as select;

use surefoot_kernels::error;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors::Space;

use super::model::{Model, by_pair};
use super::saddle::{Saddle, dot};
use crate::Result;
use crate::lbfgs::geometry::Point;
use crate::lbfgs::host::{elements, elements_mut, zip};
use crate::lbfgs::limits::Limits;
use crate::lbfgs::triangle::Triangle;

#[derive(Debug, Default)]
pub(super) struct Cauchy {
    /// `[s_older · s_newer, y_older · s_newer]`.
    products: Triangle<2>,
    /// `M⁻¹ = [[−D, L'], [L, θ S'S]]`, where `L` is `S'Y` below its diagonal.
    middle: Saddle,
    /// The times of the bends up to some horizon, as bits, which order positive numbers too.
    bends: BinaryHeap<Reverse<(u64, usize)>>,
    p: Vec<f64>,
    c: Vec<f64>,
    /// A row of `W`, and `M` times it.
    w: Vec<f64>,
    mw: Vec<f64>,
}

impl Cauchy {
    /// The `t` of the Cauchy point. `None` if the model is not convex, which is rounding's doing.
    pub fn time<T: Real>(
        &mut self,
        space: &mut Space,
        (model, limits): (Model<'_>, &Limits),
        at: &Point,
        scratch: &mut Buffer,
    ) -> Result<Option<f64>> {
        let (mut length, mut moving) = (0.0, 0_usize);
        for ((index, x, g), d) in zip::<T>(&at.x, &at.gradient).zip(elements_mut::<T>(scratch)) {
            let speed = select(x == limits.bound(index, -g), 0.0, -g);
            *d = T::from_double(speed);
            length += speed * speed;
            moving += usize::from(speed != 0.0);
        }
        if !self.prepare(space, model, scratch)? {
            return Ok(None);
        }
        self.mw.clone_from(&self.p);
        self.middle.solve(&mut self.mw);
        let theta = model.theta;
        let (mut slope, mut curvature) = (-length, theta * length - dot(&self.p, &self.mw));
        if !(curvature.is_finite() && curvature > 0.0) {
            return Ok(None);
        }
        let least_curvature = f64::EPSILON * curvature;

        self.bends.clear();
        let (mut time, mut horizon) = (0.0, 0.0);
        while moving > 0 {
            let minimiser = time + (-slope / curvature).max(0.0);
            // Most bends lie far beyond the minimiser, and are never sorted.
            if self.bends.is_empty() && minimiser > horizon {
                self.find_bends::<T>(limits, at, [horizon, 2.0 * minimiser])?;
                horizon = 2.0 * minimiser;
            }
            let next = self.bends.pop().map(|Reverse((bits, index))| (f64::from_bits(bits), index));
            let Some((bend, index)) = next.filter(|&(bend, _)| bend <= minimiser) else {
                return Ok(minimiser.is_finite().then_some(minimiser));
            };
            let [x, g] =
                [&at.x, &at.gradient].map(|vector| elements::<T>(vector)[index].to_double());
            let (elapsed, z) = (bend - time, limits.bound(index, -g) - x);
            model.arrange(&mut self.w, |pair| model.elements::<T>(pair, index));
            self.mw.clone_from(&self.w);
            self.middle.solve(&mut self.mw);

            add_multiple(&mut self.c, elapsed, &self.p);
            slope += elapsed * curvature + g * (g + theta * z - dot(&self.mw, &self.c));
            curvature -= g * (g * (theta + dot(&self.mw, &self.w)) + 2.0 * dot(&self.mw, &self.p));
            curvature = curvature.max(least_curvature);
            add_multiple(&mut self.p, g, &self.w);
            (time, moving) = (bend, moving - 1);
        }
        Ok(Some(time))
    }

    /// One pass over the pairs, for `p` and the new rows of `M⁻¹`. Tells whether that has factors.
    fn prepare(&mut self, space: &mut Space, model: Model<'_>, d: &Buffer) -> Result<bool> {
        let (ring, products) = (model.ring, &mut self.products);
        products.drop_until(ring.dropped);
        let new = products.rows()..model.pairs;
        let steps = new.clone().map(|pair| ring.buffers(pair)[0].tensor());
        let dots = space.dots(ring.vectors(), std::iter::once(d.tensor()).chain(steps))?;
        let with = by_pair(dots, 1 + new.len());
        (1..=new.len()).try_for_each(|column| products.push(|older| with(older, column)))?;
        model.arrange(&mut self.p, |pair| with(pair, 0));
        model.arrange(&mut self.c, |_| [0.0; 2]);

        let below = |i, j| if i > j { products.at(i, j)[1] } else { 0.0 };
        let steps = |i, j| model.theta * products.at(i, j)[0];
        self.middle.factor(model.pairs, [&|i, j| model.diagonal(i, j), &below, &steps])
    }

    fn find_bends<T: Real>(
        &mut self,
        limits: &Limits,
        at: &Point,
        [after, until]: [f64; 2],
    ) -> Result<()> {
        for (index, x, g) in zip::<T>(&at.x, &at.gradient) {
            let time = (x - limits.bound(index, -g)) / g;
            if (after < time) & (time <= until) {
                let full =
                    |_| error!(OutOfMemory, "cannot allocate the Cauchy point's breakpoints");
                self.bends.try_reserve(1).map_err(full)?;
                self.bends.push(Reverse((time.to_bits(), index)));
            }
        }
        Ok(())
    }
}

fn add_multiple(sum: &mut [f64], factor: f64, vector: &[f64]) {
    sum.iter_mut().zip(vector).for_each(|(sum, element)| *sum += factor * element);
}
