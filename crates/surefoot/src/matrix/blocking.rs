//! Which axes of a tensor get a preconditioner, and where each block and each factor lies.
//!
//! A tensor's axes are first merged, then cut into any splits, and those into blocks. Each block has one factor for each
//! preconditioned axis. Blocks of one shape form a stack, so that one product serves them all: there
//! is one stack, or two for each axis that leaves a remainder. The factors of all blocks are packed
//! into one slot, by axis, then stack, then block.

use std::ops::{Range, RangeInclusive};

use surefoot_kernels::device::Stack as Matrices;
use surefoot_kernels::layout::Axes;
use surefoot_kernels::program::View;

use super::splits::{covers, ranges};
use crate::method::{Recorder, Sharding, SlotList};

/// Merging makes no axis longer than this.
const MAX_MERGED: usize = 1024;
/// By default a factor has at most this many times the entries of its weight,
const MAX_ASPECT: usize = 8;
/// unless it is short enough to be cheap anyway, and it is never longer than this.
const DEFAULT_SIDES: RangeInclusive<usize> = 256..=10_000;

/// The options that SOAP, Shampoo and Kron share.
pub(super) struct Policy {
    pub max_precondition_dim: Option<usize>,
    pub block_size: Option<usize>,
    pub merge_dims: bool,
    pub precondition_1d: bool,
    /// Whether an axis that gets no matrix gets a diagonal, rather than nothing.
    pub diagonals: bool,
    /// The lengths into which the first and the last axis are cut, before any blocks. They may be empty.
    pub splits: [Vec<usize>; 2],
}

/// The policy in the options of SOAP, Shampoo or Kron.
macro_rules! policy {
    ($options:ident, diagonals: $diagonals:literal) => {{
        let &Self { max_precondition_dim, block_size, merge_dims, precondition_1d, .. } = $options;
        let mut splits = [Vec::new(), Vec::new()];
        splits[usize::from($options.output_axis != 0)] =
            $options.splits.clone().unwrap_or_default();
        Policy {
            max_precondition_dim,
            block_size,
            merge_dims,
            precondition_1d,
            diagonals: $diagonals,
            splits,
        }
    }};
}
pub(super) use policy;

/// The blocks and factors of one tensor.
#[derive(Clone, Debug)]
pub(super) struct Blocking {
    /// The tensor's axes after merging.
    pub shape: Axes,
    pub stacks: Vec<Stack>,
    /// For each preconditioned axis, its factors in each stack.
    pub axes: Vec<Vec<Factors>>,
    /// The length of a slot of packed factors.
    pub packed_len: usize,
}

/// A grid of blocks of one shape.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    pub cuts: Vec<Cut>,
    /// Its place once the tensor is laid out block after block.
    pub elements: Range<usize>,
}

/// Along one axis, `count` blocks of length `len`, from `start`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub start: usize,
    pub count: usize,
    pub len: usize,
}

/// The factors for one axis of `count` blocks, each of which is `[before, side, after]`.
#[derive(Clone, Debug)]
pub(super) struct Factors {
    pub count: usize,
    pub before: usize,
    pub side: usize,
    pub after: usize,
    pub is_diagonal: bool,
    /// The blocks' place in the tensor.
    pub elements: Range<usize>,
    /// The factors' place in a packed slot.
    pub entries: Range<usize>,
}

impl Policy {
    pub const OPTIONS: &[&str] = &[
        "max_precondition_dim",
        "block_size",
        "merge_dims",
        "precondition_1d",
        "splits",
        "output_axis",
    ];

    pub fn blocking(&self, shape: &[usize]) -> Blocking {
        let has_matrices = shape.len() > 1 || self.precondition_1d;
        let is_split = shape.len() > 1;
        let shape = self.merged(shape);
        let parts = |axis: usize| {
            let ends = self.splits.iter().zip([0, shape.len() - 1]);
            let mut given =
                ends.filter(|&(it, end)| is_split && end == axis && covers(it, shape[axis]));
            given
                .find(|(it, _)| !it.is_empty())
                .map_or(std::slice::from_ref(&shape[axis]), |(it, _)| it)
        };
        let longest = Axes::from_iter(
            (0..shape.len()).map(|axis| parts(axis).iter().fold(0, |a, &b| b.max(a))),
        );
        let gets_matrix =
            |axis: usize| has_matrices && longest[axis] > 1 && self.allows(longest[axis], &longest);

        let mut grids = if shape.contains(&0) { vec![] } else { vec![Vec::new()] };
        for axis in (0..shape.len()).filter(|&axis| shape[axis] > 0) {
            let cuts = cuts(parts(axis), self.block_size.filter(|_| gets_matrix(axis))).into_iter();
            grids = cuts
                .flat_map(|cut| grids.iter().map(move |grid| [grid, &[cut][..]].concat()))
                .collect();
        }
        let mut elements = 0;
        let stacks: Vec<Stack> = grids
            .into_iter()
            .map(|cuts| {
                let len = cuts.iter().map(|cut| cut.count * cut.len).product();
                Stack { cuts, elements: take(&mut elements, len) }
            })
            .collect();

        let mut packed_len = 0;
        let axes = (0..shape.len()).filter(|&axis| self.diagonals || gets_matrix(axis));
        let axes = axes.map(|axis| {
            let factors = |stack: &Stack| stack.factors(axis, !gets_matrix(axis), &mut packed_len);
            stacks.iter().map(factors).collect()
        });
        Blocking { axes: axes.collect(), shape, stacks, packed_len }
    }

