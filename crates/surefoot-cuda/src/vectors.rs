//! The vector operations of L-BFGS, in the CPU's order of summation.

use surefoot_kernels::Result;
use surefoot_kernels::device::{Extent, SPAN, Vectors, Work};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::order::CHUNK;

use crate::launch::Grid;
use crate::queue::{Command, Queue};
use crate::source::{DOTS_TILE, Source, THREADS};

impl Queue {
    /// Has `plan` leave each chunk's results at an address, and adds them up in order. The results
    /// from `sums` on are maxima.
    unsafe fn reduce(
        &self,
        extent: Extent,
        results: &mut [f64],
        sums: usize,
        plan: impl FnOnce(usize, usize) -> Grid,
    ) -> Result<()> {
        let (chunks, count) = (extent.len.div_ceil(CHUNK), results.len());
        let scratch = self.scratch.reserve(&self.gpu, (chunks + 1) * size_of_val(results))?;
        let (totals, partials) = (scratch.address, scratch.address + size_of_val(results));
        let mut finish = Grid::new(Source::Vectors("add_chunks", extent.dtype));
        finish.job(count.div_ceil(THREADS)).words([partials, totals, chunks, count, sums]);
        // SAFETY: the scratch has room for the partial results and the totals, and the caller
        // vouches for the vectors.
        unsafe {
            let commands = self.ready([plan(chunks, partials), finish].map(Command::Kernel))?;
            self.run(&commands, || self.gpu.download(totals, bytemuck::cast_slice_mut(results)))
        }
    }
}

impl Vectors for Queue {
    unsafe fn pass(&self, extent: Extent, work: &Work, results: &mut [f64]) -> Result<()> {
        let (products, norms) = results.split_at_mut(work.products());
        // SAFETY: as for this function. The stream keeps the launches in order.
        unsafe {
            work.combinations().try_for_each(|(out, terms)| self.combine(extent, out, terms))?;
            if !products.is_empty() {
                self.dots(extent, &work.rows, &work.columns, products)?;
            }
            let mut measured = work.measured.iter().zip(norms.chunks_mut(2));
            measured.try_for_each(|(&vector, norms)| self.norms(extent, vector, norms))
        }
    }
}

impl Queue {
    unsafe fn dots(
        &self,
        extent: Extent,
        rows: &[usize],
        columns: &[usize],
        products: &mut [f64],
    ) -> Result<()> {
        let plan = |chunks, partials| {
            let mut grid = Grid::new(Source::Vectors("dots", extent.dtype));
            grid.job(
                chunks * rows.len().div_ceil(DOTS_TILE.0) * columns.len().div_ceil(DOTS_TILE.1),
            );
            grid.words([extent.len, partials, rows.len(), columns.len()])
                .words(rows.iter().chain(columns).copied());
            grid
        };
        // SAFETY: as for this function.
        unsafe { self.reduce(extent, products, usize::MAX, plan) }
    }

    unsafe fn norms(&self, extent: Extent, vector: usize, norms: &mut [f64]) -> Result<()> {
        let plan = |chunks, partials| {
            let mut grid = Grid::new(Source::Vectors("norms", extent.dtype));
            grid.job(chunks).words([extent.len, partials, vector]);
            grid
        };
        // SAFETY: as for this function.
        unsafe { self.reduce(extent, norms, 1, plan) }
    }

    unsafe fn combine(&self, extent: Extent, out: usize, terms: &[(f64, usize)]) -> Result<()> {
        let mut grid = Grid::new(Source::Vectors("combine", extent.dtype));
        grid.job(extent.len.div_ceil(SPAN)).words([extent.len, out, terms.len()]);
        for &(coefficient, vector) in terms {
            grid.real(Dtype::F64, coefficient).words([vector]);
        }
        // SAFETY: as for this function.
        unsafe { self.run(&self.ready([Command::Kernel(grid)])?, || Ok(())) }
    }
}
