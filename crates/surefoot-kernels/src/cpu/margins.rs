//! Sums of squares along rows and columns, in one pass over memory.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::stage::Stage;
use super::{TASK_ELEMENTS, pointer};
use crate::device::{Jobs, MarginsJob};
use crate::dtype::Dtype;
use crate::isa::{Aligned, Isa, LINE, PREFETCH_BYTES, prefetch};
use crate::kernel::TILE;
use crate::order::{BAND, ROW_LANES, merge_lanes};
use crate::vector::Real;
use crate::view::{Array, View};
use crate::{dispatch, pool, settings};

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(jobs: &Jobs<'_, MarginsJob>) {
    let isa = settings::isa();
    let tasks = jobs.calls().flat_map(|(job, call)| {
        let (stack, rows, columns) = dimensions(job);
        let bands = stack * rows.div_ceil(BAND);
        let step = TASK_ELEMENTS.div_ceil(rows.min(BAND) * columns);
        (0..bands).step_by(step).map(move |first| (job, call, first..bands.min(first + step)))
    });
    pool::share(tasks.clone().take(settings::num_threads()).count(), tasks, |own| {
        let mut stage = Stage::new(isa);
        for (job, call, bands) in own {
            let is_double = job.matrices.dtype() == Dtype::F64;
            let sum = if is_double { sum_band::<f64> } else { sum_band::<f32> };
            // SAFETY: each band has its own rows and its own partial sums.
            let mut sum = |band, bound| unsafe { sum(isa, &mut stage, job, call, band, bound) };
            for band in bands {
                // The total gives a bad element away, so good gradients pay nothing for the bound.
                let total = sum(band, None);
                if job.bound.is_some_and(|bound| total.is_nan() || total > 0.5 * bound * bound) {
                    sum(band, job.bound);
                }
            }
        }
    });
    for (job, call) in jobs.calls() {
        let (_, rows, columns) = dimensions(job);
        // SAFETY: both are dense `f64` scratch of this call.
        let [totals, bands] = [&job.columns, &job.bands].map(|view: &View| unsafe {
            from_raw_parts_mut(pointer::<f64>(view.address(call)), view.len())
        });
        for (totals, bands) in
            totals.chunks_mut(columns).zip(bands.chunks(rows.div_ceil(BAND) * columns))
        {
            totals.fill(0.0);
            for band in bands.chunks(columns) {
                totals.iter_mut().zip(band).for_each(|(total, partial)| *total += partial);
            }
        }
    }
}

fn dimensions(job: &MarginsJob) -> (usize, usize, usize) {
    let shape = job.matrices.shape();
    (shape[0], shape[1], shape[2])
}

/// Writes the sums of a band's rows and its partial sums of the columns. Returns its total.
unsafe fn sum_band<T: Real>(
    isa: Isa,
    stage: &mut Stage,
    job: &MarginsJob,
    call: &[usize],
    band: usize,
    bound: Option<f64>,
) -> f64 {
    let (_, rows, columns) = dimensions(job);
    let bands_per_matrix = rows.div_ceil(BAND);
    let flat = Array::from(job.matrices.reshape(&[job.matrices.len()]));
    let (mut tile, mut total) = (Aligned([T::default(); TILE]), 0.0);
    let (matrix, first_row) = (band / bands_per_matrix, band % bands_per_matrix * BAND);
    // SAFETY: these are the partial sums of this band.
    let partials = unsafe {
        from_raw_parts_mut(pointer::<f64>(job.bands.address(call)).add(band * columns), columns)
    };
    partials.fill(0.0);
    for row in (first_row..rows.min(first_row + BAND)).map(|row| matrix * rows + row) {
        let mut lanes = [0.0; ROW_LANES];
        for (index, partials) in partials.chunks_mut(TILE).enumerate() {
            let start = row * columns + index * TILE;
            // SAFETY: these elements are part of the row, and the view is dense.
            let values = unsafe {
                if flat.view.dtype() == T::DTYPE {
                    from_raw_parts(pointer::<T>(flat.view.address(call)).add(start), partials.len())
                } else {
                    stage.turn_to(start..start + partials.len(), None);
                    stage.load(&flat, call, &mut tile.0);
                    &tile.0[..partials.len()]
                }
            };
            match bound {
                None => dispatch!(isa, _simd => add_squares(values, &mut lanes, partials)),
                Some(bound) => add_bounded_squares(values, bound, &mut lanes, partials),
            }
        }
        let sum = merge_lanes(&mut lanes[..columns.min(ROW_LANES)]);
        // SAFETY: this is the row's own result.
        unsafe { *pointer::<f64>(job.rows.address(call)).add(row) = sum };
        total += sum;
    }
    total
}

#[cold]
fn add_bounded_squares<T: Real>(
    values: &[T],
    bound: f64,
    lanes: &mut [f64; ROW_LANES],
    columns: &mut [f64],
) {
    for (index, (value, column)) in values.iter().zip(columns).enumerate() {
        let size = value.to_double().abs();
        let size = if size.is_finite() { size.min(bound) } else { 0.0 };
        lanes[index % ROW_LANES] += size * size;
        *column += size * size;
    }
}

/// Fixed-size arrays of independent sums, which the compiler keeps in vector registers.
#[inline(always)]
fn add_squares<T: Real>(values: &[T], lanes: &mut [f64; ROW_LANES], columns: &mut [f64]) {
    #[inline(always)]
    fn add<T: Real>(values: &[T], lanes: &mut [f64], columns: &mut [f64]) {
        for ((value, lane), column) in values.iter().zip(lanes).zip(columns) {
            let square = value.to_double() * value.to_double();
            *lane += square;
            *column += square;
        }
    }
    let (whole, rest) = values.as_chunks::<ROW_LANES>();
    let (whole_columns, rest_columns) = columns.as_chunks_mut::<ROW_LANES>();
    let mut running = *lanes;
    for (values, columns) in whole.iter().zip(whole_columns) {
        prefetch(values.as_ptr().wrapping_byte_add(PREFETCH_BYTES));
        prefetch(values.as_ptr().wrapping_byte_add(PREFETCH_BYTES + LINE));
        add(values, &mut running, columns);
    }
    *lanes = running;
    add(rest, lanes, rest_columns);
}
