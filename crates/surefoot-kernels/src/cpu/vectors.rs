//! [`Vectors`] on the host.
//!
//! Work goes span by span. What is used again, the columns or the running sums, stays in the first
//! cache as `f64` while the long vectors stream past it one at a time.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::{Cpu, pointer};
use crate::dtype::Dtype;
use crate::isa::{Simd, prefetch};
use crate::lane::Lane;
use crate::order::CHUNK;
use crate::vector::{Real, Vector};
use crate::vectors::{Extent, Norms, SPAN, SPAN_LANES, Vectors};
use crate::{Result, dispatch, error, pool, settings};

/// Columns per pass over the rows. Their lanes fill twelve of AVX2's sixteen registers.
const COLUMNS: usize = 3;
/// Bytes that one prefetch brings.
const CACHE_LINE: usize = 64;
/// Spans that are being fetched at any time.
const LOOKAHEAD: usize = 8;
/// A task reads about this many elements, so that it is worth waking a thread for.
const TASK_READS: usize = 1 << 18;

impl Vectors for Cpu {
    unsafe fn dots(
        &self,
        Extent { dtype, len }: Extent,
        rows: &[usize],
        columns: &[usize],
        products: &mut [f64],
    ) -> Result<()> {
        let kernel = if dtype == Dtype::F32 { chunk_dots::<f32> } else { chunk_dots::<f64> };
        let chunk = |range, totals: &mut [f64]| {
            // SAFETY: the chunk lies within the vectors, for which the caller vouches.
            TILES.with_borrow_mut(|tiles| unsafe { kernel(rows, columns, range, tiles, totals) });
        };
        reduce(len, rows.len() + columns.len(), products, &chunk, |totals, chunk| {
            totals.iter_mut().zip(chunk).for_each(|(total, part)| *total += part);
        })
    }

    unsafe fn norms(&self, Extent { dtype, len }: Extent, vector: usize) -> Result<Norms> {
        let kernel = if dtype == Dtype::F32 { chunk_norms::<f32> } else { chunk_norms::<f64> };
        // SAFETY: the chunk lies within the vector, for which the caller vouches.
        let chunk = |range, totals: &mut [f64]| unsafe { kernel(vector, range, totals) };
        let mut totals = [0.0; 2];
        reduce(len, 1, &mut totals, &chunk, |totals, chunk| {
            totals[0] += chunk[0];
            totals[1] = totals[1].max(chunk[1]);
        })?;
        Ok(Norms { sum: totals[0], max: totals[1] })
    }

    unsafe fn combine(
        &self,
        Extent { dtype, len }: Extent,
        out: usize,
        terms: &[(f64, usize)],
    ) -> Result<()> {
        let kernel = if dtype == Dtype::F32 { combine::<f32> } else { combine::<f64> };
        let tasks = pieces(0..len, chunks_per_task(terms.len() + 1) * CHUNK);
        pool::for_each(tasks, |range| {
            // SAFETY: the tasks are disjoint parts of the vectors, for which the caller vouches.
            TILES.with_borrow_mut(|[sums, ..]| unsafe { kernel(out, terms, range, sums) });
        });
        Ok(())
    }
}

fn chunks_per_task(vectors: usize) -> usize {
    TASK_READS.div_ceil(vectors * CHUNK)
}

#[inline(always)]
fn pieces(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Has `chunk` add each chunk into zeroed totals of its own, and then merges those in order.
fn reduce(
    len: usize,
    vectors: usize,
    totals: &mut [f64],
    chunk: &(dyn Fn(Range<usize>, &mut [f64]) + Sync),
    merge: fn(&mut [f64], &[f64]),
) -> Result<()> {
    thread_local!(static PARTIALS: Cell<Vec<f64>> = const { Cell::new(Vec::new()) });

    totals.fill(0.0);
    if len <= CHUNK {
        chunk(0..len, totals);
        return Ok(());
    }
    let (width, chunks) = (totals.len(), chunks_per_task(vectors));
    let count = len.div_ceil(CHUNK).saturating_mul(width);
    let mut partials = PARTIALS.take();
    partials.clear();
    partials
        .try_reserve(count)
        .map_err(|_| error!(OutOfMemory, "cannot allocate {count} partial sums"))?;
    partials.resize(count, 0.0);

    let tasks = pieces(0..len, chunks * CHUNK).zip(partials.chunks_mut(chunks * width));
    pool::for_each(tasks, |(task, partials)| {
        pieces(task, CHUNK).zip(partials.chunks_mut(width)).for_each(|(range, p)| chunk(range, p));
    });
    partials.chunks(width).for_each(|partial| merge(totals, partial));
    PARTIALS.set(partials);
    Ok(())
}

/// # Safety
/// The vector at `address` must hold these elements, unchanged for `'a`.
#[inline(always)]
unsafe fn elements<'a, T>(address: usize, range: &Range<usize>) -> &'a [T] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts(pointer::<T>(address).add(range.start), range.len()) }
}

