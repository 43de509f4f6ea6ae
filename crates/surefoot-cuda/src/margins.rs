//! Plans a batch of margins: rows, then bands of columns, then the columns' totals.

use surefoot_kernels::device::{Jobs, MarginsJob};
use surefoot_kernels::order::{BAND, ROW_LANES};

use crate::launch::Grid;
use crate::source::{Source, THREADS};

pub(crate) fn plan(jobs: &Jobs<'_, MarginsJob>) -> Vec<Grid> {
    let mut grids = Vec::new();
    for entry in ["row_squares", "band_squares", "column_totals"] {
        for (job, call) in jobs.calls() {
            let &[stack, rows, columns] = job.matrices.shape() else {
                unreachable!("a stack of matrices")
            };
            let (threads, from, to) = match entry {
                "row_squares" => (stack * rows * ROW_LANES, &job.matrices, &job.rows),
                "band_squares" => {
                    (stack * rows.div_ceil(BAND) * columns, &job.matrices, &job.bands)
                }
                _ => (stack * columns, &job.bands, &job.columns),
            };
            let grid = Grid::of(&mut grids, Source::Margins(entry, from.dtype()));
            grid.job(threads.div_ceil(THREADS)).words([
                from.address(call),
                to.address(call),
                stack,
                rows,
                columns,
            ]);
            grid.bits(job.bound.unwrap_or(-1.0).to_bits());
        }
    }
    grids
}
