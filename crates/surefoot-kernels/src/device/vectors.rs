//! The few operations on long vectors that L-BFGS needs of a device.
//!
//! # The order of a sum
//! Every device sums in `f64` and in this order, so that all of them get the same bits.
//! 1. The vector is cut into spans of [`SPAN`] elements. Element `i` of a span goes to lane
//!    `i % SPAN_LANES`, in order. Lanes start at +0.
//! 2. The lanes are folded in halves: `lane[i] += lane[i + h]` for `i < h`, with `h` = 8, 4, 2, 1.
//! 3. The spans' totals within each [`CHUNK`](crate::order::CHUNK) are added in order, from +0.
//! 4. The chunks' totals are added in order, from +0.
//!
//! Padding a vector with zeros changes no sum.

use std::ops::Range;

use crate::Result;
use crate::dtype::Dtype;

/// Elements per span: few enough that three spans in `f64` stay in a CPU's first cache.
pub const SPAN: usize = 1024;
/// Running sums per span.
pub const SPAN_LANES: usize = 16;

/// What all the vectors of one call have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// `F32` or `F64`. Either way elements are widened to `f64` as they are read.
    pub dtype: Dtype,
    /// The number of elements, not 0.
    pub len: usize,
}

/// The work of one pass over memory: the combinations in order, then the dot products and norms.
///
/// A vector is the address of `len` contiguous elements, aligned to one element and no more. It may
/// appear any number of times. Lists may be of any length: `m` pairs give `2m + 1` terms or rows.
#[derive(Debug, Default)]
pub struct Work {
    /// Each combination's output, and its part of `terms`.
    pub(crate) outputs: Vec<(usize, Range<usize>)>,
    pub(crate) terms: Vec<(f64, usize)>,
    /// Each has a dot product with each column. A lane takes an element by
    /// `lane = fma(row[i], column[i], lane)`.
    pub rows: Vec<usize>,
    /// Up to three should cost one reading of the rows.
    pub columns: Vec<usize>,
    /// Each has its [`Norms`](crate::vectors::Norms) taken. A lane takes an element by `lane += |vector[i]|`.
    pub measured: Vec<usize>,
}

impl Work {
    /// Each vector that is overwritten, with one or more terms `coefficient * vector` to add up.
    ///
    /// An element starts at -0 in `f64`, takes the terms in order by
    /// `sum = fma(coefficient, vector[i], sum)`, and is rounded to nearest once. So one term with
    /// coefficient 1 is an exact copy.
    pub fn combinations(&self) -> impl Iterator<Item = (usize, &[(f64, usize)])> {
        self.outputs.iter().map(|(out, terms)| (*out, &self.terms[terms.clone()]))
    }

    /// Every vector, in the order of use.
    pub fn vectors(&self) -> impl Iterator<Item = usize> {
        let combined = self
            .combinations()
            .flat_map(|(out, terms)| terms.iter().map(|term| term.1).chain([out]));
        combined.chain(self.columns.iter().chain(&self.rows).chain(&self.measured).copied())
    }

    /// The number of dot products.
    pub fn products(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// Work that runs at once, without a program, since an iteration must not allocate.
pub trait Vectors {
    /// Does the work. `results` gets the dot products row by row, and then `[sum, max]` of each
    /// measured vector. With no results the call need not wait.
    ///
    /// A device may keep scratch between calls, and grows it when a call needs more.
    ///
    /// # Safety
    /// Every vector must be this device's and the caller's to read. An output must be the caller's
    /// to write, and overlap no vector but itself. `results` must have exactly that length.
    unsafe fn pass(&self, extent: Extent, work: &Work, results: &mut [f64]) -> Result<()>;
}
