//! Where the elements of a tensor lie: a shape, and a stride for each axis.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use crate::{Result, ensure, error};

/// Tensors with up to this many axes are described without allocating.
const INLINE_AXES: usize = 5;

/// One number per axis.
pub type Axes = SmallVec<[usize; INLINE_AXES]>;

/// Maps each element, counted in row-major order, to its offset in elements.
#[derive(PartialEq, Eq)]
pub struct Layout(
    /// The lengths, then the strides.
    SmallVec<[usize; 2 * INLINE_AXES]>,
);

/// The number of elements of a shape, if a tensor of `f64` that large could be addressed.
#[inline]
pub fn element_count(shape: &[usize]) -> Result<usize> {
    // Empty axes count as 1 in the check, so that no partial product overflows either.
    let bound = shape.iter().try_fold(1_usize, |count, &len| count.checked_mul(len.max(1)));
    match bound {
        Some(bound) if bound <= MAX_ELEMENTS => Ok(shape.iter().product()),
        _ => Err(error!(InvalidInput, "the shape {shape:?} has too many elements")),
    }
}

const MAX_ELEMENTS: usize = isize::MAX as usize / size_of::<f64>();

impl Layout {
    #[inline]
    fn new(shape: &[usize], strides: &[usize]) -> Self {
        Self(shape.iter().chain(strides).copied().collect())
    }

    /// Row-major, without gaps.
    #[inline]
    pub fn dense(shape: &[usize]) -> Result<Self> {
        element_count(shape)?;
        let mut layout = Self::new(shape, shape);
        let mut stride = 1;
        for slot in layout.0[shape.len()..].iter_mut().rev() {
            stride *= std::mem::replace(slot, stride);
        }
        Ok(layout)
    }

    /// Any strides, in elements.
    #[inline]
    pub fn strided(shape: &[usize], strides: &[usize]) -> Result<Self> {
        element_count(shape)?;
        ensure!(
            shape.len() == strides.len(),
            InvalidInput,
            "the shape {shape:?} and the strides {strides:?} differ in length"
        );
        let reach = shape.iter().zip(strides).try_fold(0_usize, |reach, (&len, &stride)| {
            reach.checked_add(len.saturating_sub(1).checked_mul(stride)?)
        });
        ensure!(
            reach.is_some_and(|reach| reach < MAX_ELEMENTS),
            InvalidInput,
            "the strides {strides:?} reach past any memory"
        );
        Ok(Self::new(shape, strides))
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.0[..self.0.len() / 2]
    }

    /// The distance between neighbours along each axis.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.0[self.0.len() / 2..]
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One more than the largest offset.
    #[inline]
    pub fn span(&self) -> usize {
        match self.is_empty() {
            true => 0,
            false => self.axes().map(|(len, stride)| (len - 1) * stride).sum::<usize>() + 1,
        }
    }

