//! Plans a batch of block inverses.

use surefoot_kernels::device::{InverseJob, Jobs};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::linalg::pivot_tolerance;

use crate::launch::Grid;
use crate::source::{Source, threads_per_inverse};

/// The largest block that the registers of one thread block hold.
pub(crate) const MAX_SIDE: usize = 128;

pub(crate) fn plan(jobs: &Jobs<'_, InverseJob>) -> Vec<Grid> {
    let mut grids = Vec::new();
    for (&InverseJob { ref out, ref blocks, ref statuses, damping }, call) in jobs.calls() {
        let (dtype, count, n) = (blocks.dtype(), blocks.shape()[0], blocks.shape()[1]);
        let side = n.next_power_of_two().max(4);
        let tolerance =
            if dtype == Dtype::F64 { pivot_tolerance::<f64>(n) } else { pivot_tolerance::<f32>(n) };
        let source = Source::Inverse(dtype, side);
        let thread_blocks = count.div_ceil(source.threads() as usize / threads_per_inverse(side));
        let grid = Grid::of(&mut grids, source).job(thread_blocks);
        grid.words([blocks, out, statuses].map(|view| view.address(call))).words([count, n]);
        grid.real(dtype, damping).real(dtype, tolerance);
    }
    grids
}
