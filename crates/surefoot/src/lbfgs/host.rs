//! A run's vectors as `f64` on the host, for work that is rare or small.

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors;

use crate::slices::zeros;
use crate::{Dtype, Result, Tensor};

const ON_THE_CPU: &str = "the place and the dtype were checked at the start";

pub(super) fn vector<T: Real>(elements: &[T]) -> Result<Tensor<'_>> {
    Tensor::from_slice(&[elements.len()], elements)
}

pub(super) fn elements<T: Real>(buffer: &Buffer) -> &[T] {
    buffer.as_slice().expect(ON_THE_CPU)
}

pub(super) fn elements_mut<T: Real>(buffer: &mut Buffer) -> &mut [T] {
    vectors::elements_mut(buffer).expect(ON_THE_CPU)
}

/// The elements of two buffers side by side, each with its position.
pub(super) fn zip<'a, T: Real>(
    left: &'a Buffer,
    right: &'a Buffer,
) -> impl Iterator<Item = (usize, f64, f64)> + 'a {
    let both = elements::<T>(left).iter().zip(elements::<T>(right));
    both.enumerate().map(|(index, (left, right))| (index, left.to_double(), right.to_double()))
}

/// A copy of a vector of any device.
pub(super) fn read(vector: Tensor<'_>) -> Result<Vec<f64>> {
    let mut copy = zeros(vector.region().layout.len())?;
    read_into(&mut copy, vector).map(|()| copy)
}

pub(super) fn read_into(out: &mut [f64], vector: Tensor<'_>) -> Result<()> {
    if vector.dtype() == Dtype::F64 {
        return vector.download(0, bytemuck::cast_slice_mut(out));
    }
    // The narrow numbers fill the first half, and are widened from the last so that none is lost.
    let len = out.len();
    vector.download(0, &mut bytemuck::cast_slice_mut(out)[..len * size_of::<f32>()])?;
    for index in (0..len).rev() {
        out[index] = bytemuck::cast_slice::<_, f32>(out)[index].into();
    }
    Ok(())
}

/// Replaces each element of a vector on the CPU, given its position and its value.
pub(super) fn edit(vector: &mut Buffer, mut new: impl FnMut(usize, f64) -> f64) {
    fn typed<T: Real>(vector: &mut Buffer, new: &mut impl FnMut(usize, f64) -> f64) {
        for (index, element) in elements_mut::<T>(vector).iter_mut().enumerate() {
            *element = T::from_double(new(index, element.to_double()));
        }
    }
    match vector.tensor().dtype() {
        Dtype::F32 => typed::<f32>(vector, &mut new),
        _ => typed::<f64>(vector, &mut new),
    }
}
