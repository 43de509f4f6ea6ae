//! The eigenproblem of a symmetric tridiagonal matrix, by implicit QR sweeps with Wilkinson's shift
//! (Golub and Van Loan, "Matrix Computations", section 8.3).
//!
//! The sweeps run in `f64` and never look at the eigenvectors. So their rotations are recorded in
//! batches, and while one thread records the next batch the others apply this one, each to a narrow
//! strip of the basis that stays in its cache.

use std::ops::Range;

use super::for_each_if;
use super::line::line;
use crate::isa::{Isa, Simd};
use crate::lane::Lane;
use crate::settings::isa;
use crate::vector::{Real, Vector};
use crate::{Result, dispatch, ensure};

/// Sweeps in a batch.
const BATCH: usize = 32;
/// Sweeps allowed for each eigenvalue, on average. Fewer than two are usual.
const PATIENCE: usize = 30;
/// The smallest matrix whose batches are worth sharing among threads.
const PARALLEL_SIDE: usize = 160;

/// The columns in a strip of the basis.
pub(super) const fn strip_width<T>() -> usize {
    2 * line::<T>()
}

pub(super) fn scratch_len(n: usize) -> usize {
    n.saturating_mul(2 * 2 * BATCH)
}

/// Leaves the eigenvalues of a normalized matrix in `diagonal`, and rotates the rows of the basis
/// into the matching eigenvectors. `strips` holds that basis one strip after another.
pub(super) fn diagonalize<T: Real>(
    diagonal: &mut [f64],
    off_diagonal: &mut [f64],
    strips: &mut [T],
    scratch: &mut [T],
) -> Result<()> {
    enum Task<'a, 'b, 'c, T> {
        Record(&'a mut Sweeper<'b>, &'a mut Batch<'c, T>),
        Apply(&'a mut [T]),
    }

    let (isa, n) = (isa(), diagonal.len());
    let mut sweeper = Sweeper { diagonal, off_diagonal, last: n - 1, epsilon: T::LIMITS.epsilon };
    let halves: [_; 2] = scratch.split_at_mut(scratch.len() / 2).into();
    let [mut ready, mut coming] = halves.map(Batch::new);
    let mut sweeps = 0;
    ready.record(&mut sweeper);
    while ready.count > 0 {
        sweeps += ready.count;
        ensure!(sweeps <= PATIENCE * n, Numerical, "the eigenvalues did not converge");
        let mut record = Some(Task::Record(&mut sweeper, &mut coming));
        let mut strips = strips.chunks_exact_mut(n * strip_width::<T>()).map(Task::Apply);
        let tasks = (0..strips.len() + 1).map(move |_| record.take().or_else(|| strips.next()));
        for_each_if(n >= PARALLEL_SIDE, tasks, |task| match task.expect("counted") {
            Task::Record(sweeper, batch) => batch.record(sweeper),
            Task::Apply(strip) => ready.apply(isa, strip),
        });
        std::mem::swap(&mut ready, &mut coming);
    }
    Ok(())
}

struct Sweeper<'a> {
    diagonal: &'a mut [f64],
    off_diagonal: &'a mut [f64],
    /// The elements after this one are eigenvalues.
    last: usize,
    epsilon: f64,
}

