//! The pairs as L-BFGS-B sees them: `B = θI − W M W'`, with `W = [Y, θS]` and `θ = y·y / s·y`.

use surefoot_kernels::vector::Real;

use crate::Tensor;
use crate::lbfgs::host::elements;
use crate::lbfgs::ring::Ring;

#[derive(Clone, Copy)]
pub(super) struct Model<'a> {
    pub ring: &'a Ring,
    pub pairs: usize,
    pub theta: f64,
}

impl<'a> Model<'a> {
    /// `None` without pairs, when `B = I`.
    pub fn new(ring: &'a Ring) -> Option<Self> {
        let newest = ring.curvature(ring.len().checked_sub(1)?);
        Some(Self { ring, pairs: ring.len(), theta: newest.yy / newest.sy })
    }

    /// Element `(i, j)` of `D`, the diagonal of `S'Y`.
    pub fn diagonal(self, i: usize, j: usize) -> f64 {
        if i == j { self.ring.curvature(i).sy } else { 0.0 }
    }

    /// `[s, y]` of one pair and variable.
    pub fn elements<T: Real>(self, pair: usize, variable: usize) -> [f64; 2] {
        self.ring.buffers(pair).each_ref().map(|vector| elements::<T>(vector)[variable].to_double())
    }

    /// Puts what `of_pair` gives for each `[s, y]` in the order and scale of the columns of `W`.
    pub fn arrange(self, out: &mut Vec<f64>, of_pair: impl Fn(usize) -> [f64; 2]) {
        out.resize(2 * self.pairs, 0.0);
        for pair in 0..self.pairs {
            let [s, y] = of_pair(pair);
            (out[pair], out[self.pairs + pair]) = (y, self.theta * s);
        }
    }

    /// The terms of `W q / θ`.
    pub fn terms(self, q: &[f64]) -> impl Iterator<Item = (f64, Tensor<'a>)> {
        (0..self.pairs).flat_map(move |pair| {
            let [s, y] = self.ring.pair(pair);
            [(q[self.pairs + pair], s), (q[pair] / self.theta, y)]
        })
    }
}

/// Reads the dot products of [`Ring::vectors`] with `width` columns: `[s, y]` of a pair with one.
pub(super) fn by_pair(dots: &[f64], width: usize) -> impl Fn(usize, usize) -> [f64; 2] {
    move |pair, column| [0, 1].map(|half| dots[(2 * pair + half) * width + column])
}
