//! Products and decompositions in `f32`, beside faer. Arguments keep the rows that contain them.

use std::hint::black_box;

use faer::{Accum, Par, Side};
use surefoot::Result;
use surefoot::linalg::{self, MatMut, MatRef, Workspace};
use surefoot_bench::{heading, medians, row};
use surefoot_kernels::settings::num_threads;
use surefoot_kernels::testing::uniform;

fn main() -> Result<()> {
    faer::set_global_parallelism(Par::rayon(num_threads()));
    heading("Linear algebra");
    product([768, 768, 768], Transposed::Neither, Some(0.95))?;
    product([768, 3072, 768], Transposed::Neither, Some(0.95))?;
    product([1, 2048, 2048], Transposed::Neither, Some(1.0))?;
    product([2048, 2048, 1], Transposed::Neither, Some(1.0))?;
    product([16, 2048, 2048], Transposed::Right, None)?;
    product([2048, 128, 512], Transposed::Right, None)?;
    product([2048, 512, 128], Transposed::Neither, None)?;
    product([128, 2048, 128], Transposed::Left, None)?;
    product([64, 32, 64], Transposed::Right, None)?;
    product([64, 64, 32], Transposed::Neither, None)?;
    product([64, 64, 32], Transposed::Left, None)?;
    symmetric_product(768, 768)?;
    symmetric_product(768, 3072)?;
    for (n, targets) in [(768, [Some(0.7), Some(0.5)]), (384, [None; 2]), (128, [None; 2])] {
        decompositions(n, targets)?;
    }
    for (count, n) in [(16_384, 8), (4096, 32), (256, 128), (8, 768)] {
        block_inverse(count, n)?;
    }
    Ok(())
}

