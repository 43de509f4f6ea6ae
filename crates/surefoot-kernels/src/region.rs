//! Typed, strided memory on some device, and whether two such regions share any of it.

use std::ops::Range;

use crate::dtype::Dtype;
use crate::layout::Layout;

/// Elements at an address. Only the device that the address belongs to may read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Where the first element is.
    pub address: usize,
    /// What the elements are.
    pub dtype: Dtype,
    /// Where the others are.
    pub layout: Layout,
}

impl Region {
    /// The addresses from the first element to the end of the last.
    #[inline]
    pub fn bytes(&self) -> Range<usize> {
        self.address..self.address + self.layout.span() * self.dtype.size()
    }

    /// Whether two of its elements lie in the same place.
    pub fn overlaps_itself(&self) -> bool {
        if self.layout.is_dense() {
            return false;
        }
        // The usual case: each stride clears everything that the smaller strides reach.
        let mut reach = 0;
        let ordered = self.layout.permuted(&self.layout.memory_order());
        let nested = ordered.axes().rev().filter(|&(len, _)| len > 1).all(|(len, stride)| {
            let clears = stride > reach;
            reach += (len - 1) * stride;
            clears
        });
        !nested
            && (self.layout.len() > self.layout.span() || !Footprint::new(self.bytes()).add(self))
    }

    /// Whether the two share a byte. Interleaved regions, such as a matrix's columns, do not.
    pub fn overlaps(&self, other: &Region) -> bool {
        let (ours, theirs) = (self.bytes(), other.bytes());
        let shared = ours.start.max(theirs.start)..ours.end.min(theirs.end);
        if shared.is_empty() {
            return false;
        }
        if self.layout.is_dense() && other.layout.is_dense() {
            return true;
        }
        let mut footprint = Footprint::new(shared);
        footprint.add(self);
        other.cells().any(|cell| footprint.has(cell))
    }

    /// The address of every cell of every element.
    fn cells(&self) -> impl Iterator<Item = usize> + '_ {
        let size = self.dtype.size();
        let offsets = self.layout.runs(0..self.layout.len()).flat_map(|run| {
            (0..run.elements.len()).map(move |index| run.offset + index * run.stride)
        });
        offsets.flat_map(move |offset| {
            let start = self.address + offset * size;
            (start..start + size).step_by(CELL)
        })
    }
}

/// Every element is made of whole, aligned cells of this many bytes.
const CELL: usize = 2;

/// The exact test, for the rare layouts that strides alone cannot settle: a bit per cell.
struct Footprint {
    window: Range<usize>,
    bits: Vec<u64>,
}

impl Footprint {
    fn new(window: Range<usize>) -> Self {
        Self { bits: vec![0; window.len().div_ceil(CELL * 64)], window }
    }

    fn locate(&self, cell: usize) -> Option<(usize, u64)> {
        let index = self.window.contains(&cell).then(|| (cell - self.window.start) / CELL)?;
        Some((index / 64, 1 << (index % 64)))
    }

    fn has(&self, cell: usize) -> bool {
        self.locate(cell).is_some_and(|(word, bit)| self.bits[word] & bit != 0)
    }

    /// Marks the region's cells, and tells whether all of them were new.
    fn add(&mut self, region: &Region) -> bool {
        let mut all_new = true;
        for cell in region.cells() {
            if let Some((word, bit)) = self.locate(cell) {
                all_new &= self.bits[word] & bit == 0;
                self.bits[word] |= bit;
            }
        }
        all_new
    }
}
