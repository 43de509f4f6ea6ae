//! A span as groups of lanes in `f64`, and its way from memory to the registers.

use std::ops::Range;

use crate::cpu::{LINE, pointer};
use crate::device::{SPAN, SPAN_LANES};
use crate::isa::{Simd, prefetch};
use crate::lane::Lane;
use crate::vector::{Real, Vector};

/// Spans that are being fetched at any time.
const LOOKAHEAD: usize = 8;

/// One element for each lane.
pub(super) type Group = [f64; SPAN_LANES];

/// Fetches the next few spans that will be used, a part of each, while one is worked on.
///
/// A span is too short for the hardware to see it coming, and a core that reads one stream at a time
/// gets about three quarters of the bandwidth that it gets from several.
pub(super) struct Lookahead<T>([*const T; LOOKAHEAD]);

impl<T> Lookahead<T> {
    /// For the turn of vector `index` in `span`, when every span goes through `count` vectors.
    #[inline(always)]
    pub fn new(
        address: impl Fn(usize) -> usize,
        (mut index, count): (usize, usize),
        span: &Range<usize>,
    ) -> Self {
        let (mut parts, mut start) = ([std::ptr::null(); LOOKAHEAD], span.start);
        // The nearest span lacks only its last part, and the farthest gets its first.
        for (part, first) in parts.iter_mut().enumerate().rev() {
            (index, start) = if index + 1 < count { (index + 1, start) } else { (0, start + SPAN) };
            *first = pointer::<T>(address(index)).wrapping_add(start + part * (SPAN / LOOKAHEAD));
        }
        Self(parts)
    }

    /// Call this for every group of the span.
    #[inline(always)]
    pub fn fetch(&self, group: usize) {
        fetch_group(self.0[group % LOOKAHEAD].wrapping_add(group / LOOKAHEAD * SPAN_LANES));
    }
}

#[inline(always)]
pub(super) fn fetch_group<T>(first: *const T) {
    for line in (0..SPAN_LANES).step_by(LINE / size_of::<T>()) {
        prefetch(first.wrapping_add(line));
    }
}

/// Hands `visit` each group of a span with its number, widened, and the last padded with zeros.
#[inline(always)]
pub(super) fn stream<T: Real>(
    span: &[T],
    ahead: &Lookahead<T>,
    mut visit: impl FnMut(usize, &Group),
) {
    let (groups, tail) = span.as_chunks::<SPAN_LANES>();
    for (index, group) in groups.iter().enumerate().take(SPAN / SPAN_LANES) {
        ahead.fetch(index);
        visit(index, &widen(group));
    }
    if !tail.is_empty() {
        visit(groups.len(), &widen(tail));
    }
}

#[inline(always)]
pub(super) fn widen<T: Real>(elements: &[T]) -> Group {
    let mut group = [0.0; SPAN_LANES];
    for (wide, element) in group.iter_mut().zip(elements) {
        *wide = element.to_double();
    }
    group
}

#[inline(always)]
pub(super) fn narrow<T: Real>(group: &Group, elements: &mut [T]) {
    for (element, &wide) in elements.iter_mut().zip(group) {
        *element = T::from_double(wide);
    }
}

/// A [`Group`] in registers. Wider instruction sets leave some of the array unused.
#[derive(Clone, Copy)]
pub(super) struct Lanes<S: Simd>(pub [Vector<f64, S>; SPAN_LANES / 2]);

impl<S: Simd> Lanes<S> {
    const WIDTH: usize = Vector::<f64, S>::WIDTH;
    const USED: usize = SPAN_LANES / Self::WIDTH;

    #[inline(always)]
    pub fn splat(simd: S, value: f64) -> Self {
        Self([Vector::splat(simd, value); SPAN_LANES / 2])
    }

    #[inline(always)]
    pub fn load(simd: S, group: &Group) -> Self {
        let mut lanes = Self::splat(simd, 0.0);
        for index in 0..Self::USED {
            lanes.0[index] = Vector::load(simd, &group[index * Self::WIDTH..]);
        }
        lanes
    }

    #[inline(always)]
    pub fn store(self) -> Group {
        let mut group = [0.0; SPAN_LANES];
        for index in 0..Self::USED {
            self.0[index].store(&mut group[index * Self::WIDTH..]);
        }
        group
    }

    #[inline(always)]
    pub fn add_product(&mut self, left: Self, right: Self) {
        for index in 0..Self::USED {
            self.0[index] = left.0[index].mul_add(right.0[index], self.0[index]);
        }
    }

    #[inline(always)]
    pub fn total(self) -> f64 {
        let mut lanes = self.store();
        for half in [8, 4, 2, 1] {
            for index in 0..half {
                lanes[index] += lanes[index + half];
            }
        }
        lanes[0]
    }
}
