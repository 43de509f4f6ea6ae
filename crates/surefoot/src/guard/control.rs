//! The guard's verdict, reached on a GPU so that the host need not wait for it.

use std::sync::Arc;

use surefoot_kernels::binned::Terms;
use surefoot_kernels::program::Runner;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, fields, formulas};

use super::{GuardState, Spike};
use crate::{Dtype, Tensor};

/// One number in a GPU's memory, which a step's sweeps read: the clip, or less than 0 to skip.
#[derive(Debug, Default)]
pub(crate) struct Control {
    runner: Runner,
    buffer: Option<Buffer>,
}

impl Control {
    /// Queues the verdict on gradients with these sums of squares of `f32`.
    pub fn judge(&mut self, guard: &GuardState, sums: Tensor<'_>) -> Result<()> {
        let kept = self.buffer.take().filter(|it| Arc::ptr_eq(it.tensor().device(), sums.device()));
        let buffer = kept.map_or_else(|| Buffer::zeros(sums.device(), Dtype::F64, &[]), Ok)?;
        let (options, history) = (guard.options(), guard.counters().history.unwrap_or_default());
        let k = Limit {
            max_norm: options.max_norm.unwrap_or(f64::INFINITY),
            eps: options.eps,
            spike_limit: history.limit(),
            // A negative clip skips.
            usual: if options.spike == Some(Spike::Skip) {
                f64::NEG_INFINITY
            } else {
                history.usual()
            },
        };
        let tensors = [self.buffer.insert(buffer).tensor_mut(), sums.share()];
        let judged = self.runner.run_once(tensors, |program, [control, sums]| {
            let square = program.total(sums, Terms::SingleSquares);
            program.sweep::<Judge>(Dtype::F64, k, Judged { control: control.into(), square });
        });
        judged.map(drop)
    }

    /// Where the latest verdict is.
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }
}

fields! {
    struct Limit { max_norm, eps, spike_limit, usual }
    struct Judged { control: Write, square: Read }
}

formulas! {
    /// It has the bits of [`GuardState::judge`].
    fn Judge<L>(k: Limit<L>, x: Judged<L>) {
        let (one, norm) = (k.eps.lit(1.0), x.square.sqrt());
        let clip = L::select(norm.is_set(), (k.max_norm / (norm + k.eps)).min(one), one);
        let clip = L::select(k.spike_limit.lt(norm), clip.min(k.usual / norm), clip);
        x.control = L::select(norm.le(one.lit(L::LIMITS.max)), clip, -one);
    }
}
