//! A symmetric matrix of which only the lower triangle is stored, row after row.

use std::mem::take;
use std::ops::Range;

use crate::isa::Simd;
use crate::lane::Lane;
use crate::vector::Vector;
use crate::{dispatch, pool, settings};

/// Running sums in a row's dot product, whatever the width of the CPU's vectors.
const LANES: usize = 8;
/// A band of rows is one thread's task. It has at least this many elements.
const BAND: usize = 1 << 16;
const MAX_BANDS: usize = 32;

/// The number of elements in a triangle with so many rows.
pub fn packed_len(rows: usize) -> usize {
    rows * (rows + 1) / 2
}

/// The length of the scratch that [`update_and_multiply`] takes.
pub fn scratch_len(side: usize) -> usize {
    2 * side * bands(side).len()
}

/// `A = keep * A + left[0] right[0]' + left[1] right[1]'`, which must be symmetric as a whole.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    /// Multiplies the old matrix.
    pub keep: f64,
    /// The columns.
    pub left: [&'a [f64]; 2],
    /// The rows.
    pub right: [&'a [f64]; 2],
}

/// Updates a triangle and multiplies the new matrix by two vectors, in one pass over it.
pub fn update_and_multiply(
    mut triangle: &mut [f64],
    update: Update<'_>,
    inputs: [&[f64]; 2],
    outputs: [&mut [f64]; 2],
    scratch: &mut [f64],
) {
    let (side, isa) = (inputs[0].len(), settings::isa());
    if side == 0 {
        return;
    }
    let tasks = bands(side).zip(scratch.chunks_exact_mut(2 * side)).map(|(rows, sums)| {
        let len = packed_len(rows.end) - packed_len(rows.start);
        let band;
        (band, triangle) = take(&mut triangle).split_at_mut(len);
        (rows, band, sums)
    });
    pool::for_each(tasks, |(rows, band, sums)| {
        sums.fill(0.0);
        let sums = sums.split_at_mut(side).into();
        dispatch!(isa, simd => sweep(simd, rows, band, update, inputs, sums));
    });
    for (index, output) in outputs.into_iter().enumerate() {
        output.fill(0.0);
        for sums in scratch.chunks_exact(side).skip(index).step_by(2) {
            output.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
    }
}

/// Bands of about equal area. They fix the order of the sums, so they depend on the side alone.
fn bands(side: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
    let count = (packed_len(side) / BAND).clamp(1, MAX_BANDS);
    let edge = move |band: usize| (side * side * band / count).isqrt();
    (0..count).map(move |band| edge(band)..edge(band + 1))
}

/// Each element counts in its row's dot products and, as its own mirror image, in its column's.
#[inline(always)]
fn sweep<S: Simd>(
    simd: S,
    rows: Range<usize>,
    mut band: &mut [f64],
    Update { keep, left, right }: Update<'_>,
    [x, y]: [&[f64]; 2],
    [x_sums, y_sums]: [&mut [f64]; 2],
) {
    let width = Vector::<f64, S>::WIDTH;
    for i in rows {
        let row;
        (row, band) = take(&mut band).split_at_mut(i + 1);
        let (a, b, whole) = (left[0][i], left[1][i], i - i % LANES);
        let (va, vb) = (Vector::splat(simd, a), Vector::splat(simd, b));
        let (xi, yi, vkeep) = (va.lit(x[i]), va.lit(y[i]), va.lit(keep));
        let mut dots = [[va.lit(0.0); 2]; LANES];

        let [us, ws, xs, ys] =
            [right[0], right[1], x, y].map(|vector| vector[..whole].as_chunks::<LANES>().0);
        let [hs, x_columns, y_columns] = [&mut *row, &mut *x_sums, &mut *y_sums]
            .map(|vector| vector[..whole].as_chunks_mut::<LANES>().0);
        for j in 0..whole / LANES {
            for (part, [x_dot, y_dot]) in dots[..LANES / width].iter_mut().enumerate() {
                let at = part * width;
                let h = Vector::load(simd, &hs[j][at..]) * vkeep
                    + va * Vector::load(simd, &us[j][at..])
                    + vb * Vector::load(simd, &ws[j][at..]);
                h.store(&mut hs[j][at..]);
                *x_dot = *x_dot + h * Vector::load(simd, &xs[j][at..]);
                *y_dot = *y_dot + h * Vector::load(simd, &ys[j][at..]);
                (Vector::load(simd, &x_columns[j][at..]) + h * xi).store(&mut x_columns[j][at..]);
                (Vector::load(simd, &y_columns[j][at..]) + h * yi).store(&mut y_columns[j][at..]);
            }
        }

        let (mut x_dot, mut y_dot) = (0.0, 0.0);
        for lane in 0..LANES {
            let [x_part, y_part] = &dots[lane / width];
            x_dot += x_part.as_slice()[lane % width];
            y_dot += y_part.as_slice()[lane % width];
        }
        for j in whole..=i {
            row[j] = row[j] * keep + a * right[0][j] + b * right[1][j];
            (x_dot, y_dot) = (x_dot + row[j] * x[j], y_dot + row[j] * y[j]);
        }
        for j in whole..i {
            x_sums[j] += row[j] * x[i];
            y_sums[j] += row[j] * y[i];
        }
        x_sums[i] += x_dot;
        y_sums[i] += y_dot;
    }
}