/// One element for each lane.
type Group = [f64; SPAN_LANES];

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Tile([Group; SPAN / SPAN_LANES]);

thread_local! {
    /// Not on the stack, since zeroing them for every call would be most of a short vector's cost.
    static TILES: RefCell<[Tile; COLUMNS]> =
        const { RefCell::new([Tile([[0.0; SPAN_LANES]; SPAN / SPAN_LANES]); COLUMNS]) };
}

/// Fetches the next few spans that will be used, a part of each, while one is worked on.
///
/// A span is too short for the hardware to see it coming, and a core that reads one stream at a time
/// gets about three quarters of the bandwidth that it gets from several.
struct Lookahead<T>([*const T; LOOKAHEAD]);

impl<T> Lookahead<T> {
    /// For the turn of vector `index` in `span`, when every span goes through `count` vectors.
    #[inline(always)]
    fn new(
        address: impl Fn(usize) -> usize,
        (mut index, count): (usize, usize),
        span: &Range<usize>,
    ) -> Self {
        let (mut parts, mut start) = ([std::ptr::null(); LOOKAHEAD], span.start);
        // The nearest span lacks only its last part, and the farthest gets its first.
        for (part, first) in parts.iter_mut().enumerate().rev() {
            (index, start) = if index + 1 < count { (index + 1, start) } else { (0, start + SPAN) };
            *first = pointer::<T>(address(index)).wrapping_add(start + part * (SPAN / LOOKAHEAD));
        }
        Self(parts)
    }

    /// Call this for every group of the span.
    #[inline(always)]
    fn fetch(&self, group: usize) {
        let first = self.0[group % LOOKAHEAD].wrapping_add(group / LOOKAHEAD * SPAN_LANES);
        for line in (0..SPAN_LANES).step_by(CACHE_LINE / size_of::<T>()) {
            prefetch(first.wrapping_add(line));
        }
    }
}

/// Hands `visit` each group of a span with its number, widened, and the last padded with zeros.
#[inline(always)]
fn stream<T: Real>(span: &[T], ahead: &Lookahead<T>, mut visit: impl FnMut(usize, &Group)) {
    let (groups, tail) = span.as_chunks::<SPAN_LANES>();
    for (index, group) in groups.iter().enumerate().take(SPAN / SPAN_LANES) {
        ahead.fetch(index);
        visit(index, &widen(group));
    }
    if !tail.is_empty() {
        visit(groups.len(), &widen(tail));
    }
}

#[inline(always)]
fn widen<T: Real>(elements: &[T]) -> Group {
    let mut group = [0.0; SPAN_LANES];
    for (wide, element) in group.iter_mut().zip(elements) {
        *wide = element.to_f64();
    }
    group
}

#[inline(always)]
fn narrow<T: Real>(group: &Group, elements: &mut [T]) {
    for (element, &wide) in elements.iter_mut().zip(group) {
        *element = T::from_f64(wide);
    }
}

/// A [`Group`] in registers. Wider instruction sets leave some of the array unused.
#[derive(Clone, Copy)]
struct Lanes<S: Simd>([Vector<f64, S>; SPAN_LANES / 2]);

impl<S: Simd> Lanes<S> {
    const WIDTH: usize = Vector::<f64, S>::WIDTH;
    const USED: usize = SPAN_LANES / Self::WIDTH;

    #[inline(always)]
    fn splat(simd: S, value: f64) -> Self {
        Self([Vector::splat(simd, value); SPAN_LANES / 2])
    }

    #[inline(always)]
    fn load(simd: S, group: &Group) -> Self {
        let mut lanes = Self::splat(simd, 0.0);
        for index in 0..Self::USED {
            lanes.0[index] = Vector::load(simd, &group[index * Self::WIDTH..]);
        }
        lanes
    }

