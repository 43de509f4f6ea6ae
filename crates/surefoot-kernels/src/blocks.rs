//! The blocks of an 8-bit array: the runs of elements that share one scale.

use std::ops::Range;

use crate::layout::Axes;

/// The most elements in a block.
pub const BLOCK: usize = 128;

/// Cuts each row into blocks, the last of which may be short. A row is one index of the first axis,
/// or the whole of a vector. So a shard that has whole rows has whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// The elements in a row, and at least 1.
    pub row: usize,
}

impl Blocks {
    /// Those of an array of this shape.
    pub fn of(shape: &[usize]) -> Self {
        let row: usize = shape[usize::from(shape.len() > 1)..].iter().product();
        Self { row: row.max(1) }
    }

    /// The shape of that array's scales: `[rows, blocks]`, or `[blocks]` for a vector.
    pub fn shape_of_scales(shape: &[usize]) -> Axes {
        let (rows, row) = shape.split_at(usize::from(shape.len() > 1));
        rows.iter().copied().chain([row.iter().product::<usize>().div_ceil(BLOCK)]).collect()
    }

    /// How many a row has.
    #[inline]
    pub fn per_row(self) -> usize {
        self.row.div_ceil(BLOCK)
    }

    /// How many start before this element.
    #[inline]
    pub fn count(self, elements: usize) -> usize {
        elements / self.row * self.per_row() + (elements % self.row).div_ceil(BLOCK)
    }

    /// The first element of a block.
    #[inline]
    pub fn start(self, block: usize) -> usize {
        block / self.per_row() * self.row + block % self.per_row() * BLOCK
    }

    /// Whether, among this many elements, a block starts elsewhere than at a multiple of [`BLOCK`].
    pub fn are_ragged(self, elements: usize) -> bool {
        !self.row.is_multiple_of(BLOCK) && elements > self.row
    }

    /// The blocks that make up these elements, counted from the first of those.
    #[inline(always)]
    pub(crate) fn within(self, elements: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (mut start, mut column) = (0, elements.start % self.row);
        std::iter::from_fn(move || {
            let len = BLOCK.min(self.row - column).min(elements.len() - start);
            column = if column + len == self.row { 0 } else { column + len };
            start += len;
            (len > 0).then_some(start - len..start)
        })
    }
}
