//! Block-diagonal matrices with symmetric positive-definite blocks: the inverse, and the solve.
//!
//! Small blocks run one in each vector lane, and large ones through the blocked Cholesky factor.
//! The side alone chooses, so a block's bits do not depend on what it is batched with.

use std::sync::Mutex;

use super::cholesky::{self, BlockStatus, factor_len, inspect, inverse_len};
use super::interleaved::{self, EXTRA_ROWS};
use super::line::line;
use super::triangular::{Triangle, solve};
use super::view::{MatMut, MatRef};
use super::workspace::Workspace;
use crate::dtype::Dtype;
use crate::float_mode::DefaultFloatMode;
use crate::isa::Isa;
use crate::pool::{self, lock};
use crate::settings::{isa, num_threads};
use crate::vector::{MAX_WIDTH, Real};
use crate::{Result, ensure, error};

/// The largest side of a block that runs in a lane. Past it, a lone block would pay dearly for
/// its empty lanes.
const MAX_INTERLEAVED: usize = 64;
/// The least side of a block whose own products are shared among threads.
const MIN_NESTED: usize = 384;
/// The fewest elements of input that pay for handing a task to another thread.
const MIN_TASK: usize = 1 << 15;

/// Inverts each `n` x `n` block, after adding `damping` to its diagonal. `blocks` holds them one
/// after another, and `out` receives their inverses, which are exactly symmetric, in the same way.
///
/// A block that is singular to working precision, indefinite, not finite or clearly not symmetric
/// is a [`Numerical`](crate::ErrorKind::Numerical) error that gives the index of the first such
/// block. Their places in `out` are unchanged, and every other block is still inverted.
pub fn block_inverse<T: Real>(
    out: &mut [T],
    blocks: &[T],
    n: usize,
    damping: f64,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    Batch::new(blocks, None, n, damping)?.run_or_name_a_fault(out, workspace)
}

/// [`block_inverse`], where a bad block is no error: `report` gets its index and its status.
pub fn block_inverse_with_status<T: Real>(
    out: &mut [T],
    blocks: &[T],
    n: usize,
    damping: f64,
    workspace: &mut Workspace<T>,
    report: impl FnMut(usize, BlockStatus) + Send,
) -> Result<()> {
    let report = Mutex::new(report);
    let report = |index, status| lock(&report)(index, status);
    Batch::new(blocks, None, n, damping)?.run(out, workspace, &report)
}

/// Multiplies `vector` by the inverse of the block-diagonal matrix that [`block_inverse`] takes,
/// without forming that inverse. `vector` and `out` have `n` elements for each block.
///
/// Bad blocks are treated as by `block_inverse`. A vector that is not finite is an error too.
pub fn block_solve<T: Real>(
    out: &mut [T],
    blocks: &[T],
    vector: &[T],
    n: usize,
    damping: f64,
    workspace: &mut Workspace<T>,
) -> Result<()> {
    let batch = Batch::new(blocks, Some(vector), n, damping)?;
    let (count, len) = (batch.count, vector.len());
    ensure!(
        len == count * n,
        InvalidInput,
        "{count} blocks of side {n} cannot take {len} elements"
    );
    if let Some(index) = vector.iter().position(|value| !value.to_double().is_finite()) {
        return Err(error!(Numerical, "the vector is not finite at block {}", index / n));
    }
    batch.run_or_name_a_fault(out, workspace)
}

/// The number of `n` x `n` blocks in `len` elements, which must be whole and not zero.
pub fn count_blocks(len: usize, n: usize) -> Result<usize> {
    ensure!(n > 0, InvalidInput, "the side of a block must be at least 1");
    let size = n.checked_mul(n).ok_or_else(|| error!(InvalidInput, "a side of {n} overflows"))?;
    ensure!(len > 0, InvalidInput, "there are no blocks");
    ensure!(
        len.is_multiple_of(size),
        InvalidInput,
        "{len} elements are not whole {n} x {n} blocks"
    );
    Ok(len / size)
}