    #[inline(always)]
    fn store(self) -> Group {
        let mut group = [0.0; SPAN_LANES];
        for index in 0..Self::USED {
            self.0[index].store(&mut group[index * Self::WIDTH..]);
        }
        group
    }

    #[inline(always)]
    fn add_product(&mut self, left: Self, right: Self) {
        for index in 0..Self::USED {
            self.0[index] = left.0[index].mul_add(right.0[index], self.0[index]);
        }
    }

    #[inline(always)]
    fn total(self) -> f64 {
        let mut lanes = self.store();
        for half in [8, 4, 2, 1] {
            for index in 0..half {
                lanes[index] += lanes[index + half];
            }
        }
        lanes[0]
    }
}

/// # Safety
/// Every row and column must hold the elements of `chunk`.
unsafe fn chunk_dots<T: Real>(
    rows: &[usize],
    columns: &[usize],
    chunk: Range<usize>,
    tiles: &mut [Tile; COLUMNS],
    totals: &mut [f64],
) {
    dispatch!(settings::isa(), simd => for span in pieces(chunk, SPAN) {
        for (pass, some) in columns.chunks(COLUMNS).enumerate() {
            let vectors = some.len() + rows.len();
            let address = |turn: usize| *some.get(turn).unwrap_or_else(|| &rows[turn - some.len()]);
            for (turn, (tile, &column)) in tiles.iter_mut().zip(some).enumerate() {
                // SAFETY: the span is part of the chunk.
                let column = unsafe { elements::<T>(column, &span) };
                let ahead = &Lookahead::new(address, (turn, vectors), &span);
                stream(column, ahead, #[inline(always)] |index, group| tile.0[index] = *group);
            }
            for (index, &row) in rows.iter().enumerate() {
                // SAFETY: the span is part of the chunk.
                let row = unsafe { elements::<T>(row, &span) };
                let ahead = &Lookahead::new(address, (some.len() + index, vectors), &span);
                let totals = &mut totals[index * columns.len() + pass * COLUMNS..];
                match some.len() {
                    1 => span_dots::<_, _, 1>(simd, row, ahead, tiles, totals),
                    2 => span_dots::<_, _, 2>(simd, row, ahead, tiles, totals),
                    _ => span_dots::<_, _, COLUMNS>(simd, row, ahead, tiles, totals),
                }
            }
        }
    })
}

#[inline(always)]
fn span_dots<T: Real, S: Simd, const COUNT: usize>(
    simd: S,
    row: &[T],
    ahead: &Lookahead<T>,
    columns: &[Tile; COLUMNS],
    totals: &mut [f64],
) {
    let mut sums = [Lanes::splat(simd, 0.0); COUNT];
    stream(
        row,
        ahead,
        #[inline(always)]
        |index, group| {
            for (sum, column) in sums.iter_mut().zip(columns) {
                sum.add_product(Lanes::load(simd, group), Lanes::load(simd, &column.0[index]));
            }
        },
    );
    for (total, sum) in totals[..COUNT].iter_mut().zip(sums) {
        *total += sum.total();
    }
}

/// # Safety
/// The vector must hold the elements of `chunk`.
unsafe fn chunk_norms<T: Real>(vector: usize, chunk: Range<usize>, totals: &mut [f64]) {
    dispatch!(settings::isa(), simd => {
        let mut largest = Lanes::splat(simd, 0.0);
        for span in pieces(chunk, SPAN) {
            let ahead = &Lookahead::new(|_| vector, (0, 1), &span);
            // SAFETY: the span is part of the chunk.
            let span = unsafe { elements::<T>(vector, &span) };
            let mut sum = Lanes::splat(simd, 0.0);
            stream(span, ahead, #[inline(always)] |_, group| {
                let lanes = sum.0.iter_mut().zip(&mut largest.0);
                for ((sum, largest), element) in lanes.zip(Lanes::load(simd, group).0) {
                    *sum = *sum + element.abs();
                    *largest = largest.max_of_magnitudes(element.abs());
                }
            });
            totals[0] += sum.total();
        }
        totals[1] = largest.store().into_iter().fold(0.0, f64::max);
    })
}

