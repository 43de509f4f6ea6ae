//! Plans a batch of block inverses: small ones by a kernel of our own, and large ones by cuSOLVER.

use surefoot_kernels::Result;
use surefoot_kernels::device::{InverseJob, Jobs, Stack};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::linalg::pivot_tolerance;

use crate::launch::Grid;
use crate::linalg::{Matrix, Plan, Planner};
use crate::native::Lapack;
use crate::queue::{Command, Queue};
use crate::source::{Source, threads_per_inverse};

/// The largest block that the registers of one thread block hold.
const MAX_SIDE: usize = 128;

pub(crate) fn plan(queue: &Queue, jobs: &Jobs<'_, InverseJob>) -> Result<Plan> {
    Planner::plan(queue, |planner| {
        let mut grids = Vec::new();
        for (&InverseJob { ref out, ref blocks, ref statuses, damping }, call) in jobs.calls() {
            let (dtype, count, n) = (blocks.dtype(), blocks.shape()[0], blocks.shape()[1]);
            let tolerance = if dtype == Dtype::F64 {
                pivot_tolerance::<f64>(n)
            } else {
                pivot_tolerance::<f32>(n)
            };
            if n > MAX_SIDE {
                let stack = Stack {
                    statuses: Some(statuses.clone()),
                    ..Stack::new(out.clone(), blocks.clone())
                };
                for index in 0..count {
                    invert(
                        planner,
                        &Matrix {
                            parameters: [damping, tolerance],
                            ..Matrix::of(&stack, call, index)
                        },
                    )?;
                }
                continue;
            }
            let side = n.next_power_of_two().max(4);
            let source = Source::Inverse(dtype, side);
            let thread_blocks =
                count.div_ceil(source.threads() as usize / threads_per_inverse(side));
            let grid = Grid::of(&mut grids, source).job(thread_blocks);
            grid.words([blocks, out, statuses].map(|view| view.address(call))).words([count, n]);
            grid.real(dtype, damping).real(dtype, tolerance);
        }
        planner.commands.extend(grids.into_iter().map(Command::Kernel));
        Ok(())
    })
}

fn invert(planner: &mut Planner<'_>, block: &Matrix) -> Result<()> {
    planner.begin("load_block", block);
    planner.decompose(Lapack::Potrf, block)?;
    planner.each_vector("check_pivots", block);
    planner.decompose(Lapack::Potri, block)?;
    planner.each_vector("check_inverse", block);
    planner.each_vector("store_inverse", block);
    Ok(())
}
