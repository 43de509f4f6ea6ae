//! [`Vectors`] on the host.
//!
//! A pass goes span by span, so whatever it uses twice is still in the cache. The columns or the
//! running sums stay in the first cache as `f64` while the long vectors stream past them.

mod lanes;
mod short;

use std::cell::{Cell, RefCell};
use std::ops::Range;

use lanes::{Group, Lanes, Lookahead, fetch_group, narrow, stream, widen};

use super::{Cpu, pointer};
use crate::device::{Extent, SPAN, SPAN_LANES, Vectors, Work};
use crate::dtype::Dtype;
use crate::isa::{Isa, Simd};
use crate::lane::Lane;
use crate::order::CHUNK;
use crate::vector::Real;
use crate::{Result, dispatch, error, pool, settings};

/// Columns per pass over the rows. Their lanes fill twelve of AVX2's sixteen registers.
const COLUMNS: usize = 3;
/// Terms that are read side by side. More would evict each other from an eight-way cache.
const BUNDLE: usize = 7;
/// How many bytes ahead of its use a term is fetched.
const LEAD: usize = 512;
/// A task reads about this many elements, so that it is worth waking a thread for.
const TASK_READS: usize = 1 << 18;

impl Vectors for Cpu {
    unsafe fn pass(
        &self,
        Extent { dtype, len }: Extent,
        work: &Work,
        results: &mut [f64],
    ) -> Result<()> {
        thread_local!(static PARTIALS: Cell<Vec<f64>> = const { Cell::new(Vec::new()) });

        if len <= SPAN_LANES {
            let run = if dtype == Dtype::F32 { short::run::<f32> } else { short::run::<f64> };
            // SAFETY: the caller's contract.
            unsafe { run(work, len, results) };
            return Ok(());
        }
        let kernel = if dtype == Dtype::F32 { run_chunk::<f32> } else { run_chunk::<f64> };
        let run = |chunk, totals: &mut [f64]| {
            // SAFETY: chunks are disjoint parts of the vectors, for which the caller vouches.
            TILES.with_borrow_mut(|tiles| unsafe { kernel(work, chunk, tiles, totals) });
        };
        results.fill(0.0);
        if len <= CHUNK {
            run(0..len, results);
            return Ok(());
        }

        // Each chunk has totals of its own, which are merged in order.
        let width = results.len().max(1);
        let count = len.div_ceil(CHUNK).saturating_mul(width);
        let mut partials = PARTIALS.take();
        partials.clear();
        partials
            .try_reserve(count)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {count} partial sums"))?;
        partials.resize(count, 0.0);

        let chunks = TASK_READS.div_ceil(work.vectors().count().max(1) * CHUNK);
        let tasks = pieces(0..len, chunks * CHUNK).zip(partials.chunks_mut(chunks * width));
        let run_task = |(task, partials): (_, &mut [f64])| {
            pieces(task, CHUNK).zip(partials.chunks_mut(width)).for_each(|(at, to)| run(at, to));
        };
        // L-BFGS takes products with its history and then combines it, by turns. So one of the two
        // goes backwards, and each begins with what the other has left in the cache.
        match work.combinations().next() {
            Some(_) => pool::for_each(tasks.rev(), run_task),
            None => pool::for_each(tasks, run_task),
        }
        for partial in partials.chunks(width) {
            for (index, (total, &part)) in results.iter_mut().zip(partial).enumerate() {
                let is_max = index.checked_sub(work.products()).is_some_and(|index| index % 2 == 1);
                *total = if is_max { total.max(part) } else { *total + part };
            }
        }
        PARTIALS.set(partials);
        Ok(())
    }
}

/// # Safety
/// Every vector must hold the elements of `chunk`, and nothing else may use those of an output.
unsafe fn run_chunk<T: Real>(
    work: &Work,
    chunk: Range<usize>,
    tiles: &mut [Tile; COLUMNS],
    totals: &mut [f64],
) {
    let (isa, (products, norms)) = (settings::isa(), totals.split_at_mut(work.products()));
    for span in pieces(chunk, SPAN) {
        // SAFETY: the span is part of the chunk.
        unsafe {
            for (out, terms) in work.combinations() {
                combine::<T>(isa, out, terms, &span, &mut tiles[0]);
            }
            if !products.is_empty() {
                add_dots::<T>(isa, [&work.rows, &work.columns], &span, tiles, products);
            }
            for (&vector, norms) in work.measured.iter().zip(norms.as_chunks_mut().0) {
                add_norms::<T>(isa, vector, &span, norms);
            }
        }
    }
}

