//! The matrix product, C = alpha A B + beta C.
//!
//! ```text
//! s = 0;  for k in order: s = fma(a[i][k], b[k][j], s)
//! c[i][j] = alpha * s                        if beta = 0
//!           fma(alpha, s, beta * c[i][j])    otherwise
//! ```
//!
//! The blocking is that of Goto and van de Geijn, "Anatomy of high-performance matrix
//! multiplication" (2008), with two departures. A sum is carried from one stretch of k to the next
//! instead of being added to C in parts, so block sizes change no bit. And a task packs its own
//! operands, so threads never wait for each other.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::marker::PhantomData;
use std::ops::Range;

use crate::pool;

use super::copy::{ROWS_AHEAD, copy_raw, mirror};
use super::line::line;
use super::thin;
use super::tile::{Strip, TILE_ROWS, tile_cols};
use super::view::{MatMut, MatRef, Raw, pieces};
use crate::float_mode::DefaultFloatMode;
use crate::isa::Isa;
use crate::settings::{isa, num_threads};
use crate::vector::Real;
use crate::{Result, ensure};

/// The longest stretch of the inner dimension: a strip of A stays in the first-level cache.
const MAX_DEPTH: usize = 384;
/// Rows that can be read side by side without losing the hardware's prefetcher.
const STREAMS: usize = 16;
/// The size of a packed block of B. It is read in order, so it may spill from the second-level
/// cache. That costs less than narrower blocks, for each of which A is gathered again.
const B_BYTES: usize = 576 << 10;
/// The most rows in a task, which bounds its running sums.
const MAX_ROWS: usize = 128 * TILE_ROWS;
/// Rows of A that are packed together: whole tiles, and whole cache lines.
const A_ROWS: usize = 16 * TILE_ROWS;
/// The fewest multiply-adds that pay for handing a task to another thread.
const MIN_TASK: usize = 1 << 21;
/// The fewest that pay for packing again, only so that a fast thread can relieve a slow one.
const MIN_SPARE_TASK: usize = 1 << 25;
/// Tasks for each thread, in work that is large enough.
const TASKS_PER_THREAD: usize = 4;

/// Computes `c = alpha * a * b + beta * c`. With `beta` zero, `c` is not read.
///
/// Each output is one chain of fused multiply-adds over the inner dimension, in order, scaled at
/// the end: by `alpha * sum`, or else `fma(alpha, sum, beta * c)`. It is an error if the shapes do not fit.
pub fn matmul<T: Real>(
    c: MatMut<'_, T>,
    alpha: T,
    a: MatRef<'_, T>,
    b: MatRef<'_, T>,
    beta: T,
) -> Result<()> {
    check_shapes(c.raw, a.raw, b.raw)?;
    multiply(Outputs::All, c, alpha, a, b, beta);
    Ok(())
}

/// [`matmul`] in about half the time, for a product that the caller knows to be symmetric, such as
/// `x` times `x.t()`, or two symmetric matrices that commute.
///
/// The lower triangle gets the bits that `matmul` would give it, and the upper becomes its mirror
/// image without being read.
pub fn symmetric_matmul<T: Real>(
    c: MatMut<'_, T>,
    alpha: T,
    a: MatRef<'_, T>,
    b: MatRef<'_, T>,
    beta: T,
) -> Result<()> {
    ensure!(c.rows() == c.cols(), InvalidInput, "a symmetric product cannot be {}", c.raw);
    check_shapes(c.raw, a.raw, b.raw)?;
    multiply(Outputs::Mirrored, c, alpha, a, b, beta);
    Ok(())
}

fn check_shapes<T>(c: Raw<T>, a: Raw<T>, b: Raw<T>) -> Result<()> {
    ensure!(a.cols == b.rows, InvalidInput, "cannot multiply a {a} matrix by a {b} one");
    ensure!(
        (c.rows, c.cols) == (a.rows, b.cols),
        InvalidInput,
        "the product of a {a} and a {b} matrix does not fit a {c} one"
    );
    Ok(())
}

/// Which elements of a product are computed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outputs {
    All,
    /// Those on and below the diagonal of a square.
    Lower,
    /// The same, which are then copied above the diagonal.
    Mirrored,
}