impl Sweeper<'_> {
    fn splits_after(&self, index: usize) -> bool {
        let neighbours = self.diagonal[index].abs() + self.diagonal[index + 1].abs();
        4.0 * self.off_diagonal[index].abs() <= (self.epsilon * neighbours).max(f64::EPSILON)
    }

    /// The off-diagonal elements of the last block that has not converged, if there is one.
    fn next_block(&mut self) -> Option<Range<usize>> {
        self.last = (0..self.last).rfind(|&index| !self.splits_after(index)).map_or(0, |at| at + 1);
        let split = (0..self.last).rfind(|&index| self.splits_after(index));
        if let Some(index) = split {
            self.off_diagonal[index] = 0.0;
        }
        (self.last > 0).then(|| split.map_or(0, |index| index + 1)..self.last)
    }

    /// Chases a bulge down the block, and writes the cosine and sine of each rotation.
    fn sweep<T: Real>(&mut self, block: Range<usize>, rotations: &mut [[T; 2]]) {
        let d = &mut self.diagonal[block.start..=block.end];
        let e = &mut self.off_diagonal[block];
        let last = e.len();
        let (gap, coupling) = (0.5 * (d[last - 1] - d[last]), e[last - 1] * e[last - 1]);
        let shift = d[last] - coupling / (gap + (gap * gap + coupling).sqrt().copysign(gap));

        let (mut x, mut bulge) = (d[0] - shift, e[0]);
        for (k, rotation) in rotations[..last].iter_mut().enumerate() {
            let squares = x * x + bulge * bulge;
            let length = squares.sqrt();
            // Subnormal squares would not give a true rotation, and so small a bulge is nothing.
            let (cos, sin) =
                if squares < f64::MIN_POSITIVE { (1.0, 0.0) } else { (x / length, bulge / length) };
            *rotation = [T::from_double(cos), T::from_double(sin)];
            if k > 0 {
                e[k - 1] = length;
            }
            let turn = (d[k + 1] - d[k]) * sin + 2.0 * e[k] * cos;
            d[k] += sin * turn;
            d[k + 1] -= sin * turn;
            x = cos * turn - e[k];
            if k + 1 < last {
                bulge = sin * e[k + 1];
                e[k + 1] *= cos;
            }
        }
        e[last - 1] = x;
    }
}

/// Sweeps that are still to be applied to the basis.
struct Batch<'a, T> {
    blocks: [Range<usize>; BATCH],
    count: usize,
    rotations: &'a mut [[T; 2]],
}

impl<'a, T: Real> Batch<'a, T> {
    fn new(scratch: &'a mut [T]) -> Self {
        Self { blocks: [const { 0..0 }; BATCH], count: 0, rotations: scratch.as_chunks_mut().0 }
    }

    fn record(&mut self, sweeper: &mut Sweeper<'_>) {
        let mut used = 0;
        self.count = 0;
        while self.count < BATCH
            && let Some(block) = sweeper.next_block()
        {
            sweeper.sweep(block.clone(), &mut self.rotations[used..]);
            used += block.len();
            self.blocks[self.count] = block;
            self.count += 1;
        }
    }

    #[inline(never)]
    fn apply(&self, isa: Isa, strip: &mut [T]) {
        let mut rotations = &*self.rotations;
        dispatch!(isa, simd => {
            for block in &self.blocks[..self.count] {
                let sweep = rotations.split_off(..block.len()).expect("recorded");
                rotate(simd, &mut strip[block.start * strip_width::<T>()..], sweep);
            }
        });
    }
}

/// Rotates rows 0 and 1, then 1 and 2, and so on. The row that two rotations share stays in
/// registers between them.
#[inline(always)]
fn rotate<T: Real, S: Simd>(simd: S, strip: &mut [T], rotations: &[[T; 2]]) {
    let width = Vector::<T, S>::WIDTH;
    let (mut upper, below) = strip.split_at_mut(strip_width::<T>());
    let mut carried = [Vector::splat(simd, T::default()); 8];
    let carried = &mut carried[..strip_width::<T>() / width];
    for (part, carried) in carried.iter_mut().enumerate() {
        *carried = Vector::load(simd, &upper[part * width..]);
    }
    for (lower, &[cos, sin]) in below.chunks_exact_mut(strip_width::<T>()).zip(rotations) {
        let (cos, sin) = (Vector::splat(simd, cos), Vector::splat(simd, sin));
        for (part, carried) in carried.iter_mut().enumerate() {
            let next = Vector::load(simd, &lower[part * width..]);
            cos.mul_add(*carried, sin * next).store(&mut upper[part * width..]);
            *carried = (-sin).mul_add(*carried, cos * next);
        }
        upper = lower;
    }
    for (part, carried) in carried.iter().enumerate() {
        carried.store(&mut upper[part * width..]);
    }
}