/// Times one row, unless the arguments leave it out. Quick work is repeated within a turn.
fn compare(
    work: &str,
    flops: usize,
    mut ours: impl FnMut() -> Result<()>,
    (peer, mut theirs): (&str, impl FnMut()),
    target: Option<f64>,
) -> Result<()> {
    let mut filters = std::env::args().skip(1).peekable();
    if filters.peek().is_some() && !filters.any(|filter| work.contains(&filter)) {
        return Ok(());
    }
    ours()?;
    let repeats = (200_000_000 / flops).max(1);
    let mut ours = || (0..repeats).for_each(|_| ours().expect("it has just worked"));
    let mut theirs = || (0..repeats).for_each(|_| theirs());
    let [ours, theirs] = medians(11, [&mut ours, &mut theirs]).map(|time| time / repeats as f64);
    row(work, ours, peer, theirs, target);
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Transposed {
    Neither,
    Left,
    Right,
}

/// One matrix, as each library sees it.
fn views(
    data: &[f32],
    [rows, cols]: [usize; 2],
    transposed: bool,
) -> Result<(MatRef<'_, f32>, faer::MatRef<'_, f32>)> {
    Ok(if transposed {
        (
            MatRef::new(data, cols, rows)?.t(),
            faer::MatRef::from_column_major_slice(data, rows, cols),
        )
    } else {
        (MatRef::new(data, rows, cols)?, faer::MatRef::from_row_major_slice(data, rows, cols))
    })
}

fn product([m, k, n]: [usize; 3], transposed: Transposed, target: Option<f64>) -> Result<()> {
    let (a, b) = (uniform(1, m * k), uniform(2, k * n));
    let (a, peer_a) = views(&a, [m, k], transposed == Transposed::Left)?;
    let (b, peer_b) = views(&b, [k, n], transposed == Transposed::Right)?;
    let (mut c, mut peer_c) = (vec![0.0; m * n], faer::Mat::zeros(n, m));
    let note = ["", ", A transposed", ", B transposed"][transposed as usize];
    let threads = if m * k * n < 1 << 20 { Par::Seq } else { faer::get_global_parallelism() };
    // faer stores by columns, so it is given the transposed product, which has the same layout.
    let (left, right) = (peer_b.transpose(), peer_a.transpose());
    let peer =
        || faer::linalg::matmul::matmul(&mut peer_c, Accum::Replace, left, right, 1.0, threads);
    let ours = || linalg::matmul(MatMut::new(&mut c, m, n)?, 1.0, a, b, 0.0);
    compare(&format!("Product, {m} x {k} x {n}{note}"), 2 * m * k * n, ours, ("faer", peer), target)
}

fn symmetric_product(n: usize, k: usize) -> Result<()> {
    let x = uniform::<f32>(3, n * k);
    let (x, mut half, mut whole) = (MatRef::new(&x, n, k)?, vec![0.0; n * n], vec![0.0; n * n]);
    let mut whole = MatMut::new(&mut whole, n, n)?;
    let peer = || linalg::matmul(whole.reborrow(), 1.0, x, x.t(), 0.0).expect("shapes that fit");
    let ours = || linalg::symmetric_matmul(MatMut::new(&mut half, n, n)?, 1.0, x, x.t(), 0.0);
    let work = format!("Symmetric product, {n} x {k} x {n}");
    compare(&work, n * n * k, ours, ("the whole product", peer), None)
}

/// Gram matrices of twice as many random columns as rows, one after another.
fn covariances(count: usize, n: usize) -> Result<Vec<f32>> {
    let mut blocks = vec![0.0; count * n * n];
    for (seed, block) in (0..).zip(blocks.chunks_mut(n * n)) {
        let x = uniform(seed, 2 * n * n);
        let x = MatRef::new(&x, n, 2 * n)?;
        linalg::symmetric_matmul(MatMut::new(block, n, n)?, 1.0 / n as f32, x, x.t(), 0.0)?;
    }
    Ok(blocks)
}

fn decompositions(n: usize, [qr_target, eigh_target]: [Option<f64>; 2]) -> Result<()> {
    let (a, mut workspace) = (covariances(1, n)?, Workspace::new());
    let (a, peer_a) = views(&a, [n, n], false)?;
    let (peer_a, flops) = (peer_a.to_owned(), 20 * n * n * n);
    let [mut first, mut second] = [(); 2].map(|()| vec![0.0; n * n]);
    let (mut first, mut values) = (MatMut::new(&mut first, n, n)?, vec![0.0; n]);

    let ours =
        || linalg::qr(first.reborrow(), Some(MatMut::new(&mut second, n, n)?), a, &mut workspace);
    let peer = || drop(black_box(peer_a.qr().compute_thin_Q()));
    compare(&format!("QR with Q formed, n = {n}"), flops, ours, ("faer", peer), qr_target)?;

    let ours = || linalg::eigh(&mut values, first.reborrow(), a, &mut workspace);
    let peer = || drop(black_box(peer_a.self_adjoint_eigen(Side::Lower)));
    compare(&format!("Eigendecomposition, n = {n}"), flops, ours, ("faer", peer), eigh_target)?;

    let ours = || linalg::cholesky(first.reborrow(), a, &mut workspace);
    let peer = || drop(black_box(peer_a.llt(Side::Lower)));
    compare(&format!("Cholesky, n = {n}"), flops, ours, ("faer", peer), None)
}

fn block_inverse(count: usize, n: usize) -> Result<()> {
    use faer::linalg::solvers::DenseSolveCore;
    use rayon::prelude::*;

    let (blocks, mut workspace) = (covariances(count, n)?, Workspace::new());
    let mut out = vec![0.0; blocks.len()];
    let ours = || linalg::block_inverse(&mut out, &blocks, n, 0.0, &mut workspace);
    let invert = |block| {
        let factor = faer::MatRef::from_column_major_slice(block, n, n).llt(Side::Lower);
        black_box(factor.expect("positive definite").inverse());
    };
    // The threads are spent across blocks, as ours are.
    let peer = || {
        faer::set_global_parallelism(Par::Seq);
        blocks.par_chunks(n * n).for_each(invert);
        faer::set_global_parallelism(Par::rayon(num_threads()));
    };
    let work = format!("Block inverse, {count} of {n} x {n}");
    compare(&work, usize::MAX, ours, ("faer", peer), None)
}
