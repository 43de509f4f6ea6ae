//! The tensors of a program, by reference to its arguments, and the operands made of them.

use std::ops::Range;

use crate::codec::Codec;
use crate::dtype::Dtype;
use crate::layout::{Axes, Layout};
use crate::noise::Key;
use crate::region::Region;

/// The argument of every program that holds its temporaries.
pub(crate) const SCRATCH: usize = 0;

/// All or part of an argument of one [`Program`](crate::program::Program). Making one moves no data.
#[derive(Clone, Debug)]
pub struct View {
    pub(crate) program: u64,
    pub(crate) argument: u32,
    pub(crate) writable: bool,
    /// Its address counts from the argument's.
    pub(crate) region: Region,
}

impl View {
    /// Where its first element is, in a call whose arguments have these addresses.
    #[inline]
    pub fn address(&self, call: &[usize]) -> usize {
        call[self.argument as usize] + self.region.address
    }

    /// Whether it is the program's own temporary.
    pub fn is_scratch(&self) -> bool {
        self.argument as usize == SCRATCH
    }

    /// Where the other elements are.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.region.layout
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.region.layout.shape()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.region.layout.len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.region.layout.is_empty()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.region.dtype
    }

    /// Whether the elements are row-major, without gaps.
    pub fn is_dense(&self) -> bool {
        self.region.layout.is_dense()
    }

    /// Axis `i` of the result is axis `order[i]` of this.
    pub fn permute(&self, order: &[usize]) -> View {
        self.with_layout(0, self.region.layout.permuted(order))
    }

    /// With the last two axes swapped.
    pub fn t(&self) -> View {
        let rank = self.shape().len();
        let mut order: Axes = (0..rank).collect();
        order.swap(rank - 2, rank - 1);
        self.permute(&order)
    }

    /// A part of one axis.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> View {
        let (offset, layout) = self.region.layout.narrowed(axis, range);
        self.with_layout(offset, layout)
    }

    /// One position of the first axis, without that axis.
    pub fn at(&self, index: usize) -> View {
        self.narrow(0, index..index + 1).reshape(&self.shape()[1..])
    }

    /// The first element of a row-major view, and every `step`th after it.
    pub fn step_by(&self, step: usize) -> View {
        assert!(self.is_dense());
        let layout = Layout::strided(&[self.len().div_ceil(step)], &[step.min(self.len())]);
        self.with_layout(0, layout.expect("it lies within the view"))
    }

    /// The diagonal of the last two axes, as one last axis.
    pub fn diagonal(&self) -> View {
        self.with_layout(0, self.region.layout.diagonal())
    }

    /// The same elements under another shape. Axes can always be split; merging them needs evenly
    /// spaced elements, which a dense view has.
    pub fn reshape(&self, shape: &[usize]) -> View {
        let layout = self.region.layout.reshaped(shape);
        self.with_layout(0, layout.expect("the merged axes are not evenly spaced"))
    }

    pub(crate) fn with_layout(&self, offset: usize, layout: Layout) -> View {
        let Region { address, dtype, .. } = self.region;
        View { region: Region { address: address + offset * dtype.size(), dtype, layout }, ..*self }
    }
}

/// Numbers in memory, with the codec that they are stored by. A view converts into one.
#[derive(Clone, Debug)]
pub struct Array {
    /// How they are stored.
    pub codec: Codec,
    /// The codec's first plane.
    pub view: View,
    /// Its second plane, if it has one.
    pub second: Option<View>,
    /// Selects the random words, if it takes any.
    pub key: Key,
}

impl Array {
    /// The views of the codec's planes.
    pub fn planes(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.view).chain(&self.second)
    }
}

impl From<View> for Array {
    fn from(view: View) -> Self {
        Self { codec: Codec::nearest(view.dtype()), view, second: None, key: Key(0) }
    }
}

/// What a sweep is given for one operand of its formula. A view converts into one.
#[derive(Clone, Debug)]
pub enum Operand {
    /// Nothing: it reads as zero, and what is written is dropped.
    Absent,
    /// Random numbers, uniform in (-1, 1) and never 0.
    Noise(Key),
    /// An element for each of the sweep's.
    Array(Array),
    /// A [`StoredSum`](crate::binned::StoredSum). One sweep adds it up, and later ones read its value.
    Sum(View),
}

impl From<View> for Operand {
    fn from(view: View) -> Self {
        Operand::Array(view.into())
    }
}

impl From<&View> for Operand {
    fn from(view: &View) -> Self {
        view.clone().into()
    }
}