/// A product whose shapes are known to fit.
pub(super) fn multiply<T: Real>(
    outputs: Outputs,
    c: MatMut<'_, T>,
    alpha: T,
    a: MatRef<'_, T>,
    b: MatRef<'_, T>,
    beta: T,
) {
    multiply_all(&mut [Product::new(outputs, c, alpha, a, b, beta)]);
}

/// Operands whose shapes fit.
pub(crate) struct Product<'a, T> {
    outputs: Outputs,
    c: Raw<T>,
    alpha: T,
    a: Raw<T>,
    b: Raw<T>,
    beta: T,
    isa: Isa,
    borrow: PhantomData<MatMut<'a, T>>,
}

impl<'a, T: Real> Product<'a, T> {
    pub(crate) fn new(
        outputs: Outputs,
        c: MatMut<'a, T>,
        alpha: T,
        a: MatRef<'a, T>,
        b: MatRef<'a, T>,
        beta: T,
    ) -> Self {
        let (c, a, b) = (c.raw, a.raw, b.raw);
        assert!(check_shapes(c, a, b).is_ok() && (outputs == Outputs::All || c.rows == c.cols));
        // Tiles are stored by rows. The transposed product has the same bits.
        let is_column = thin::suits(b.t(), a.t());
        let by_columns = c.rows > 1 && c.col_stride != 1 && c.row_stride == 1;
        let by_columns = outputs == Outputs::All && (by_columns || is_column);
        let (c, a, b) = if by_columns { (c.t(), b.t(), a.t()) } else { (c, a, b) };
        Self { outputs, c, alpha, a, b, beta, isa: isa(), borrow: PhantomData }
    }

    /// About its time, in multiply-adds.
    fn work(&self) -> usize {
        (self.c.rows * self.c.cols).saturating_mul(self.a.cols.max(16))
    }
}