pub(crate) fn check_damping(damping: f64, dtype: Dtype) -> Result<()> {
    let valid = (0.0..=dtype.limits().max).contains(&damping);
    ensure!(valid, InvalidOption, "damping must be finite and not negative, got {damping}");
    Ok(())
}

/// The error for `count` bad blocks, of which the `first` has this status.
pub(crate) fn name_faults(count: usize, first: usize, status: BlockStatus) -> Result<()> {
    match count {
        0 => Ok(()),
        1 => Err(error!(Numerical, "block {first} is {status}")),
        _ => Err(error!(Numerical, "block {first} is {status} (the first of {count} bad blocks)")),
    }
}

impl<T: Real> Workspace<T> {
    /// Makes room for [`block_inverse`] or [`block_solve`] of `count` blocks of side `n`, at the
    /// present thread count.
    pub fn reserve_blocks(&mut self, count: usize, n: usize) -> Result<()> {
        self.lend_for_blocks(count, n).map(drop)
    }

    /// A slot of scratch for each thread that will have work.
    fn lend_for_blocks(&mut self, count: usize, n: usize) -> Result<&mut [T]> {
        let threads = num_threads().min(count.div_ceil(task_blocks(n)));
        self.arrays([threads.saturating_mul(slot_len::<T>(n))]).map(|[slots]| slots)
    }
}

fn task_blocks(n: usize) -> usize {
    let blocks = MIN_TASK.div_ceil(n.saturating_mul(n).max(1));
    if n <= MAX_INTERLEAVED { blocks.next_multiple_of(MAX_WIDTH) } else { blocks }
}

fn slot_len<T>(n: usize) -> usize {
    match n {
        ..=MAX_INTERLEAVED => (n + EXTRA_ROWS) * n * line::<T>(),
        _ => factor_len::<T>(n).saturating_add(inverse_len::<T>(n)),
    }
}

/// Hears of each bad block, in any order and from any thread.
type Report<'a> = &'a (dyn Fn(usize, BlockStatus) + Sync);

struct Batch<'a, T> {
    blocks: &'a [T],
    /// The right-hand sides, if this is a solve.
    vector: Option<&'a [T]>,
    count: usize,
    n: usize,
    damping: T,
    isa: Isa,
}

impl<'a, T: Real> Batch<'a, T> {
    fn new(blocks: &'a [T], vector: Option<&'a [T]>, n: usize, damping: f64) -> Result<Self> {
        let count = count_blocks(blocks.len(), n)?;
        check_damping(damping, T::DTYPE)?;
        Ok(Self { blocks, vector, count, n, damping: T::from_double(damping), isa: isa() })
    }

    /// The elements of output for each block.
    fn result_len(&self) -> usize {
        if self.vector.is_some() { self.n } else { self.n * self.n }
    }

