//! A weight that is spread over several processes, of which this one has a box.

use surefoot_kernels::layout::{Axes, Layout};
use surefoot_kernels::noise::Numbering;
use surefoot_kernels::{Result, ensure};

/// What a method needs of a tensor that is spread over processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharding {
    /// Nothing, since each element is updated alone.
    Elementwise,
    /// A few sums over all shards.
    AllReduce,
    /// All of the gradient in one place.
    WholeTensor {
        /// Roughly the arithmetic of a step, for sharing out the work.
        flops: f64,
        /// Whether it needs all of the weight there too.
        needs_weight: bool,
    },
}

impl Sharding {
    /// Whether it cannot work on a shard.
    pub fn needs_whole_tensor(self) -> bool {
        matches!(self, Self::WholeTensor { .. })
    }
}

/// Where a weight lies in the whole tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    /// The whole tensor's shape.
    pub whole: Axes,
    /// The position of its first element along each axis.
    pub offsets: Axes,
    /// Tells the [`Transport`](surefoot_kernels::program::Transport) which processes have the
    /// other shards.
    pub peers: usize,
}

impl Shard {
    /// Refuses a shard of this shape that does not lie in the whole tensor.
    pub(crate) fn check(&self, shape: &[usize]) -> Result<()> {
        let Self { whole, offsets, .. } = self;
        Layout::dense(whole)?;
        let fits = |axis: usize| whole[axis].checked_sub(shape[axis]) >= Some(offsets[axis]);
        ensure!(
            [shape.len(), offsets.len()] == [whole.len(); 2] && (0..shape.len()).all(fits),
            InvalidInput,
            "a shard of shape {shape:?} at {offsets:?} is no part of {whole:?}"
        );
        Ok(())
    }

    /// Lets a shard of this shape draw the whole tensor's random numbers.
    pub fn numbering(&self, shape: &[usize]) -> Numbering {
        let whole = Numbering { first: 0, layout: Layout::dense(&self.whole).expect("checked") };
        self.offsets.iter().zip(shape).enumerate().fold(whole, |outer, (axis, (&start, &len))| {
            let (offset, layout) = outer.layout.narrowed(axis, start..start + len);
            Numbering { first: outer.first + offset, layout }
        })
    }
}
