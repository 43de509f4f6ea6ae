//! A gradient that lists only some rows of its weight.

use std::ptr::with_exposed_provenance_mut;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::cpu::cpu;
use crate::device::DeviceId;
use crate::dtype::{Dtype, Element, bf16, f16};
use crate::float_mode::DefaultFloatMode;
use crate::isa::{LINE, ROWS_AHEAD, prefetch};
use crate::layout::Axes;
use crate::tensor::{Buffer, Tensor};
use crate::{Result, ensure};

/// A gradient that is zero but for some rows, as that of an embedding is.
///
/// A row is the weight's last axes, as many as the values have after their first. The weight's
/// other axes number the rows, in row-major order.
#[derive(Debug)]
pub struct SparseGrad {
    /// The numbers of the rows, ascending. They are `f64`, which holds any of them exactly.
    rows: Buffer,
    values: Buffer,
    /// One more than the last of those numbers.
    end: usize,
}

impl SparseGrad {
    /// Copies row-major `values`, whose first axis goes with `rows`. A row that is listed several
    /// times gets the sum of its values, which are added in the order given.
    ///
    /// Values on a GPU are added up on the host, so this waits for them.
    pub fn new(rows: &[usize], values: &Tensor<'_>) -> Result<Self> {
        let (mut shape, dtype) = (Axes::from_slice(values.shape()), values.dtype());
        ensure!(
            shape.first() == Some(&rows.len()) && values.region().layout.is_dense(),
            InvalidInput,
            "{} rows need row-major values with as many rows, not {:?}",
            rows.len(),
            values.region().layout
        );
        if values.place() != DeviceId::Cpu {
            let mut sums = Self::new(rows, &Buffer::copy_of(values, cpu())?.tensor())?;
            sums.rows.move_to(values.device())?;
            sums.values.move_to(values.device())?;
            return Ok(sums);
        }

        // One word for both numbers sorts twice as fast as a pair.
        let shift = usize::BITS - rows.len().leading_zeros();
        let too_high = rows.iter().find(|row| row.leading_zeros() < shift);
        ensure!(
            too_high.is_none(),
            InvalidInput,
            "no weight can have the row {}",
            too_high.unwrap_or(&0)
        );
        let mut keys = Vec::from_iter(rows.iter().enumerate().map(|(at, row)| row << shift | at));
        keys.sort_unstable();
        let order = Vec::from_iter(keys.into_iter().map(|key| (key >> shift, key % (1 << shift))));
        let distinct = order.chunk_by(|a, b| a.0 == b.0).map(|repeats| repeats[0].0 as f64);
        let distinct: Vec<_> = distinct.collect();
        let mut rows = Buffer::zeros(cpu(), Dtype::F64, &[distinct.len()])?;
        rows.tensor_mut().upload(0, bytemuck::cast_slice(&distinct))?;
        shape[0] = distinct.len();
        let mut sums = Buffer::zeros(cpu(), dtype, &shape)?;
        let (_mode, target) = (DefaultFloatMode::enter(), &mut sums.tensor_mut());
        match dtype {
            Dtype::F64 => add_up(target, values, &order, |it: f64| it, |it| it),
            Dtype::F32 => add_up(target, values, &order, |it: f32| it, |it| it),
            Dtype::Bf16 => add_up(target, values, &order, bf16::to_f32, bf16::from_f32),
            Dtype::F16 => add_up(target, values, &order, f16::to_f32, f16::from_f32),
            Dtype::U8 | Dtype::I8 => unreachable!("only state has bytes"),
        }
        let end = order.last().map_or(0, |&(row, _)| row.saturating_add(1));
        Ok(Self { rows, values: sums, end })
    }

    /// The values of each distinct row. They have the norm of the whole gradient.
    pub fn values(&self) -> Tensor<'_> {
        self.values.tensor()
    }

    /// What a program takes as its [`rows`](crate::program::Program::rows), for a weight of this shape.
    #[doc(hidden)]
    pub fn rows_of(&self, shape: &[usize]) -> Result<Tensor<'_>> {
        let values = self.values();
        let row = &values.shape()[1..];
        let count = shape.strip_suffix(row).map(|outer| outer.iter().product::<usize>());
        ensure!(
            count.is_some_and(|count| self.end <= count),
            InvalidInput,
            "the weight has shape {shape:?}, but its sparse gradient needs {} rows of {row:?}",
            self.end
        );
        Ok(self.rows.tensor())
    }
}

/// `order` has each row's number and its position in `values`, sorted. Both tensors are row-major
/// on the host, with elements of type `E`, and `sums` has one row for each distinct number.
fn add_up<E: Element, Wide: Copy + std::ops::AddAssign>(
    sums: &mut Tensor<'_>,
    values: &Tensor<'_>,
    order: &[(usize, usize)],
    widen: impl Fn(E) -> Wide,
    round: impl Fn(Wide) -> E,
) {
    let [to, from] = [&*sums, values].map(Tensor::region);
    if from.layout.is_empty() {
        return;
    }
    let first = with_exposed_provenance_mut::<E>;
    // SAFETY: the tensors are as described, and borrowed for as long as the slices.
    let (sums, values) = unsafe {
        let sums = from_raw_parts_mut(first(to.address), to.layout.len());
        (sums, from_raw_parts(first(from.address), from.layout.len()))
    };
    let (len, mut total) = (values.len() / order.len(), Vec::new());
    let row = |&(_, position): &(usize, usize)| &values[position * len..][..len];
    let mut upcoming = order.iter().skip(ROWS_AHEAD).map(row);
    for (sum, repeats) in sums.chunks_exact_mut(len).zip(order.chunk_by(|a, b| a.0 == b.0)) {
        for next in upcoming.by_ref().take(repeats.len()) {
            next.chunks(LINE / size_of::<E>()).take(8).for_each(|line| prefetch(line.as_ptr()));
        }
        if let [only] = repeats {
            sum.copy_from_slice(row(only));
            continue;
        }
        total.clear();
        total.extend(row(&repeats[0]).iter().map(|&it| widen(it)));
        for other in &repeats[1..] {
            total.iter_mut().zip(row(other)).for_each(|(total, &it)| *total += widen(it));
        }
        sum.iter_mut().zip(&total).for_each(|(sum, &total)| *sum = round(total));
    }
}
