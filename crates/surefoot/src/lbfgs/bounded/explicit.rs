//! The Cauchy point and the subspace's minimiser for a few variables, from the matrix `B` itself.
//!
//! With fewer variables than twice the pairs, `B` is smaller than the matrices of the compact form.
//! Vectors are padded with zeros to a fixed length `N`, so that the loops unroll.

use std::array::from_fn;

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;

use super::model::Model;
use crate::lbfgs::geometry::Point;
use crate::lbfgs::host::{elements, elements_mut};
use crate::lbfgs::limits::Limits;

pub(super) const MAX_VARIABLES: usize = 16;

/// A copy of the pairs, padded and side by side. In a batch, fetching each from its own buffer would
/// take longer than all the arithmetic.
#[derive(Debug, Default)]
pub(super) struct Explicit {
    /// `s`, then `y`, of each pair from the oldest.
    pairs: Vec<f64>,
    /// `1 / s·y` of each.
    weights: Vec<f64>,
    /// How many pairs the ring had dropped when these were its pairs.
    dropped: u64,
}

impl Explicit {
    /// Writes the free variables' flags, the others' way to their bounds, and the free ones' step.
    /// Returns the `t` of the Cauchy point, or `None` if rounding has ruined `B`.
    pub fn minimize<T: Real>(
        &mut self,
        problem: (Model<'_>, &Limits),
        at: &Point,
        outputs: [&mut Buffer; 3],
    ) -> Option<f64> {
        let model = problem.0;
        match elements::<T>(&at.x).len() {
            ..=4 => minimize::<T, 4>(self.matrix::<T, _>(model), problem.1, at, outputs),
            5..=6 => minimize::<T, 6>(self.matrix::<T, _>(model), problem.1, at, outputs),
            7..=10 => minimize::<T, 10>(self.matrix::<T, _>(model), problem.1, at, outputs),
            _ => minimize::<T, MAX_VARIABLES>(self.matrix::<T, _>(model), problem.1, at, outputs),
        }
    }

    /// `θ I` under the update of BFGS by each pair.
    fn matrix<T: Real, const N: usize>(&mut self, model: Model<'_>) -> [[f64; N]; N] {
        let (ring, known) = (model.ring, self.weights.len() as u64);
        let gone = ring.dropped.wrapping_sub(self.dropped).min(known) as usize;
        self.pairs.drain(..2 * N * gone);
        self.weights.drain(..gone);
        self.dropped = ring.dropped;
        for pair in self.weights.len()..model.pairs {
            self.pairs.extend(ring.buffers(pair).iter().flat_map(load::<T, N>));
            self.weights.push(1.0 / ring.curvature(pair).sy);
        }

        let mut b = from_fn(|i| from_fn(|j| if i == j { model.theta } else { 0.0 }));
        let pairs = self.pairs.as_chunks::<N>().0.as_chunks().0;
        for ([s, y], gained) in pairs.iter().zip(&self.weights) {
            let bs = times(&b, s);
            let lost = 1.0 / dot(s, &bs);
            for (i, row) in b.iter_mut().enumerate() {
                let (lost, gained) = (lost * bs[i], gained * y[i]);
                *row = from_fn(|j| (row[j] - lost * bs[j]) + gained * y[j]);
            }
        }
        b
    }
}

fn minimize<T: Real, const N: usize>(
    b: [[f64; N]; N],
    limits: &Limits,
    at: &Point,
    [flags, fixed, out]: [&mut Buffer; 3],
) -> Option<f64> {
    let [x, g] = [&at.x, &at.gradient].map(load::<T, N>);
    // When each variable meets its bound, on the path `x − t g`.
    let bends = from_fn(|i| if g[i] == 0.0 { 0.0 } else { (x[i] - limits.bound(i, -g[i])) / g[i] });
    let time = cauchy_time(&b, &g, &bends)?;

    let (mut is_free, mut step) = ([false; N], [0.0; N]);
    for (i, flag) in elements_mut::<T>(flags).iter_mut().enumerate() {
        let cauchy = limits.clamp(i, x[i] - time * g[i]);
        is_free[i] = limits.lower.at(i) < cauchy && cauchy < limits.upper.at(i);
        (*flag, step[i]) =
            (T::from_double(is_free[i].into()), if is_free[i] { 0.0 } else { cauchy - x[i] });
    }
    let pull = times(&b, &step);
    let free_step = solve(b, from_fn(|i| -g[i] - pull[i]), &is_free)?;
    for (out, step) in [(fixed, step), (out, free_step)] {
        elements_mut::<T>(out).iter_mut().zip(step).for_each(|(out, it)| *out = T::from_double(it));
    }
    Some(time)
}

fn cauchy_time<const N: usize>(b: &[[f64; N]; N], g: &[f64; N], bends: &[f64; N]) -> Option<f64> {
    let (mut time, mut gradient) = (0.0, *g);
    loop {
        let d: [f64; N] = from_fn(|i| if bends[i] > time { -g[i] } else { 0.0 });
        let Some(bend) = bends.iter().copied().filter(|&bend| bend > time).reduce(f64::min) else {
            return Some(time);
        };
        let bd = times(b, &d);
        let curvature = Some(dot(&d, &bd)).filter(|it| it.is_finite() && *it > 0.0)?;
        let minimiser = time + (-dot(&gradient, &d) / curvature).max(0.0);
        if minimiser < bend || bend.is_infinite() {
            return minimiser.is_finite().then_some(minimiser);
        }
        (gradient, time) = (from_fn(|i| gradient[i] + (bend - time) * bd[i]), bend);
    }
}

/// Gauss–Jordan elimination on the free variables, which needs no pivoting since `B` is positive.
fn solve<const N: usize>(
    mut b: [[f64; N]; N],
    mut right: [f64; N],
    is_free: &[bool; N],
) -> Option<[f64; N]> {
    let mut inverses = [0.0; N];
    for pivot in (0..N).filter(|&i| is_free[i]) {
        let (row, value) = (b[pivot], right[pivot]);
        inverses[pivot] = Some(1.0 / row[pivot]).filter(|it| it.is_finite() && *it > 0.0)?;
        for i in (0..N).filter(|&i| i != pivot) {
            let factor = b[i][pivot] * inverses[pivot];
            b[i] = from_fn(|j| b[i][j] - factor * row[j]);
            right[i] -= factor * value;
        }
    }
    Some(from_fn(|i| if is_free[i] { right[i] * inverses[i] } else { 0.0 }))
}

#[inline(always)]
fn load<T: Real, const N: usize>(vector: &Buffer) -> [f64; N] {
    let vector = elements::<T>(vector);
    from_fn(|i| vector.get(i).map_or(0.0, |element| element.to_double()))
}

/// By columns, which for a symmetric matrix are its rows.
#[inline(always)]
fn times<const N: usize>(b: &[[f64; N]; N], vector: &[f64; N]) -> [f64; N] {
    b.iter().zip(vector).fold([0.0; N], |sum, (row, factor)| from_fn(|j| sum[j] + factor * row[j]))
}

#[inline(always)]
fn dot<const N: usize>(left: &[f64; N], right: &[f64; N]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
