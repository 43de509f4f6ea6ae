//! Plans a batch of sweeps: one launch for each kind of operands, and one to finish the sums.

use surefoot_kernels::blocks::Blocks;
use surefoot_kernels::device::{Jobs, Rows, SumPlace, SweepJob, TotalJob};
use surefoot_kernels::layout::Layout;
use surefoot_kernels::view::Operand;

use crate::launch::Grid;
use crate::signature::{Access, Signature};
use crate::source::Source;

pub(crate) fn plan(jobs: &Jobs<'_, SweepJob>) -> Vec<Grid> {
    let (mut grids, mut merges) = (Vec::new(), Grid::new(Source::MergeChunks));
    for (job, call) in jobs.calls() {
        if job.len > 0 {
            let signature = Signature::of(job, call);
            let (width, is_numbered) = (signature.width, signature.numbered);
            let grid = Grid::of(&mut grids, Source::Sweep(signature)).job(job.chunks());
            write_record(grid, job, call, width, is_numbered);
        }
        for SumPlace { terms, partials, result } in
            job.sums(call).filter(|_| job.partials.is_some())
        {
            merges.job(1).words([partials, job.chunks(), result, terms as usize]);
        }
    }
    grids.push(merges);
    grids
}

pub(crate) fn plan_totals(jobs: &Jobs<'_, TotalJob>) -> Vec<Grid> {
    let mut grid = Grid::new(Source::MergeChunks);
    for (TotalJob { sums, terms, total }, call) in jobs.calls() {
        let count = sums.len() / total.len();
        grid.job(1).words([sums.address(call), count, total.address(call), *terms as usize]);
    }
    vec![grid]
}

/// In the order in which `sweep.cu` reads it.
fn write_record(grid: &mut Grid, job: &SweepJob, call: &[usize], width: usize, is_numbered: bool) {
    let write_layout = |grid: &mut Grid, layout: &Layout| {
        grid.words([layout.shape().len()]).words(layout.axes().rev().flat_map(<[usize; 2]>::from));
    };
    grid.words([job.len]);
    for &value in [job.scale.unscale, job.scale.clip].iter().chain(&job.coefficients) {
        grid.real(job.kernel.precision, value);
    }
    grid.words(
        [&job.control, &job.nonfinite].map(|it| it.as_ref().map_or(0, |it| it.address(call))),
    );
    if let Some(numbering) = &job.numbering {
        write_layout(grid.words([numbering.first]), &numbering.layout);
    } else if is_numbered {
        write_layout(grid.words([0]), &Layout::dense(&[job.len]).expect("the job is this long"));
    }
    if let Some(blocks) = job.blocks {
        // Rows that end where their blocks do count as one, which spares each warp a division.
        grid.words([if blocks.are_ragged(job.len) { blocks.row } else { job.len }]);
    }
    let mut partials = job.sums(call).map(|sum| sum.partials);
    for (role, operand) in &job.operands {
        match operand {
            Operand::Absent => {}
            Operand::Sum(_) => _ = grid.words(partials.next()),
            Operand::Noise(key) => _ = grid.bits(key.multiplier().into()),
            Operand::Array(array) => {
                for (index, plane) in array.planes().enumerate() {
                    grid.words([plane.address(call)]);
                    if let Access::Strided | Access::Listed =
                        Access::of(plane, (job, *role), call, width)
                    {
                        write_layout(grid, plane.layout());
                    }
                    if let Some(Rows { numbers, len, count }) = job.rows_for(*role) {
                        let scales = job.blocks.filter(|_| index == 1 && array.codec.has_blocks());
                        grid.words([
                            numbers.address(call),
                            scales.map_or(*len, Blocks::per_row),
                            *count,
                        ]);
                    }
                }
                grid.bits(array.key.multiplier().into());
            }
        }
    }
}