    /// Whether every element's offset is its row-major position.
    #[inline]
    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        let fits = |(len, stride)| {
            let fits = len == 1 || stride == expected;
            expected *= len;
            fits
        };
        self.axes().rev().all(fits) || self.is_empty()
    }

    /// Each axis's length and stride, outermost first.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// The axes from the largest stride to the smallest.
    pub fn memory_order(&self) -> Axes {
        let mut order: Axes = (0..self.shape().len()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides()[axis]));
        order
    }

    /// The same offsets in the same order, on as few axes as possible but at least one.
    #[inline]
    pub fn coalesced(&self) -> Self {
        if self.is_dense() {
            return Self::new(&[self.len()], &[1]);
        }
        let (mut shape, mut strides) = (Axes::new(), Axes::new());
        for (len, stride) in self.axes().filter(|&(len, _)| len != 1) {
            match (shape.last_mut(), strides.last_mut()) {
                (Some(outer_len), Some(outer)) if Some(*outer) == len.checked_mul(stride) => {
                    (*outer_len, *outer) = (*outer_len * len, stride);
                }
                _ => {
                    shape.push(len);
                    strides.push(stride);
                }
            }
        }
        Self::new(&shape, &strides)
    }

    /// Axis `i` of the result is axis `order[i]` of this.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let rank = self.shape().len();
        assert!(order.len() == rank && (0..rank).all(|axis| order.contains(&axis)));
        let pick = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect::<Axes>();
        Self::new(&pick(self.shape()), &pick(self.strides()))
    }

    /// A part of one axis, and the offset at which it starts.
    pub fn narrowed(&self, axis: usize, range: Range<usize>) -> (usize, Self) {
        assert!(range.start <= range.end && range.end <= self.shape()[axis]);
        let mut part = self.clone();
        part.0[axis] = range.len();
        (if part.is_empty() { 0 } else { range.start * self.strides()[axis] }, part)
    }

    /// The diagonal of the last two axes, as one last axis.
    pub fn diagonal(&self) -> Self {
        let ([shape @ .., rows, columns], [strides @ .., down, across]) =
            (self.shape(), self.strides())
        else {
            panic!("a diagonal needs two axes");
        };
        let with = |outer: &[usize], last| Axes::from_iter(outer.iter().copied().chain([last]));
        Self::new(&with(shape, *rows.min(columns)), &with(strides, down + across))
    }

    /// Repeats axes of length 1, and adds leading ones, to fill `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let added =
            shape.len().checked_sub(self.shape().len()).expect("cannot broadcast to fewer axes");
        let mut strides = Axes::from_elem(0, added);
        strides.extend(self.axes().zip(&shape[added..]).map(|((len, stride), &wanted)| {
            assert!(len == wanted || len == 1, "cannot broadcast {:?} to {shape:?}", self.shape());
            if len == wanted { stride } else { 0 }
        }));
        Self::new(shape, &strides)
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        assert_eq!(element_count(shape), Ok(self.len()), "a reshape keeps every element");
        if self.is_dense() {
            return Self::dense(shape).ok();
        }
        // Each run of evenly spaced elements must be cut into whole new axes.
        let (coalesced, mut strides) = (self.coalesced(), Axes::from_slice(shape));
        let (mut runs, mut left, mut stride) = (coalesced.axes().rev(), 1, 1);
        for (&len, slot) in shape.iter().zip(&mut strides).rev() {
            if left == 1 && len != 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(len) {
                return None;
            }
            *slot = stride;
            (left, stride) = (left / len, stride * len);
        }
        Some(Self::new(shape, &strides))
    }

    /// Cuts the elements at `positions` into runs along the last axis, in order.
    #[inline(always)]
    pub fn runs(&self, positions: Range<usize>) -> Runs<'_> {
        Runs { layout: self, first: positions.start, positions }
    }
}

impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} with strides {:?}", self.shape(), self.strides())
    }
}

/// Elements that are evenly spaced in memory.
pub struct Run {
    /// Which of the requested elements these are, counted from the first requested.
    pub elements: Range<usize>,
    /// The offset of the first.
    pub offset: usize,
    /// The distance between them.
    pub stride: usize,
}

/// See [`Layout::runs`].
pub struct Runs<'a> {
    layout: &'a Layout,
    first: usize,
    positions: Range<usize>,
}

impl Iterator for Runs<'_> {
    type Item = Run;

    #[inline(always)]
    fn next(&mut self) -> Option<Run> {
        if self.positions.is_empty() {
            return None;
        }
        let start = self.positions.start;
        let mut axes = self.layout.axes().rev();
        let (row_len, stride) = axes.next().unwrap_or((1, 0));
        let (mut outer, column) = (start / row_len, start % row_len);
        let mut offset = column * stride;
        for (len, stride) in axes {
            offset += outer % len * stride;
            outer /= len;
        }
        self.positions.start = self.positions.end.min(start + row_len - column);
        Some(Run {
            elements: start - self.first..self.positions.start - self.first,
            offset,
            stride,
        })
    }
}