    /// Whether an axis of this length, in a tensor of this merged shape, is short enough for a factor.
    fn allows(&self, len: usize, shape: &[usize]) -> bool {
        let (least, most) = DEFAULT_SIDES.into_inner();
        let others = shape.iter().product::<usize>() / len;
        let side = self.block_size.map_or(len, |size| size.min(len));
        // A vector has no other axis to compare with, and gets a factor only on request.
        let is_in_proportion =
            shape.len() == 1 || side <= least.max(others.saturating_mul(MAX_ASPECT));
        self.max_precondition_dim.map_or(len <= most && is_in_proportion, |limit| len <= limit)
    }

    /// Drops axes of length 1. Merging works from the last axis and spares the first, so that a
    /// convolution becomes a matrix if it can, and a matrix never becomes a vector.
    fn merged(&self, shape: &[usize]) -> Axes {
        let mut axes: Axes = shape.iter().copied().filter(|&len| len != 1).collect();
        if axes.is_empty() {
            axes.push(1);
        }
        let limits = [self.max_precondition_dim, self.block_size].into_iter().flatten();
        let most = limits.fold(MAX_MERGED, usize::min);
        for axis in (2..axes.len()).rev() {
            let len = axes[axis - 1] * axes[axis];
            if self.merge_dims && len <= most && (len == 0 || self.allows(len, &axes)) {
                axes[axis - 1] *= axes.remove(axis);
            }
        }
        axes
    }
}

/// Cuts each part of an axis into blocks. Neighbours of one length share a cut.
fn cuts(parts: &[usize], block_size: Option<usize>) -> Vec<Cut> {
    let mut cuts = Vec::<Cut>::new();
    for part in ranges(parts) {
        let size = block_size.map_or(part.len(), |size| size.min(part.len()));
        let whole = Cut { start: part.start, count: part.len() / size, len: size };
        let rest = Cut { start: part.end - part.len() % size, count: 1, len: part.len() % size };
        for cut in [whole, rest].into_iter().filter(|cut| cut.len > 0) {
            match cuts.last_mut().filter(|last| last.len == cut.len) {
                Some(last) => last.count += cut.count,
                None => cuts.push(cut),
            }
        }
    }
    cuts
}

/// The next `len` places. A total that saturates is refused when its slot is allocated.
fn take(used: &mut usize, len: usize) -> Range<usize> {
    let start = std::mem::replace(used, used.saturating_add(len));
    start..*used
}

impl Stack {
    /// The number of blocks.
    pub fn count(&self) -> usize {
        self.cuts.iter().map(|cut| cut.count).product()
    }

    fn factors(&self, axis: usize, is_diagonal: bool, packed_len: &mut usize) -> Factors {
        let [before, after] = [&self.cuts[..axis], &self.cuts[axis + 1..]]
            .map(|cuts| cuts.iter().map(|cut| cut.len).product());
        let (count, side) = (self.count(), self.cuts[axis].len);
        let entries =
            take(packed_len, (count * side).saturating_mul(if is_diagonal { 1 } else { side }));
        Factors {
            count,
            before,
            side,
            after,
            is_diagonal,
            elements: self.elements.clone(),
            entries,
        }
    }
}

impl Factors {
    /// These factors in a packed slot: `[count, side, side]`, or `[count, side, 1]` for diagonals.
    pub fn of(&self, packed: &View) -> View {
        let columns = if self.is_diagonal { 1 } else { self.side };
        packed.narrow(0, self.entries.clone()).reshape(&[self.count, self.side, columns])
    }
}

impl Blocking {
    /// The factors, a stack at a time, in their packed order.
    pub fn factors(&self) -> impl Iterator<Item = &Factors> + Clone {
        self.axes.iter().flatten()
    }

    /// The factors in two packed slots, for a routine that writes the first from the second.
    pub fn pairs(&self, out: &View, input: &View) -> impl Iterator<Item = Matrices> {
        self.factors().map(|factors| Matrices::new(factors.of(out), factors.of(input)))
    }

    /// The arithmetic is SOAP's with a refresh every ten steps. The others' grows in the same way.
    pub fn sharding(&self) -> Sharding {
        let flops = |factors: &Factors| {
            let side = if factors.is_diagonal { 1.0 } else { factors.side as f64 };
            side * (5.0 * factors.elements.len() as f64 + 0.5 * factors.entries.len() as f64)
        };
        let sweeps = 100.0 * self.shape.iter().map(|&len| len as f64).product::<f64>();
        let flops = sweeps + self.factors().map(flops).sum::<f64>();
        Sharding::WholeTensor { flops, needs_weight: false }
    }

    /// Lists slots of packed factors, if there are any factors.
    pub fn list(&self, slots: &mut SlotList<'_>, names: [&'static str; 2]) {
        // Never the weight's own shape, which would allow the slot any layout.
        let shape = &[1, self.packed_len][usize::from(slots.shape.len() != 1)..];
        names
            .into_iter()
            .filter(|_| self.packed_len > 0)
            .for_each(|name| _ = slots.exact(name, shape));
    }

    /// The slots that [`list`](Self::list) listed, if it did.
    pub fn packed(&self, step: &Recorder<'_>, names: [&str; 2]) -> Option<[View; 2]> {
        (self.packed_len > 0).then(|| names.map(|name| step.view(name).reshape(&[self.packed_len])))
    }
}
