//! Products of a vector with a vector or a matrix. Each reads its operands once, at memory speed.

use std::array;

use smallvec::{SmallVec, smallvec};

use super::loops::{Floats, LANES, Partials, TASK, check_len, merge, padded, update};
use crate::float_mode::DefaultFloatMode;
use crate::isa::Simd;
use crate::lane::Lane;
use crate::settings::{isa, num_threads};
use crate::{Result, dispatch, ensure, pool};

/// A dot product moves its `f32` sums to `f64` this often, so its error does not grow with length.
const SEGMENT: usize = 4096;

/// Rows read side by side: they share the loads of the vector, and keep more reads in flight.
const GROUP: usize = 4;

/// The most outputs that [`vecmat`] accumulates at once: they stay in the first-level cache.
const PANEL: usize = 4096;

/// Σ aᵢ bᵢ, with an error of at most 258 *u* Σ |aᵢ bᵢ| at any length.
pub fn dot(a: &[f32], b: &[f32]) -> Result<f32> {
    let _mode = DefaultFloatMode::enter();
    check_len("dot", "b", b.len(), a.len())?;
    let mut sums: SmallVec<[f64; TASK / SEGMENT]> = smallvec![0.0; a.len().div_ceil(SEGMENT)];
    let pieces = a.chunks(TASK).zip(b.chunks(TASK)).zip(sums.chunks_mut(TASK / SEGMENT));
    pool::for_each(pieces, |((a, b), sums)| {
        dispatch!(isa(), simd => for ((a, b), sum) in a.chunks(SEGMENT).zip(b.chunks(SEGMENT)).zip(sums) {
            [*sum] = segment_dots(simd, [a], b);
        })
    });
    Ok(sums.iter().fold(0.0, |total, sum| total + sum) as f32)
}

/// W x + `bias`, for weights stored as \[out\]\[in\], as PyTorch's `Linear` has them.
///
/// `w` has `out.len()` rows of `x.len()` elements, each `stride` elements after the one before.
/// Every output is the [`dot`] of its row with `x`, bit for bit, plus its bias.
pub fn matvec(
    out: &mut [f32],
    w: &[f32],
    stride: usize,
    x: &[f32],
    bias: Option<&[f32]>,
) -> Result<()> {
    check_matrix("matvec", w, out.len(), x.len(), stride)?;
    start_from_bias("matvec", bias, out)?;
    if x.is_empty() {
        return Ok(());
    }
    let rows = TASK.div_ceil(x.len()).next_multiple_of(GROUP);
    pool::for_each(out.chunks_mut(rows).enumerate(), |(piece, out)| {
        let mut w = w[piece * rows * stride..].chunks(stride);
        let (groups, rest) = out.as_chunks_mut::<GROUP>();
        dispatch!(isa(), simd => {
            for out in groups {
                add_dots(simd, take(&mut w), x, out);
            }
            for out in rest {
                add_dots(simd, take(&mut w), x, array::from_mut(out));
            }
        })
    });
    Ok(())
}

/// x W + `bias`, for weights stored as \[in\]\[out\], as GPT-2 has them.
///
/// `w` has `x.len()` rows of `out.len()` elements, each `stride` elements after the one before.
/// Every output is one chain of fused multiply-adds that starts from its bias, so the error is at
/// most `x.len()` *u* (|bias| + Σ |xᵢ wᵢ|).
pub fn vecmat(
    out: &mut [f32],
    x: &[f32],
    w: &[f32],
    stride: usize,
    bias: Option<&[f32]>,
) -> Result<()> {
    check_matrix("vecmat", w, x.len(), out.len(), stride)?;
    start_from_bias("vecmat", bias, out)?;
    if x.is_empty() {
        return Ok(());
    }
    // Memory is read fastest in long runs, so each thread gets one panel where it can.
    let share = out.len().div_ceil(num_threads()).max(TASK.div_ceil(x.len()));
    let columns = share.next_multiple_of(LANES).min(PANEL);
    let (groups, rest) = x.as_chunks::<GROUP>();
    pool::for_each(out.chunks_mut(columns).enumerate(), |(piece, out)| {
        let mut w = w[piece * columns..].chunks(stride);
        dispatch!(isa(), simd => {
            for &x in groups {
                add_rows(simd, x, take(&mut w), out);
            }
            for &x in rest {
                add_rows(simd, [x], take(&mut w), out);
            }
        })
    });
    Ok(())
}