#[inline(always)]
fn pieces(
    range: Range<usize>,
    size: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + DoubleEndedIterator {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// # Safety
/// The vector at `address` must hold these elements, unchanged for `'a`.
#[inline(always)]
unsafe fn elements<'a, T>(address: usize, range: &Range<usize>) -> &'a [T] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts(pointer::<T>(address).add(range.start), range.len()) }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Tile([Group; SPAN / SPAN_LANES]);

thread_local! {
    /// Not on the stack, since zeroing them for every call would be most of a short vector's cost.
    static TILES: RefCell<[Tile; COLUMNS]> =
        const { RefCell::new([Tile([[0.0; SPAN_LANES]; SPAN / SPAN_LANES]); COLUMNS]) };
}

/// # Safety
/// Every row and column must hold the elements of `span`.
#[inline(never)]
unsafe fn add_dots<T: Real>(
    isa: Isa,
    [rows, columns]: [&[usize]; 2],
    span: &Range<usize>,
    tiles: &mut [Tile; COLUMNS],
    totals: &mut [f64],
) {
    dispatch!(isa, simd => {
        for (pass, some) in columns.chunks(COLUMNS).enumerate() {
            let vectors = some.len() + rows.len();
            let address = |turn: usize| *some.get(turn).unwrap_or_else(|| &rows[turn - some.len()]);
            for (turn, (tile, &column)) in tiles.iter_mut().zip(some).enumerate() {
                // SAFETY: the caller's contract.
                let column = unsafe { elements::<T>(column, span) };
                let ahead = &Lookahead::new(address, (turn, vectors), span);
                stream(column, ahead, #[inline(always)] |index, group| tile.0[index] = *group);
            }
            for (index, &row) in rows.iter().enumerate() {
                // SAFETY: the caller's contract.
                let row = unsafe { elements::<T>(row, span) };
                let ahead = &Lookahead::new(address, (some.len() + index, vectors), span);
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
/// The vector must hold the elements of `span`.
#[inline(never)]
unsafe fn add_norms<T: Real>(
    isa: Isa,
    vector: usize,
    span: &Range<usize>,
    [total, max]: &mut [f64; 2],
) {
    dispatch!(isa, simd => {
        let ahead = &Lookahead::new(|_| vector, (0, 1), span);
        // SAFETY: the caller's contract.
        let span = unsafe { elements::<T>(vector, span) };
        let [mut sum, mut largest] = [Lanes::splat(simd, 0.0); 2];
        stream(span, ahead, #[inline(always)] |_, group| {
            let lanes = sum.0.iter_mut().zip(&mut largest.0);
            for ((sum, largest), element) in lanes.zip(Lanes::load(simd, group).0) {
                *sum = *sum + element.abs();
                *largest = largest.max_of_magnitudes(element.abs());
            }
        });
        *total += sum.total();
        *max = largest.store().into_iter().fold(*max, f64::max);
    })
}

/// # Safety
/// Every vector must hold the elements of `span`, and nothing else may use those of `out`.
#[inline(never)]
unsafe fn combine<T: Real>(
    isa: Isa,
    out: usize,
    terms: &[(f64, usize)],
    span: &Range<usize>,
    sums: &mut Tile,
) {
    let (whole, bundles) = (span.len() / SPAN_LANES, terms.len().div_ceil(BUNDLE));
    dispatch!(isa, simd => for (turn, terms) in terms.chunks(BUNDLE).enumerate() {
        let out = (turn + 1 == bundles).then_some(out);
        let bundle = Bundle { terms, carried: turn > 0, out };
        // SAFETY: the groups are parts of the span. Apart, the whole ones have a constant length.
        unsafe {
            for (index, sums) in sums.0[..whole].iter_mut().enumerate() {
                bundle.add::<T, _>(simd, span.start + index * SPAN_LANES, SPAN_LANES, sums);
            }
            if let len @ 1.. = span.len() % SPAN_LANES {
                bundle.add::<T, _>(simd, span.end - len, len, &mut sums.0[whole]);
            }
        }
    })
}

/// Some of the terms of a combination.
struct Bundle<'a> {
    terms: &'a [(f64, usize)],
    /// Whether earlier terms have left their sums.
    carried: bool,
    /// The output, if no more terms follow.
    out: Option<usize>,
}

impl Bundle<'_> {
    /// # Safety
    /// As for [`combine`], with `len` elements from `start` that fit a group.
    #[inline(always)]
    unsafe fn add<T: Real, S: Simd>(&self, simd: S, start: usize, len: usize, sums: &mut Group) {
        let mut sum = if self.carried { Lanes::load(simd, sums) } else { Lanes::splat(simd, -0.0) };
        for &(coefficient, vector) in self.terms {
            let first = pointer::<T>(vector).wrapping_add(start);
            fetch_group(first.wrapping_byte_add(LEAD));
            // SAFETY: the caller's contract. The loan ends before the output is written.
            let group = widen(unsafe { std::slice::from_raw_parts(first, len) });
            sum.add_product(Lanes::splat(simd, coefficient), Lanes::load(simd, &group));
        }
        let Some(out) = self.out else { return *sums = sum.store() };
        let first = pointer::<T>(out).wrapping_add(start);
        fetch_group(first.wrapping_byte_add(LEAD));
        // SAFETY: the caller's contract.
        narrow(&sum.store(), unsafe { std::slice::from_raw_parts_mut(first, len) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Tensor;
    use crate::testing::{same_on_every_path, uniform};
    use crate::vectors::{Space, VectorRef};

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
        let at = |vector: usize, index: usize| data[vector][index].to_double();
        let coefficients = [0.3, -1.7, 1e-3, 4.0, -0.9];

        let (products, norms, combined) = same_on_every_path("vectors", || {
            let mut space = Space::of(&tensors().next().unwrap()).unwrap();
            let mut out = space.zeros().unwrap();
            space.combine(out.tensor_mut(), coefficients.into_iter().zip(tensors())).unwrap();
            let out: Vec<f64> =
                out.as_slice::<T>().unwrap().iter().map(|x| x.to_double()).collect();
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
            assert_eq!(element, T::from_double(sum).to_double());
        }
    }

    #[test]
    fn every_path_follows_the_documented_order() {
        for len in [0, 1, 6, 15, 16, 17, SPAN + 17, CHUNK, 5 * CHUNK + 3] {
            follows_the_contract::<f32>(len);
            follows_the_contract::<f64>(len);
        }
    }

    #[test]
    fn a_pass_in_place_equals_its_parts_in_turn() {
        let len = 3 * CHUNK + 21;
        let data: Vec<Vec<f32>> = (0..2 * BUNDLE as u64).map(|seed| uniform(seed, len)).collect();
        let tensors = || data.iter().map(|vector| Tensor::from_slice(&[len], vector).unwrap());
        let terms = || (1..).map(f64::from).zip(tensors());
        let first = || tensors().next().unwrap();
        let mut space = Space::of(&first()).unwrap();
        let [mut apart, mut in_place] = [(); 2].map(|()| space.zeros().unwrap());

        space.combine(apart.tensor_mut(), terms().chain([(0.5, first())])).unwrap();
        let products = space.dots(tensors(), [apart.tensor()]).unwrap().to_vec();
        let norms = [first(), apart.tensor()].map(|vector| space.norms(vector).unwrap());

        let out = VectorRef::from(in_place.tensor_mut());
        let terms = terms().map(|(by, vector)| (by, vector.into())).chain([(0.5, out)]);
        let pass = space.pass().combine(out, [(1.0, first())]).combine(out, terms);
        let found = pass.dots(tensors(), [out]).norms(first()).norms(out).run().unwrap();
        assert_eq!((found.products, [found.norms(0), found.norms(1)]), (&products[..], norms));
        assert_eq!(in_place.as_slice::<f32>(), apart.as_slice());
    }
}
