//! Sums of squares along rows and columns, in one pass over memory.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::stage::{Aligned, Stage, TILE};
use super::tile::PREFETCH_BYTES;
use super::{LINE, TASK_ELEMENTS, pointer};
use crate::device::{MarginsJob, Narrowing};
use crate::dtype::Dtype;
use crate::isa::{Isa, prefetch};
use crate::order::{BAND, ROW_LANES, merge_lanes};
use crate::region::Region;
use crate::vector::Real;
use crate::{Result, dispatch, pool, settings};

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(jobs: &[&MarginsJob]) -> Result<()> {
    let isa = settings::isa();
    let mut tasks = Vec::new();
    for &job in jobs {
        let (stack, rows, columns) = dimensions(job);
        let bands = stack * rows.div_ceil(BAND);
        let step = TASK_ELEMENTS.div_ceil(rows.min(BAND) * columns);
        tasks.extend((0..bands).step_by(step).map(|first| (job, first..bands.min(first + step))));
    }
    // SAFETY: each band has its own rows and its own partial sums.
    pool::for_each(tasks, |(job, bands)| unsafe {
        match job.matrices.dtype {
            Dtype::F64 => sum_bands::<f64>(isa, job, bands),
            _ => sum_bands::<f32>(isa, job, bands),
        }
    });
    for job in jobs {
        let (_, rows, columns) = dimensions(job);
        // SAFETY: both are dense `f64` scratch of this job.
        let (totals, bands) = unsafe { (elements(&job.columns), elements(&job.bands)) };
        for (totals, bands) in
            totals.chunks_mut(columns).zip(bands.chunks(rows.div_ceil(BAND) * columns))
        {
            totals.fill(0.0);
            for band in bands.chunks(columns) {
                totals.iter_mut().zip(band).for_each(|(total, partial)| *total += partial);
            }
        }
    }
    Ok(())
}

fn dimensions(job: &MarginsJob) -> (usize, usize, usize) {
    let shape = job.matrices.layout.shape();
    (shape[0], shape[1], shape[2])
}

unsafe fn elements<'a>(region: &Region) -> &'a mut [f64] {
    // SAFETY: the caller vouches for a dense `f64` region that nothing else uses.
    unsafe { from_raw_parts_mut(pointer(region.address), region.layout.len()) }
}

unsafe fn sum_bands<T: Real>(isa: Isa, job: &MarginsJob, bands: Range<usize>) {
    let mut stage = Stage::new(isa);
    for band in bands {
        // SAFETY: as for this function.
        unsafe {
            // The rows' sums give a bad element away, so good gradients pay nothing for the bound.
            let total = sum_band::<T>(isa, &mut stage, job, band, None);
            if job.bound.is_some_and(|bound| total.is_nan() || total > 0.5 * bound * bound) {
                sum_band::<T>(isa, &mut stage, job, band, job.bound);
            }
        }
    }
}

/// Writes the sums of a band's rows and its partial sums of the columns. Returns its total.
unsafe fn sum_band<T: Real>(
    isa: Isa,
    stage: &mut Stage,
    job: &MarginsJob,
    band: usize,
    bound: Option<f64>,
) -> f64 {
    let (_, rows, columns) = dimensions(job);
    let bands_per_matrix = rows.div_ceil(BAND);
    let flat = Region { layout: job.matrices.layout.coalesced(), ..job.matrices };
    let (mut tile, mut total) = (Aligned([T::default(); TILE]), 0.0);
    let (matrix, first_row) = (band / bands_per_matrix, band % bands_per_matrix * BAND);
    // SAFETY: these are the partial sums of this band.
    let partials = unsafe {
        from_raw_parts_mut(pointer::<f64>(job.bands.address).add(band * columns), columns)
    };
    partials.fill(0.0);
    for row in (first_row..rows.min(first_row + BAND)).map(|row| matrix * rows + row) {
        let mut lanes = [0.0; ROW_LANES];
        for (index, partials) in partials.chunks_mut(TILE).enumerate() {
            let start = row * columns + index * TILE;
            // SAFETY: these elements are part of the row, and the region is dense.
            let values = unsafe {
                if flat.dtype == T::DTYPE {
                    std::slice::from_raw_parts(
                        pointer::<T>(flat.address).add(start),
                        partials.len(),
                    )
                } else {
                    stage.turn_to(start..start + partials.len());
                    stage.load(&flat, &Narrowing::Nearest, &mut tile.0);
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
        unsafe { *pointer::<f64>(job.rows.address).add(row) = sum };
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
