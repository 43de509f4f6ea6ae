//! Sees a weight as a stack of matrices: one axis against all the others.

use surefoot_kernels::error;
use surefoot_kernels::layout::Axes;

use super::prelude::*;

/// A weight's shape as `[stack, before, outputs, after]`.
pub(super) struct Unfolding {
    shape: Axes,
    stack: usize,
    before: usize,
    /// The length of the output axis.
    pub outputs: usize,
    after: usize,
}

impl Unfolding {
    /// `None` if fewer than two axes follow the `stack_axes` leading ones. `output_axis` counts
    /// among those that follow, from the end if it is negative.
    pub fn new(shape: &[usize], stack_axes: usize, output_axis: isize) -> Result<Option<Self>> {
        let Some((stack, axes @ [_, _, ..])) = shape.split_at_checked(stack_axes) else {
            return Ok(None);
        };
        let axis = usize::try_from(output_axis).ok().or(axes.len().checked_add_signed(output_axis));
        let axis = axis.filter(|&axis| axis < axes.len()).ok_or_else(|| {
            error!(InvalidOption, "output_axis is {output_axis}, but its axes are {axes:?}")
        })?;
        let [stack, before, after] =
            [stack, &axes[..axis], &axes[axis + 1..]].map(|axes| axes.iter().product());
        Ok(Some(Self { shape: shape.into(), stack, before, outputs: axes[axis], after }))
    }

    /// The number of elements for each output.
    pub fn inputs(&self) -> usize {
        self.before * self.after
    }

    /// The arithmetic is that of five Newton-Schulz iterations, and a QR's grows in much the same way.
    pub fn sharding(&self, needs_weight: bool) -> Sharding {
        let [short, long] =
            [usize::min, usize::max].map(|pick| pick(self.outputs, self.inputs()) as f64);
        let flops = self.stack as f64 * short * short * (6.0 * long + 14.0 * short);
        Sharding::WholeTensor { flops, needs_weight }
    }

    /// The number of matrices.
    pub fn stack(&self) -> usize {
        self.stack
    }

    /// The axis of the stack of matrices that holds the outputs. They are transposed where that saves
    /// reordering the weight.
    pub fn axis_of_outputs(&self) -> usize {
        if self.after == 1 { 2 } else { 1 }
    }

    /// The shape of the stack of matrices.
    pub fn matrices(&self) -> [usize; 3] {
        let mut shape = [self.stack, self.inputs(), self.inputs()];
        shape[self.axis_of_outputs()] = self.outputs;
        shape
    }

    /// Row-major scratch for the matrices.
    pub fn scratch(&self, program: &mut Program, dtype: Dtype) -> View {
        program.scratch(dtype, &self.matrices())
    }

    /// Matrices from [`scratch`](Self::scratch), under the weight's shape.
    pub fn as_weight(&self, matrices: &View) -> View {
        let &Self { stack, before, outputs, after, .. } = self;
        let ordered = match after {
            1 => matrices.clone(),
            _ => matrices.reshape(&[stack, outputs, before, after]).permute(&[0, 2, 1, 3]),
        };
        ordered.reshape(&self.shape)
    }
}