/// # Safety
/// Every vector must hold the elements of `range`, and nothing else may use those of `out`.
unsafe fn combine<T: Real>(
    out: usize,
    terms: &[(f64, usize)],
    range: Range<usize>,
    sums: &mut Tile,
) {
    let address = |turn: usize| terms.get(turn).map_or(out, |&(_, vector)| vector);
    let vectors = terms.len() + 1;
    dispatch!(settings::isa(), simd => for span in pieces(range, SPAN) {
        sums.0[..span.len().div_ceil(SPAN_LANES)].fill([-0.0; SPAN_LANES]);
        for (index, &(coefficient, vector)) in terms.iter().enumerate() {
            // SAFETY: the span is part of the range.
            let vector = unsafe { elements::<T>(vector, &span) };
            let ahead = &Lookahead::new(address, (index, vectors), &span);
            stream(vector, ahead, #[inline(always)] |index, group| {
                let mut sum = Lanes::load(simd, &sums.0[index]);
                sum.add_product(Lanes::splat(simd, coefficient), Lanes::load(simd, group));
                sums.0[index] = sum.store();
            });
        }
        // SAFETY: the span is part of the range, which is this call's alone.
        let out = unsafe {
            std::slice::from_raw_parts_mut(pointer::<T>(out).add(span.start), span.len())
        };
        let ahead = Lookahead::<T>::new(address, (terms.len(), vectors), &span);
        let (groups, tail) = out.as_chunks_mut::<SPAN_LANES>();
        for (index, (group, sums)) in groups.iter_mut().zip(&sums.0).enumerate() {
            ahead.fetch(index);
            narrow(sums, group);
        }
        if !tail.is_empty() {
            narrow(&sums.0[groups.len()], tail);
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Tensor;
    use crate::testing::{same_on_every_path, uniform};
    use crate::vectors::Space;

    /// The documented order, one element at a time.
    fn ordered_sum(len: usize, take: impl Fn(usize, f64) -> f64) -> f64 {
        let span_total = |span: Range<usize>| {
            let mut lanes = vec![0.0; SPAN_LANES];
            span.for_each(|i| lanes[i % SPAN_LANES] = take(i, lanes[i % SPAN_LANES]));
            while lanes.len() > 1 {
                let upper = lanes.split_off(lanes.len() / 2);
                lanes.iter_mut().zip(upper).for_each(|(lane, other)| *lane += other);
            }
            lanes[0]
        };
        pieces(0..len, CHUNK).map(|chunk| pieces(chunk, SPAN).map(span_total).sum::<f64>()).sum()
    }

    fn follows_the_contract<T: Real>(len: usize) {
        let data: Vec<Vec<T>> = (0..5).map(|seed| uniform(seed, len)).collect();
        let tensors = || data.iter().map(|vector| Tensor::from_slice(&[len], vector).unwrap());
        let at = |vector: usize, index: usize| data[vector][index].to_f64();
        let coefficients = [0.3, -1.7, 1e-3, 4.0, -0.9];

        let (products, norms, combined) = same_on_every_path("vectors", || {
            let mut space = Space::of(&tensors().next().unwrap()).unwrap();
            let mut out = space.zeros().unwrap();
            space.combine(out.tensor_mut(), coefficients.into_iter().zip(tensors())).unwrap();
            let out: Vec<f64> = out.as_slice::<T>().unwrap().iter().map(|x| x.to_f64()).collect();
            let products =
                [4, 5].map(|count| space.dots(tensors(), tensors().take(count)).unwrap().to_vec());
            (products, space.norms(tensors().next().unwrap()).unwrap(), out)
        });

        for (count, products) in [4, 5].into_iter().zip(products) {
            for (index, product) in products.into_iter().enumerate() {
                let (row, column) = (index / count, index % count);
                let expected = ordered_sum(len, |i, lane| at(row, i).mul_add(at(column, i), lane));
                assert_eq!(product, expected, "{len} elements, row {row}, column {column}");
            }
        }
        assert_eq!(norms.sum, ordered_sum(len, |i, lane| lane + at(0, i).abs()));
        assert_eq!(norms.max, (0..len).map(|i| at(0, i).abs()).fold(0.0, f64::max));
        for (i, element) in combined.into_iter().enumerate() {
            let sum = (0..5).fold(0.0, |sum, term| coefficients[term].mul_add(at(term, i), sum));
            assert_eq!(element, T::from_f64(sum).to_f64());
        }
    }

    #[test]
    fn every_path_follows_the_documented_order() {
        for len in [0, 1, 15, 16, SPAN + 17, CHUNK, 5 * CHUNK + 3] {
            follows_the_contract::<f32>(len);
            follows_the_contract::<f64>(len);
        }
    }
}
