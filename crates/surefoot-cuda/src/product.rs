//! Matrix products, by cuBLAS.

use std::iter::repeat;

use surefoot_kernels::device::{Jobs, ProductJob};
use surefoot_kernels::view::View;
use surefoot_kernels::{Result, error};

use crate::launch::Grid;
use crate::native::{Gemm, Matrices};
use crate::queue::Command;
use crate::source::Source;

/// The side of the square that a block of `mirror.cu` moves.
const MIRROR_TILE: usize = 32;

pub(crate) fn plan(jobs: &Jobs<'_, ProductJob>, tf32: bool) -> Result<Vec<Command>> {
    let mut gemms = Vec::<Gemm>::new();
    for (job, (index, call)) in
        jobs.iter().flat_map(|(job, calls)| repeat(job).zip(calls.enumerate()))
    {
        let next = gemm(job, call, tf32)?;
        // A stack may round differently, so it must not depend on where the caller's tensors lie.
        let is_in_scratch = [&job.out, &job.left, &job.right].iter().all(|it| it.is_scratch());
        match gemms
            .last_mut()
            .filter(|_| is_in_scratch && index > 0)
            .and_then(|last| Some((extended(last, &next)?, last)))
        {
            Some((both, last)) => *last = both,
            None => gemms.push(next),
        }
    }
    let mirrors = plan_mirrors(jobs).into_iter().map(Command::Kernel);
    Ok(gemms.into_iter().map(Command::Gemm).chain(mirrors).collect())
}

/// One stack with a further matrix, if that comes at the stack's spacing. The calls of a program
/// have their scratch so, and thus tensors of one shape share a product.
fn extended(stack: &Gemm, next: &Gemm) -> Option<Gemm> {
    let mut both = Gemm { stack: stack.stack.checked_add(1)?, ..*next };
    for (own, &first) in both.operands.iter_mut().zip(&stack.operands) {
        let distance = (own.address.checked_sub(first.address)? / first.dtype.size()) as i64;
        let stride = if stack.stack == 1 { distance } else { first.stride };
        let is_alike = Matrices { address: first.address, stride: first.stride, ..*own } == first;
        (is_alike && distance == stride * i64::from(stack.stack)).then_some(())?;
        *own = Matrices { stride, ..first };
    }
    let is_alike = Gemm { stack: stack.stack, operands: stack.operands, ..*next } == *stack;
    (is_alike && next.stack == 1).then_some(both)
}

/// cuBLAS writes column-major results. A row-major one is the transpose of such, so for it the
/// operands swap places and are read transposed.
fn gemm(job: &ProductJob, call: &[usize], tf32: bool) -> Result<Gemm> {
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
            dtype: view.dtype(),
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
        tf32,
        stack: small(stack)?,
        sizes: [small(m)?, small(n)?, small(k)?],
        alpha: job.form.alpha,
        beta: job.form.beta,
        operands: [describe(&a)?, describe(&b)?, describe(&c)?],
    })
}

fn is_column_major(view: &View) -> bool {
    let (shape, strides) = (view.shape(), view.layout().strides());
    (shape[1] == 1 || strides[1] == 1) && (shape[2] == 1 || strides[2] >= shape[1])
}

pub(crate) fn small(size: usize) -> Result<i32> {
    size.try_into().map_err(|_| error!(Unsupported, "cuBLAS cannot take a dimension of {size}"))
}

/// cuBLAS computes both triangles, which may round differently. The lower one is made to count.
fn plan_mirrors(jobs: &Jobs<'_, ProductJob>) -> Vec<Grid> {
    let mut grids = Vec::new();
    for (ProductJob { out, .. }, call) in jobs.calls().filter(|(job, _)| job.form.symmetric) {
        let (stack, side) = (out.shape()[0], out.shape()[1]);
        let grid = Grid::of(&mut grids, Source::Mirror(out.dtype()))
            .job(stack * side.div_ceil(MIRROR_TILE).pow(2));
        grid.words([out.address(call), side]).words(out.layout().strides().iter().copied());
    }
    grids
}
