//! Matrix products, by cuBLAS.

use surefoot_kernels::device::{Jobs, ProductJob};
use surefoot_kernels::view::View;
use surefoot_kernels::{Result, error};

use crate::gpu::{Gemm, Matrices};
use crate::launch::Grid;
use crate::source::Source;

/// The side of the square that a block of `mirror.cu` moves.
const MIRROR_TILE: usize = 32;

/// cuBLAS writes column-major results. A row-major one is the transpose of such, so for it the
/// operands swap places and are read transposed.
pub(crate) fn gemm(job: &ProductJob, call: &[usize], tf32: bool) -> Result<Gemm> {
    let (c, a, b) = match is_column_major(&job.out) {
        true => (job.out.clone(), job.left.clone(), job.right.clone()),
        false => (job.out.t(), job.right.t(), job.left.t()),
    };
    let describe = |view: &View| {
        let transposed = !is_column_major(view);
        let stored = if transposed { view.t() } else { view.clone() };
        let (shape, strides) = (stored.shape(), stored.layout().strides());
        // A lone column's stride means nothing, but cuBLAS checks it.
        let leading = if shape[2] == 1 { shape[1] } else { strides[2] };
        Ok(Matrices {
            address: view.address(call),
            transposed,
            leading: small(leading)?,
            stride: strides[0] as i64,
        })
    };
    let (&[stack, m, n], k) = (c.shape(), a.shape()[2]) else {
        unreachable!("a stack of matrices")
    };
    Ok(Gemm {
        dtype: c.dtype(),
        tf32,
        stack: small(stack)?,
        sizes: [small(m)?, small(n)?, small(k)?],
        alpha: job.form.alpha,
        beta: job.form.beta,
        a: describe(&a)?,
        b: describe(&b)?,
        c: describe(&c)?,
    })
}

fn is_column_major(view: &View) -> bool {
    let (shape, strides) = (view.shape(), view.layout().strides());
    (shape[1] == 1 || strides[1] == 1) && (shape[2] == 1 || strides[2] >= shape[1])
}

fn small(size: usize) -> Result<i32> {
    size.try_into().map_err(|_| error!(Unsupported, "cuBLAS cannot take a dimension of {size}"))
}

/// cuBLAS computes both triangles, which may round differently. The lower one is made to count.
pub(crate) fn plan_mirrors(jobs: &Jobs<'_, ProductJob>) -> Vec<Grid> {
    let mut grids = Vec::new();
    for (ProductJob { out, .. }, call) in jobs.calls().filter(|(job, _)| job.form.symmetric) {
        let (stack, side) = (out.shape()[0], out.shape()[1]);
        let grid = Grid::of(&mut grids, Source::Mirror(out.dtype()))
            .job(stack * side.div_ceil(MIRROR_TILE).pow(2));
        grid.words([out.address(call), side]).words(out.layout().strides().iter().copied());
    }
    grids
}
