//! The minimiser of the quadratic model over the free variables `F`, with the active ones `A` on
//! their bounds.
//!
//! Let `v` be the way to the bound on `A`, and `−g / θ` on `F`. Then on `F` the step is
//!
//! ```text
//! v + W K⁻¹ W'v / θ,    K = M⁻¹ − W_F'W_F / θ = [[−D − Y_F'Y_F / θ, C'], [C, θ S_A'S_A]]
//! ```
//!
//! where `C` is `S_A'Y_A` below its diagonal and `−S_F'Y_F` elsewhere. The paper starts from the
//! Cauchy point and reaches the same minimiser with one more pass over the pairs.

use std::hint::select_unpredictable as select;

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors::Space;

use super::model::{Model, by_pair};
use super::saddle::Saddle;
use crate::Result;
use crate::lbfgs::geometry::{ActiveSet, Point};
use crate::lbfgs::host::{elements, elements_mut, zip};
use crate::lbfgs::limits::Limits;
use crate::lbfgs::triangle::Triangle;

/// Once more than one variable in this many changes sides, passes are cheaper than updates.
const MANY_CHANGES: usize = 32;

#[derive(Debug)]
pub(super) struct Subspace {
    pub set: ActiveSet,
    system: Saddle,
    /// A pair with `s` zeroed on `F`, and `y` on `A`.
    masked: [Buffer; 2],
    /// `[s, y]` of each pair, for one variable.
    row: Vec<[f64; 2]>,
    q: Vec<f64>,
}

impl Subspace {
    pub fn new(space: &Space) -> Result<Self> {
        let set = ActiveSet { free: space.zeros()?, products: Triangle::default() };
        let (system, row, q) = Default::default();
        Ok(Self { set, system, masked: [space.zeros()?, space.zeros()?], row, q })
    }

    /// Frees the variables that are inside their bounds at the Cauchy point, and writes `v`.
    pub fn split<T: Real>(
        &mut self,
        (model, limits): (Model<'_>, &Limits),
        at: &Point,
        time: f64,
        v: &mut Buffer,
    ) {
        let ActiveSet { free, products } = &mut self.set;
        products.drop_until(model.ring.dropped);
        let (free, v) = (elements_mut::<T>(free), elements_mut::<T>(v));
        let (mut updates_left, scale) = (free.len() / MANY_CHANGES, -1.0 / model.theta);
        for (((index, x, g), flag), v) in zip::<T>(&at.x, &at.gradient).zip(free).zip(v) {
            let cauchy = limits.clamp(index, x - time * g);
            let is_free = (limits.lower.at(index) < cauchy) & (cauchy < limits.upper.at(index));
            *v = T::from_double(select(is_free, scale * g, cauchy - x));

            let freed = f64::from(is_free) - flag.to_double();
            if freed == 0.0 {
                continue;
            }
            *flag = T::from_double(is_free.into());
            if updates_left == 0 {
                products.clear();
                continue;
            }
            updates_left -= 1;
            self.row.clear();
            self.row.extend((0..products.rows()).map(|pair| model.elements::<T>(pair, index)));
            change_side(products, &self.row, freed);
        }
    }

    /// Writes the step, which means nothing on `A`. `false` if rounding has ruined `K`.
    pub fn minimize<T: Real>(
        &mut self,
        space: &mut Space,
        model: Model<'_>,
        v: &Buffer,
        out: &mut Buffer,
    ) -> Result<bool> {
        // Usually one pair is new, and shares its pass with `v`.
        loop {
            let new = Some(self.set.products.rows()).filter(|&pair| pair < model.pairs);
            if let Some(pair) = new {
                self.mask::<T>(model.ring.buffers(pair));
            }
            let width = if new.is_some() { 3 } else { 1 };
            let columns = [v, &self.masked[0], &self.masked[1]].into_iter().take(width);
            let with =
                by_pair(space.dots(model.ring.vectors(), columns.map(Buffer::tensor))?, width);
            if new.is_some() {
                self.set.products.push(|older| bytemuck::cast([with(older, 1), with(older, 2)]))?;
            }
            if self.set.products.rows() == model.pairs {
                model.arrange(&mut self.q, |pair| with(pair, 0));
                break;
            }
        }
        let at = |newer, older| self.set.products.at(newer, older);
        let changes = |i, j| model.diagonal(i, j) + at(i, j)[3] / model.theta;
        let mixed = |i, j| if i > j { at(i, j)[1] } else { -at(j, i)[2] };
        let steps = |i, j| model.theta * at(i, j)[0];
        if !self.system.factor(model.pairs, [&changes, &mixed, &steps])? {
            return Ok(false);
        }
        self.system.solve(&mut self.q);
        let terms = std::iter::once((1.0, v.tensor())).chain(model.terms(&self.q));
        space.combine(out.tensor_mut(), terms).map(|()| true)
    }

    fn mask<T: Real>(&mut self, [s, y]: &[Buffer; 2]) {
        let [s_active, y_free] = self.masked.each_mut().map(elements_mut::<T>);
        let masked = elements::<T>(&self.set.free).iter().zip(s_active.iter_mut().zip(y_free));
        for ((_, s, y), (free, (s_active, y_free))) in zip::<T>(s, y).zip(masked) {
            *s_active = T::from_double(s * (1.0 - free.to_double()));
            *y_free = T::from_double(y * free.to_double());
        }
    }
}

/// Moves one variable's terms from the sums over `A` to those over `F`, or back if `freed` is −1.
fn change_side(products: &mut Triangle<4>, row: &[[f64; 2]], freed: f64) {
    for (newer, &[s, y]) in row.iter().enumerate() {
        let (s, y) = (-freed * s, freed * y);
        for (sums, &[older_s, older_y]) in products.row_mut(newer).iter_mut().zip(row) {
            let terms = [older_s * s, older_y * s, older_s * y, older_y * y];
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
}