/// The gap after the last row is optional, so `w` may be a range of columns of a wider matrix.
fn check_matrix(op: &str, w: &[f32], rows: usize, columns: usize, stride: usize) -> Result<()> {
    ensure!(
        stride >= columns,
        InvalidInput,
        "{op}: the stride is {stride}, less than a row of {columns}"
    );
    let most = rows as u128 * stride as u128;
    let least = most.saturating_sub((stride - columns) as u128);
    ensure!(
        (least..=most).contains(&(w.len() as u128)),
        InvalidInput,
        "{op}: w has {} elements, which is not {rows} rows of {columns} at a stride of {stride}",
        w.len()
    );
    Ok(())
}

fn start_from_bias(op: &str, bias: Option<&[f32]>, out: &mut [f32]) -> Result<()> {
    match bias {
        Some(bias) => {
            check_len(op, "bias", bias.len(), out.len())?;
            out.copy_from_slice(bias);
        }
        None => out.fill(0.0),
    }
    Ok(())
}

#[inline(always)]
fn take<'a, const N: usize>(rows: &mut impl Iterator<Item = &'a [f32]>) -> [&'a [f32]; N] {
    array::from_fn(|_| rows.next().expect("the matrix's size was checked"))
}

/// Adds to each output the dot product of its row with `x`.
#[inline(always)]
fn add_dots<S: Simd, const N: usize>(simd: S, rows: [&[f32]; N], x: &[f32], out: &mut [f32; N]) {
    let mut totals = [0.0; N];
    for (segment, x) in x.chunks(SEGMENT).enumerate() {
        let sums = segment_dots(simd, rows.map(|row| &row[segment * SEGMENT..]), x);
        totals = array::from_fn(|row| totals[row] + sums[row]);
    }
    *out = array::from_fn(|row| totals[row] as f32 + out[row]);
}

/// The dot product of `x` with the start of each row.
#[inline(always)]
fn segment_dots<S: Simd, const N: usize>(simd: S, rows: [&[f32]; N], x: &[f32]) -> [f64; N] {
    let (blocks, tail) = x.as_chunks::<LANES>();
    let rows: [_; N] = array::from_fn(|row| rows[row][..x.len()].as_chunks::<LANES>());
    let mut sums = [Partials::splat(simd, 0.0); N];
    for (index, block) in blocks.iter().enumerate() {
        for (sums, (row, _)) in sums.iter_mut().zip(rows) {
            add_products(simd, &row[index], block, sums);
        }
    }
    let mut dots = [0.0; N];
    for row in 0..N {
        if !tail.is_empty() {
            add_products(simd, &padded(rows[row].1, 0.0), &padded(tail, 0.0), &mut sums[row]);
        }
        dots[row] = merge(sums[row].to_f64(), |a, b| a + b);
    }
    dots
}

#[inline(always)]
fn add_products<S: Simd>(simd: S, a: &[f32; LANES], b: &[f32; LANES], sums: &mut Partials<f32, S>) {
    for lane in (0..LANES).step_by(Floats::<S>::WIDTH) {
        let sum = sums.at(lane);
        *sum = Floats::load(simd, &a[lane..]).mul_add(Floats::load(simd, &b[lane..]), *sum);
    }
}

/// Adds each row times its factor to `out`, in order.
#[inline(always)]
fn add_rows<S: Simd, const N: usize>(
    simd: S,
    factors: [f32; N],
    rows: [&[f32]; N],
    out: &mut [f32],
) {
    update(
        simd,
        out,
        rows,
        #[inline(always)]
        |mut sum, rows| {
            for (factor, row) in factors.into_iter().zip(rows) {
                sum = Floats::splat(simd, factor).mul_add(row, sum);
            }
            sum
        },
    );
}
