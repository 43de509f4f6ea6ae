//! The random words of a tile.

use std::ops::Range;
use std::sync::LazyLock;

use fearless_simd::prelude::*;

use super::pair::{Four, Pair};
use super::{GRAIN, TILE};
use crate::blocks::BLOCK;
use crate::dispatch;
use crate::isa::{Aligned, Fallback, Isa};
use crate::lane::Word;
use crate::noise::{Key, Numbering, ROW, column_factor, draw, row_factor, scramble};
use crate::vector::Words;

/// Every column's factor, and room for a short block to be rounded as if it were whole.
static COLUMNS: LazyLock<Aligned<[u32; ROW + BLOCK]>> = LazyLock::new(|| {
    const { assert!(ROW.is_multiple_of(TILE)) };
    Aligned(std::array::from_fn(|column| column_factor(splat(Fallback::new(), column as u32)).0[0]))
});

/// The scrambled numbers of a tile's elements.
pub(crate) struct Draws {
    /// The first number, if the others count on from it within one row.
    dense_from: Option<usize>,
    /// Otherwise, all of them.
    scrambled: Aligned<[u32; TILE]>,
}

/// A tile's draws under one key.
#[derive(Clone, Copy, Default)]
pub(crate) struct Keyed<'a> {
    factors: &'a [u32],
    multiplier: u32,
}

#[inline(always)]
fn splat<S: Simd>(simd: S, value: u32) -> Words<S> {
    Words(S::u32s::splat(simd, value))
}

#[inline(always)]
fn load<S: Simd>(simd: S, words: &[u32]) -> Words<S> {
    Words(S::u32s::from_slice(simd, &words[..S::u32s::LEN]))
}

impl Draws {
    pub const fn new() -> Self {
        Self { dense_from: None, scrambled: Aligned([0; TILE]) }
    }

    pub fn turn_to(&mut self, isa: Isa, numbering: Option<&Numbering>, positions: Range<usize>) {
        let first = match numbering {
            None => Some(positions.start),
            Some(it) if it.layout.strides() == [1] => Some(it.first + positions.start),
            Some(_) => None,
        };
        let padded = positions.len().next_multiple_of(GRAIN);
        self.dense_from = first.filter(|first| first % ROW + padded <= ROW);
        match (self.dense_from, first, numbering) {
            (None, Some(first), _) => dispatch!(isa, _simd => self.scramble_run(first, padded)),
            (None, _, Some(it)) => dispatch!(isa, simd => self.scramble_each(simd, it, positions)),
            _ => {}
        }
    }

    /// For numbers that count on over the end of a row.
    #[inline(always)]
    fn scramble_run(&mut self, first: usize, len: usize) {
        let (before, after) = self.scrambled.0[..len].split_at_mut(ROW - first % ROW);
        for (numbers, first) in [(after, first + before.len()), (before, first)] {
            let factor = row_factor(splat(Fallback::new(), first as u32)).0[0];
            for (number, column) in numbers.iter_mut().zip(&COLUMNS.0[first % ROW..]) {
                *number = column.wrapping_mul(factor);
            }
        }
    }

    #[inline(always)]
    fn scramble_each<S: Simd>(&mut self, simd: S, numbering: &Numbering, positions: Range<usize>) {
        let numbers = &mut self.scrambled.0[..positions.len().next_multiple_of(S::u32s::LEN)];
        for run in numbering.layout.runs(positions) {
            for (index, number) in numbers[run.elements].iter_mut().enumerate() {
                *number = (numbering.first + run.offset + index * run.stride) as u32;
            }
        }
        for numbers in numbers.chunks_exact_mut(S::u32s::LEN) {
            scramble(load(simd, numbers)).0.store_slice(numbers);
        }
    }

    pub fn under(&self, key: Key) -> Keyed<'_> {
        let multiplier = splat(Fallback::new(), key.multiplier());
        let (factors, multiplier) = match self.dense_from {
            None => (&self.scrambled.0[..], multiplier),
            Some(first) => (
                &COLUMNS.0[first % ROW..],
                draw(row_factor(multiplier.lit(first as u32)), multiplier),
            ),
        };
        Keyed { factors, multiplier: multiplier.0[0] }
    }
}

impl Keyed<'_> {
    /// Four vectors of draws, from this element of the tile on.
    #[inline(always)]
    pub fn at<S: Simd>(self, simd: S, element: usize) -> Four<Words<S>> {
        let width = S::u32s::LEN;
        let factors = &self.factors[element..element + 4 * width];
        let factors = Pair(
            Pair(load(simd, factors), load(simd, &factors[width..])),
            Pair(load(simd, &factors[2 * width..]), load(simd, &factors[3 * width..])),
        );
        draw(factors, factors.lit(self.multiplier))
    }
}
