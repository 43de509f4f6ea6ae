//! The L-BFGS direction in compact form (Byrd, Nocedal and Schnabel, 1994).
//!
//! With the pairs as the columns of `S` and `Y`, `R` the upper triangle of `S'Y`, `D` its diagonal,
//! and `γ = s·y / y·y` of the newest pair:
//!
//! ```text
//! u = R⁻¹ S'g
//! v = R⁻ᵀ ((D + γ Y'Y) u − γ Y'g)
//! d = −γ g − S v + γ Y u
//! ```
//!
//! That is one pass over the history for the dot products, those of new pairs included, and one for
//! the sum. The two-loop recursion gives the same direction through `2m` dependent reductions.

use std::iter::once;

use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::vectors::{Space, VectorRef};

use super::triangle::Triangle;
use crate::{Result, Tensor};

/// A step `s` and the change `y` of the gradient along it.
pub(super) type Pair<'a> = [Tensor<'a>; 2];

/// The products of a pair with itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Curvature {
    pub sy: f64,
    pub yy: f64,
}

impl Curvature {
    /// `None` unless `s·y` is positive by more than rounding could explain, at any scale.
    pub fn of(space: &mut Space, pair: &Pair<'_>) -> Result<Option<Self>> {
        Self::with_least_cosine(space, pair, space.extent().dtype.limits().epsilon)
    }

    /// `None` unless the cosine between `s` and `y` is above `least`. In badly matched units they
    /// are nearly orthogonal, so there it is 0.
    pub fn with_least_cosine(
        space: &mut Space,
        [s, y]: &Pair<'_>,
        least: f64,
    ) -> Result<Option<Self>> {
        Ok(Self::from_products(space.dots([s.share(), y.share()], [s.share(), y.share()])?, least))
    }

    /// The same, given the dot products of `[s, y]` with `[s, y]`.
    pub fn from_products(products: &[f64], epsilon: f64) -> Option<Self> {
        let (ss, sy, yy) = (products[0], products[1], products[3]);
        let positive = sy > epsilon * ss.sqrt() * yy.sqrt();
        (positive && sy.is_normal() && (sy / yy).is_normal()).then_some(Self { sy, yy })
    }
}

/// The small matrices.
#[derive(Debug, Default)]
pub(super) struct Compact {
    /// `[s_older · y_newer, y_older · y_newer]`.
    products: Triangle<2>,
    /// `[S'g, Y'g]`, and then `[u, v]` in their place.
    solution: Vec<[f64; 2]>,
}

impl Compact {
    /// Writes the direction for `count` pairs, oldest first, of a history that has `dropped` others.
    /// Returns its dot product with the gradient.
    pub fn direction<'a>(
        &mut self,
        space: &mut Space,
        (dropped, count): (u64, usize),
        pair: impl Fn(usize) -> Pair<'a>,
        gradient: &'a Tensor<'_>,
        out: Tensor<'_>,
    ) -> Result<f64> {
        self.products.drop_until(dropped);
        let new = self.products.rows()..count;
        let changes = new.clone().map(&pair).map(|[_, y]| y);
        let columns = once(gradient.share()).chain(changes);
        let dots = space.dots((0..count).flat_map(&pair), columns)?;

        let width = 1 + new.len();
        let with = |column, pair| [0, 1].map(|half| dots[(2 * pair + half) * width + column]);
        (1..width).try_for_each(|column| self.products.push(|older| with(column, older)))?;
        self.solution.clear();
        self.solution.extend((0..count).map(|pair| with(0, pair)));
        let scale = self.solve();

        let terms = self.solution.iter().enumerate().flat_map(|(index, &[u, v])| {
            let [s, y] = pair(index);
            [(-v, s), (scale * u, y)]
        });
        let (terms, out) = (once((-scale, gradient.share())).chain(terms), VectorRef::from(out));
        Ok(space.pass().combine(out, terms).dots([gradient.share()], [out]).run()?.products[0])
    }

    /// Turns `[S'g, Y'g]` into `[u, v]`, and returns `γ`.
    fn solve(&mut self) -> f64 {
        let (products, solution) = (&self.products, &mut self.solution);
        let count = solution.len();
        let Some(newest) = count.checked_sub(1) else { return 1.0 };
        let r = |row, column| products.at(column, row)[0];
        let yy = |i: usize, j: usize| products.at(i.max(j), i.min(j))[1];
        let scale = r(newest, newest) / yy(newest, newest);

        for i in (0..count).rev() {
            let later: f64 = (i + 1..count).map(|j| r(i, j) * solution[j][0]).sum();
            solution[i][0] = (solution[i][0] - later) / r(i, i);
        }
        for i in 0..count {
            let [u, yg] = solution[i];
            let yyu: f64 = (0..count).map(|j| yy(i, j) * solution[j][0]).sum();
            let earlier: f64 = (0..i).map(|j| r(j, i) * solution[j][1]).sum();
            solution[i][1] = u + (scale * (yyu - yg) - earlier) / r(i, i);
        }
        scale
    }
}

/// As [`lbfgs::direction`](super::direction()), on tensors of any one device.
pub fn direction(gradient: Tensor<'_>, pairs: &[[Tensor<'_>; 2]], out: Tensor<'_>) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    let mut space = Space::of(&gradient)?;
    space.check("the direction", &out)?;
    let mut kept = Vec::new();
    for pair in pairs {
        space.check("s", &pair[0]).and(space.check("y", &pair[1]))?;
        kept.extend(Curvature::of(&mut space, pair)?.map(|_| pair));
    }
    let pair = |index: usize| kept[index].each_ref().map(Tensor::share);
    Compact::default().direction(&mut space, (0, kept.len()), pair, &gradient, out).map(drop)
}