    fn block(&self, index: usize) -> MatRef<'a, T> {
        MatRef::of(&self.blocks[index * self.n * self.n..], self.n, self.n, self.n)
    }

    fn run_or_name_a_fault(&self, out: &mut [T], workspace: &mut Workspace<T>) -> Result<()> {
        let faults = Mutex::new((0, usize::MAX, BlockStatus::Done));
        self.run(out, workspace, &|index, status| {
            let (count, first, first_status) = &mut *lock(&faults);
            *count += 1;
            if index < *first {
                (*first, *first_status) = (index, status);
            }
        })?;
        let (count, first, status) = *lock(&faults);
        name_faults(count, first, status)
    }

    fn run(&self, out: &mut [T], workspace: &mut Workspace<T>, report: Report<'_>) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        let (needed, len) = (self.count * self.result_len(), out.len());
        ensure!(len == needed, InvalidInput, "the output must have {needed} elements, not {len}");
        let slots = workspace.lend_for_blocks(self.count, self.n)?;
        let share = precompiled!(share::<T> as fn(&Batch<T>, &mut [T], &mut [T], Report));
        match self.n {
            ..MIN_NESTED => share(self, out, slots, report),
            _ => pool::nest(|| share(self, out, slots, report)),
        }
        Ok(())
    }

    /// Runs the blocks from `first` on, one in each lane.
    fn run_group(&self, first: usize, out: &mut [T], slot: &mut [T], report: Report<'_>) {
        let (n, len, lanes) = (self.n, self.result_len(), interleaved::lanes::<T>(self.isa));
        let (count, last_row) = (out.len() / len, (n + EXTRA_ROWS - 1) * n * lanes);
        let interleave = |target: &mut [T], source: &[T], len| {
            let source = MatRef::of(&source[first * len..], count, len, len);
            MatMut::of(target, len, count, lanes).assign(source.t());
        };
        if count < lanes {
            slot.fill(T::default());
        }
        interleave(slot, self.blocks, n * n);
        if let Some(vector) = self.vector {
            interleave(&mut slot[last_row..], vector, n);
        }
        let solve = self.vector.is_some();
        let ahead = [self.blocks[(first + count) * n * n..].as_ptr(), out.as_ptr()];
        let sound = interleaved::run(self.isa, slot, n, self.damping, solve, ahead);

        let start = if solve { last_row } else { 0 };
        let results = MatRef::of(&slot[start..], len, count, lanes).t();
        if !sound[..count].contains(&false) {
            return MatMut::of(out, count, len, len).assign(results);
        }
        for (lane, out) in out.chunks_exact_mut(len).enumerate() {
            if sound[lane] {
                MatMut::of(out, 1, len, len).assign(results.part(lane..lane + 1, 0..len));
            } else {
                let roots = &mut [T::default(); MAX_INTERLEAVED];
                let fault = inspect(self.block(first + lane), self.damping, roots).err();
                report(first + lane, fault.unwrap_or(BlockStatus::NotPositiveDefinite));
            }
        }
    }

    fn run_large(&self, index: usize, out: &mut [T], slot: &mut [T]) -> Result<(), BlockStatus> {
        let (n, block) = (self.n, self.block(index));
        let (factor, scratch) = slot.split_at_mut(factor_len::<T>(n));
        let l = cholesky::factor(block, self.damping, factor)?;
        let Some(vector) = self.vector else {
            let diagonal = |row| block.get(row, row) + self.damping;
            return cholesky::invert(MatMut::of(out, n, n, n), l, diagonal, scratch);
        };
        let x = &mut scratch[..n];
        x.copy_from_slice(&vector[index * n..][..n]);
        solve(Triangle::Lower, MatMut::of(x, n, 1, 1), l.share());
        solve(Triangle::Upper, MatMut::of(x, n, 1, 1), l.share().t());
        if !x.iter().all(|value| value.to_double().is_finite()) {
            return Err(BlockStatus::NotPositiveDefinite);
        }
        out.copy_from_slice(x);
        Ok(())
    }
}

/// Gives each thread a slot, with which it takes tasks until none are left.
fn share<T: Real>(batch: &Batch<'_, T>, out: &mut [T], slots: &mut [T], report: Report<'_>) {
    let (n, len, lanes) = (batch.n, batch.result_len(), interleaved::lanes::<T>(batch.isa));
    let tasks = out.chunks_mut(task_blocks(n) * len).enumerate();
    pool::for_each_with(slots.chunks_exact_mut(slot_len::<T>(n)), tasks, |slot, (task, out)| {
        let together = if n <= MAX_INTERLEAVED { lanes } else { 1 };
        let firsts = (task * task_blocks(n)..).step_by(together);
        for (first, out) in firsts.zip(out.chunks_mut(together * len)) {
            if n <= MAX_INTERLEAVED {
                batch.run_group(first, out, slot, report);
            } else if let Err(status) = batch.run_large(first, out, slot) {
                report(first, status);
            }
        }
    });
}
