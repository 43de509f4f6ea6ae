//! Plans a batch of sweeps: one launch for each kind of operands, and one to finish the sums.

use surefoot_kernels::device::{Jobs, Rows, SumPlace, SweepJob};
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
            let width = signature.width;
            write_record(
                Grid::of(&mut grids, Source::Sweep(signature)).job(job.chunks()),
                job,
                call,
                width,
            );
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

/// In the order in which `sweep.cu` reads it.
fn write_record(grid: &mut Grid, job: &SweepJob, call: &[usize], width: usize) {
    let write_layout = |grid: &mut Grid, layout: &Layout| {
        grid.words([layout.shape().len()]).words(layout.axes().rev().flat_map(<[usize; 2]>::from));
    };
    grid.words([job.len]);
    for &value in [job.scale.unscale, job.scale.clip].iter().chain(&job.coefficients) {
        grid.real(job.kernel.precision, value);
    }
    grid.words([job.nonfinite.as_ref().map_or(0, |flag| flag.address(call))]);
    if let Some(numbering) = &job.numbering {
        write_layout(grid.words([numbering.first]), &numbering.layout);
    }
    let mut partials = job.sums(call).map(|sum| sum.partials);
    for (role, operand) in &job.operands {
        match operand {
            Operand::Absent => {}
            Operand::Sum(_) => _ = grid.words(partials.next()),
            Operand::Noise(key) => _ = grid.bits(key.multiplier().into()),
            Operand::Array(array) => {
                for plane in array.planes() {
                    grid.words([plane.address(call)]);
                    let rows = job.rows_for(*role);
                    if let Access::Strided | Access::Listed = Access::of(plane, rows, call, width) {
                        write_layout(grid, plane.layout());
                    }
                    if let Some(Rows { numbers, len, count }) = rows {
                        grid.words([numbers.address(call), *len, *count]);
                    }
                }
                grid.bits(array.key.multiplier().into());
            }
        }
    }
}
