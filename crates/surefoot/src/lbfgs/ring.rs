//! The last few pairs, on any device.

use std::collections::VecDeque;
use std::mem::swap;

use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vectors::Space;

use super::compact::{Compact, Curvature};
use crate::options::AT_LEAST_ONE;
use crate::{Result, Tensor};

/// A ring of pairs with positive curvature. It grows as they come, and reuses its memory once full.
#[derive(Debug)]
pub struct Ring {
    size: usize,
    /// How many pairs have left, which tells whoever keeps products of pairs what to forget.
    pub(super) dropped: u64,
    pairs: VecDeque<([Buffer; 2], Curvature)>,
    /// How many of the oldest no longer shape directions. They still tell of the curvature.
    retired: usize,
    compact: Compact,
}

impl Ring {
    /// Room for `size` pairs.
    pub fn new(size: usize) -> Result<Self> {
        AT_LEAST_ONE.check("history_size", &size)?;
        let (pairs, compact) = Default::default();
        Ok(Self { size, dropped: 0, pairs, retired: 0, compact })
    }

    /// The number of pairs in use.
    pub fn len(&self) -> usize {
        self.pairs.len() - self.retired
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// `[s, y]`, counting from the oldest in use.
    pub fn pair(&self, index: usize) -> [Tensor<'_>; 2] {
        self.buffers(index).each_ref().map(Buffer::tensor)
    }

    pub(super) fn buffers(&self, index: usize) -> &[Buffer; 2] {
        &self.pairs[self.retired + index].0
    }

    pub(super) fn curvature(&self, index: usize) -> Curvature {
        self.pairs[self.retired + index].1
    }

    /// `s` and `y` of the oldest pair in use, then of the next, and so on.
    pub(super) fn vectors(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.pairs.range(self.retired..).flat_map(|(buffers, _)| buffers).map(Buffer::tensor)
    }

    /// Every pair from the oldest, retired or not.
    pub(super) fn recent(&self) -> impl ExactSizeIterator<Item = &[Buffer; 2]> {
        self.pairs.iter().map(|(buffers, _)| buffers)
    }

    /// The same pairs' steps, each with its `s·y`.
    pub(super) fn recent_steps(&self) -> impl Iterator<Item = (Tensor<'_>, f64)> {
        self.pairs.iter().map(|([s, _], curvature)| (s.tensor(), curvature.sy))
    }

    /// Takes every pair out of use.
    pub(super) fn retire(&mut self) {
        self.dropped += self.len() as u64;
        self.retired = self.pairs.len();
    }

    /// Forgets every pair.
    pub fn clear(&mut self) {
        while self.pop_oldest().is_some() {}
    }

    pub(super) fn resize(&mut self, size: usize) {
        while self.pairs.len() > size {
            self.pop_oldest();
        }
        self.size = size;
    }

    fn pop_oldest(&mut self) -> Option<[Buffer; 2]> {
        let (buffers, _) = self.pairs.pop_front()?;
        match self.retired.checked_sub(1) {
            Some(retired) => self.retired = retired,
            None => self.dropped += 1,
        }
        Some(buffers)
    }

    /// Copies a pair in, unless its curvature is not positive. Tells whether it was kept.
    pub fn push(&mut self, space: &mut Space, pair: [Tensor<'_>; 2]) -> Result<bool> {
        let _mode = DefaultFloatMode::enter();
        space.check("s", &pair[0]).and(space.check("y", &pair[1]))?;
        let Some(curvature) = Curvature::of(space, &pair)? else { return Ok(false) };
        for (slot, vector) in self.admit(space, curvature)?.iter_mut().zip(pair) {
            space.copy(slot.tensor_mut(), vector)?;
        }
        Ok(true)
    }

    /// Takes a pair without a copy: the caller is left with two other buffers.
    pub(super) fn trade(
        &mut self,
        space: &Space,
        pair: [&mut Buffer; 2],
        curvature: Curvature,
    ) -> Result<()> {
        self.admit(space, curvature)?.iter_mut().zip(pair).for_each(|(slot, new)| swap(slot, new));
        Ok(())
    }

    /// The place for the newest pair.
    fn admit(&mut self, space: &Space, curvature: Curvature) -> Result<&mut [Buffer; 2]> {
        let is_full = self.pairs.len() == self.size;
        let slots = match is_full.then(|| self.pop_oldest()).flatten() {
            Some(slots) => slots,
            None => [space.zeros()?, space.zeros()?],
        };
        self.pairs.push_back((slots, curvature));
        Ok(&mut self.pairs.back_mut().expect("one was just added").0)
    }

    /// Writes `−H g`, which is `−g` when there are no pairs.
    pub fn direction(
        &mut self,
        space: &mut Space,
        gradient: Tensor<'_>,
        out: Tensor<'_>,
    ) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        self.descend(space, gradient, out).map(drop)
    }

    /// Writes the [`direction`](Self::direction), and returns the slope along it.
    pub(super) fn descend(
        &mut self,
        space: &mut Space,
        gradient: Tensor<'_>,
        out: Tensor<'_>,
    ) -> Result<f64> {
        space.check("the gradient", &gradient).and(space.check("the direction", &out))?;
        let (pairs, first, count) = (&self.pairs, self.retired, self.len());
        let pair = |index: usize| pairs[first + index].0.each_ref().map(Buffer::tensor);
        self.compact.direction(space, (self.dropped, count), pair, &gradient, out)
    }
}
