//! A weight that is spread over several processes, of which this one has a box.

use surefoot_kernels::device::Numbering;
use surefoot_kernels::layout::{Axes, Layout};
use surefoot_kernels::program::{Operand, View};
use surefoot_kernels::{Result, ensure};

use super::{SlotSpecs, Task};
use crate::GradStats;
use crate::method::{Reach, Step};

/// Where a weight lies in the whole tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    /// The whole tensor's shape.
    pub whole: Axes,
    /// The position of its first element along each axis.
    pub offsets: Axes,
    /// Tells [`Collective::sum`] which processes have the other shards.
    pub peers: usize,
}

/// How a step reaches the other processes of a job. Each must make the same calls.
pub trait Collective {
    /// Called once this process has found its input good, and before any write. It returns the
    /// statistics of the whole job's gradients, or an error if another process has refused.
    fn agree(&mut self) -> Result<GradStats>;

    /// Called for a step that is to be applied, once this process has got its scratch or failed to.
    /// No tensor has been read yet, so this is also the time to fill any that is being gathered.
    fn ready(&mut self, is_ready: bool) -> Result<()>;

    /// Replaces numbers with their sums over `peers`, counting each shard once.
    fn sum(&mut self, peers: usize, numbers: &mut [f64]) -> Result<()>;
}

impl Shard {
    /// Turns the whole tensor's slots into those of a shard of this shape.
    pub fn localize(specs: &mut SlotSpecs, shape: &[usize]) {
        specs.iter_mut().filter(|spec| !spec.replicated).for_each(|spec| spec.shape = shape.into());
    }

    pub(super) fn check(&self, task: &Task<'_>) -> Result<()> {
        let (Self { whole, offsets, .. }, shape) = (self, task.weight.shape());
        Layout::dense(whole)?;
        let fits = |axis: usize| whole[axis].checked_sub(shape[axis]) >= Some(offsets[axis]);
        ensure!(
            [shape.len(), offsets.len()] == [whole.len(); 2] && (0..shape.len()).all(fits),
            InvalidInput,
            "a shard of shape {shape:?} at {offsets:?} is no part of {whole:?}"
        );
        ensure!(
            !matches!(task.algorithm.reach(whole), Reach::Whole { .. }),
            Unsupported,
            "{} needs the whole tensor, but has only a shard",
            task.algorithm.name()
        );
        Ok(())
    }

    /// Lets a shard of this shape draw the whole tensor's random numbers.
    pub(super) fn numbering(&self, shape: &[usize]) -> Numbering {
        let whole = Numbering { first: 0, layout: Layout::dense(&self.whole).expect("checked") };
        self.offsets.iter().zip(shape).enumerate().fold(whole, |outer, (axis, (&start, &len))| {
            let (offset, layout) = outer.layout.narrowed(axis, start..start + len);
            Numbering { first: outer.first + offset, layout }
        })
    }
}

/// What a method whose reach is [`Reach::Sums`] is written with. Without shards they do nothing.
impl Step<'_> {
    /// The shape of the whole tensor.
    pub fn whole_shape(&self) -> &[usize] {
        self.shard.map_or(self.weight.shape(), |shard| &shard.whole)
    }

    /// This shard's part of a view that broadcasts to the whole tensor.
    pub fn part(&self, view: &View) -> View {
        let Some(Shard { whole, offsets, .. }) = self.shard else { return view.clone() };
        let spanned = (0..view.shape().len()).filter(|&axis| view.shape()[axis] == whole[axis]);
        spanned.fold(view.clone(), |part, axis| {
            part.narrow(axis, offsets[axis]..offsets[axis] + self.weight.shape()[axis])
        })
    }

    /// Adds up numbers that each shard has found for itself.
    pub fn totals<const N: usize>(&mut self, numbers: [View; N]) -> [View; N] {
        self.sum_parts(numbers.map(|number| (Some(number), Axes::new())))
    }

    /// The sums of squares of each row and each column of the whole gradient, not scaled.
    pub fn gradient_margins(&mut self) -> [View; 2] {
        let grad = self.grad.as_ref().expect("a step has a gradient");
        let (rows, columns) =
            (!grad.is_empty()).then(|| self.program.gradient_margins(grad)).unzip();
        let summed_along = |from_end: usize| {
            let mut shape = Axes::from(self.whole_shape());
            shape[self.whole_shape().len() - from_end] = 1;
            shape
        };
        self.sum_parts([(rows, summed_along(1)), (columns, summed_along(2))])
    }

    /// Takes this shard's [`part`](Self::part) of each sum, if it has one, with the sum's shape.
    fn sum_parts<const N: usize>(&mut self, parts: [(Option<View>, Axes); N]) -> [View; N] {
        let Some(&Shard { peers, .. }) = self.shard else {
            return parts.map(|(part, _)| part.expect("a whole tensor has elements"));
        };
        let len = |shape: &Axes| shape.iter().product::<usize>();
        let packed = self.program.output(&[parts.iter().map(|(_, shape)| len(shape)).sum()]);
        self.program.copy(&packed, Operand::Absent);
        let mut end = 0;
        let sums = parts.map(|(part, shape)| {
            end += len(&shape);
            let sum = packed.narrow(0, end - len(&shape)..end).reshape(&shape);
            if let Some(part) = part {
                self.program.copy(self.part(&sum), part);
            }
            sum
        });
        self.program.sum_over_shards(&packed, peers);
        sums
    }
}