/// Shares several products among the threads as one list of tasks, so that no thread waits for
/// another until the last of them.
pub(crate) fn multiply_all<T: Real>(products: &mut [Product<'_, T>]) {
    let _mode = DefaultFloatMode::enter();
    precompiled!(run::<T> as fn(&mut [Product<'_, T>]))(products);
}

fn run<T: Real>(products: &mut [Product<'_, T>]) {
    // The largest first, so that the threads finish together.
    products.sort_unstable_by_key(|product| Reverse(product.work()));
    let total = products.iter().map(Product::work).fold(0, usize::saturating_add);
    let grain = total / (TASKS_PER_THREAD * num_threads());
    let products = products.iter().filter(|product| product.work() > 0);
    let plans = products.map(|product| (product, BlockSizes::new(product, grain)));
    let tasks = plans.flat_map(|(product, sizes)| {
        sizes
            .blocks(product.outputs, [product.c.rows, product.c.cols])
            .map(move |block| (product, sizes, block))
    });
    // SAFETY: the products' outputs are exclusive views, and the blocks of each are disjoint.
    let compute = |(product, sizes, [rows, cols]): (&Product<'_, T>, BlockSizes, [_; 2])| unsafe {
        product.compute(&sizes, rows, cols)
    };
    if total < MIN_TASK / 4 {
        return tasks.for_each(compute);
    }
    pool::share(tasks.clone().take(num_threads()).count(), tasks, |own| own.for_each(compute));
}

/// The sizes of a task's block of outputs, of a stretch of the inner dimension, and of a panel.
#[derive(Clone, Copy)]
struct BlockSizes {
    rows: usize,
    cols: usize,
    depth: usize,
    panel: usize,
}

impl BlockSizes {
    /// Cuts a product into tasks with about `grain` of its work, as far as that pays.
    fn new<T: Real>(product: &Product<'_, T>, grain: usize) -> Self {
        let (Raw { rows, cols, .. }, inner) = (product.c, product.a.cols.max(1));
        let panel = tile_cols::<T>(product.isa);
        // One strip uses each element of B once, so all that matters is to read B in order.
        let streamed = rows <= TILE_ROWS && product.b.col_stride == 1 && cols > 4 * panel;
        let depth = inner.div_ceil(inner.div_ceil(if streamed { STREAMS } else { MAX_DEPTH }));
        let max_cols = B_BYTES / size_of::<T>() / depth.max(64) / panel * panel;
        let (mut row_blocks, mut col_blocks) = (rows.div_ceil(MAX_ROWS), cols.div_ceil(max_cols));

        let [threads, tasks] =
            [MIN_TASK, MIN_SPARE_TASK].map(|least| product.work() / grain.max(least));
        let threads = threads.clamp(1, num_threads());
        if product.outputs != Outputs::All && threads > 1 {
            // A long column and a short one make an even share.
            col_blocks = col_blocks.next_multiple_of(2 * threads).min(cols.div_ceil(panel));
        }
        // A few tasks must come out even. Many balance themselves.
        let is_uneven = |count| count % threads != 0 && count < 8 * threads;
        while (threads > 1 && row_blocks * col_blocks < tasks) || is_uneven(row_blocks * col_blocks)
        {
            if rows / row_blocks > 2 * (cols / col_blocks) || cols / col_blocks < 2 * panel {
                row_blocks += 1;
            } else {
                col_blocks += 1;
            }
        }
        Self {
            rows: rows.div_ceil(row_blocks).next_multiple_of(TILE_ROWS),
            cols: cols.div_ceil(col_blocks).next_multiple_of(panel),
            depth,
            panel,
        }
    }

    /// The rows and columns of each task. From left to right, which hands out the long columns of a
    /// triangle first.
    fn blocks(
        self,
        outputs: Outputs,
        size: [usize; 2],
    ) -> impl Iterator<Item = [Range<usize>; 2]> + Clone {
        pieces(0..size[1], self.cols).flat_map(move |cols| {
            let top = if outputs == Outputs::All { 0 } else { cols.start };
            pieces(top..size[0], self.rows).map(move |rows| [rows, cols.clone()])
        })
    }
}

impl<T: Real> Product<'_, T> {
    /// # Safety
    /// No other thread touches this block of `c` or, if it is mirrored, its image.
    unsafe fn compute(&self, sizes: &BlockSizes, rows: Range<usize>, cols: Range<usize>) {
        let (inner, b) = (self.a.cols, self.b.part(0..self.a.cols, cols.clone()));
        if thin::suits(self.a, b) {
            // SAFETY: the caller's promise.
            return unsafe { self.compute_row(self.c.part(rows, cols), b) };
        }
        let padded_cols = cols.len().next_multiple_of(sizes.panel);
        let carried = if inner > sizes.depth { sizes.rows * padded_cols } else { 0 };
        let lens = [sizes.depth * A_ROWS, sizes.depth * padded_cols, carried];
        with_scratch(lens, |[a_scratch, b_scratch, sums]: [*mut T; 3]| {
            // An empty inner dimension still gets its one stretch, which scales C.
            for start in (0..inner.max(1)).step_by(sizes.depth) {
                let stretch = start..inner.min(start + sizes.depth);
                let b = self.b.part(stretch.clone(), cols.clone());
                // SAFETY: the scratch holds `sizes.depth` rows of whole panels.
                let (b, b_panel_stride) = unsafe { self.panels(sizes, b, rows.len(), b_scratch) };
                for group in pieces(rows.clone(), A_ROWS) {
                    let mut a = self.a.part(group.clone(), stretch.clone());
                    // Far-apart columns would evict each other from the cache between tiles.
                    if a.col_stride > A_ROWS && cols.len() > sizes.panel {
                        let packed = Raw::row_major(a_scratch, a.cols, a.rows, A_ROWS).t();
                        // SAFETY: the scratch holds `sizes.depth` columns of `A_ROWS`.
                        unsafe { copy_raw(self.isa, packed.t(), a.t()) };
                        a = packed;
                    }
                    for strip in pieces(group.clone(), TILE_ROWS) {
                        let (end, reach) = match self.outputs {
                            Outputs::All => (cols.end, isize::MAX),
                            _ => (cols.end.min(strip.end), (strip.start - cols.start) as isize),
                        };
                        let strip = Strip {
                            a: a.part(
                                strip.start - group.start..strip.end - group.start,
                                0..a.cols,
                            ),
                            b: b.start,
                            b_row_stride: b.row_stride,
                            b_panel_stride,
                            c: self.c.part(strip.clone(), cols.start..end),
                            reach,
                            sums: sums.wrapping_add((strip.start - rows.start) * padded_cols),
                            first: start == 0,
                            last: stretch.end == inner,
                            alpha: self.alpha,
                            beta: self.beta,
                        };
                        // SAFETY: the strip is within the caller's block, and has its own sums.
                        unsafe { strip.run(self.isa) };
                    }
                }
            }
        });
        if self.outputs == Outputs::Mirrored {
            // SAFETY: the caller's promise.
            unsafe { mirror(self.isa, self.c, rows, cols) };
        }
    }

    /// # Safety
    /// As for [`compute`](Self::compute), for part of a single row and its columns of B.
    unsafe fn compute_row(&self, c: Raw<T>, b: Raw<T>) {
        // SAFETY: the scratch holds the sums, and the caller vouches for `c`.
        with_scratch([2 * c.cols, 0, 0], |[sums, ..]: [*mut T; 3]| unsafe {
            thin::row_times(self.isa, sums, self.a, b);
            for col in 0..c.cols {
                let (target, sum) = (c.at(0, col), *sums.add(col));
                *target = match self.beta == T::default() {
                    true => self.alpha * sum,
                    false => T::fused(self.alpha, sum, self.beta * *target),
                };
            }
        });
    }

    /// Lays out a block of B as panels for `rows` rows of outputs. Returns the first panel and the
    /// distance between panels.
    ///
    /// # Safety
    /// `scratch` has room for the block, with its columns rounded up to whole panels.
    unsafe fn panels(
        &self,
        sizes: &BlockSizes,
        b: Raw<T>,
        rows: usize,
        scratch: *mut T,
    ) -> (Raw<T>, usize) {
        let barely_reused = rows <= TILE_ROWS;
        let small = b.rows.saturating_mul(b.row_stride) <= (16 << 10) / size_of::<T>();
        let narrow = b.row_stride <= 2 * line::<T>();
        // A tile reads a whole panel or half of one.
        let ragged = !b.cols.is_multiple_of(sizes.panel / 2);
        if b.col_stride == 1 && !ragged && (barely_reused || small || narrow) {
            return (b, sizes.panel);
        }
        let len = b.rows * sizes.panel;
        // SAFETY: each panel's `len` elements are within the scratch.
        unsafe {
            if ragged {
                // Sums over the padding are dropped, but stale subnormals there would slow them.
                scratch.add(b.cols / sizes.panel * len).write_bytes(0, len);
            }
            // Where B is stored by rows, a few at a time, so that it is read nearly in order.
            let batch = if b.col_stride == 1 { ROWS_AHEAD } else { MAX_DEPTH };
            for rows in pieces(0..b.rows, batch) {
                for (index, cols) in pieces(0..b.cols, sizes.panel).enumerate() {
                    let start = scratch.add(index * len + rows.start * sizes.panel);
                    let target = Raw::row_major(start, rows.len(), cols.len(), sizes.panel);
                    copy_raw(self.isa, target, b.part(rows.clone(), cols));
                }
            }
        }
        (Raw::row_major(scratch, b.rows, sizes.panel, sizes.panel), len)
    }
}

/// Lends this thread's scratch as three aligned arrays. [`BlockSizes`] keeps it to three megabytes.
///
/// `work` must not call the pool, where a waiting thread may take up another product.
fn with_scratch<T>(lens: [usize; 3], work: impl FnOnce([*mut T; 3])) {
    #[derive(Clone, Copy)]
    #[repr(C, align(64))]
    struct Line([u8; 64]);
    thread_local!(static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });

    let [a, b, sums] = lens.map(|len| (len * size_of::<T>()).div_ceil(size_of::<Line>()));
    SCRATCH.with_borrow_mut(|lines| {
        if lines.len() < a + b + sums {
            *lines = vec![Line([0; 64]); a + b + sums];
        }
        let start = lines.as_mut_ptr();
        work([0, a, a + b].map(|offset| start.wrapping_add(offset).cast()));
    });
}
