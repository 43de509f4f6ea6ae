//! Small work on slices of the host.

use surefoot_kernels::vector::Real;
use surefoot_kernels::{Result, error};

/// Zeros on the host.
pub(crate) fn zeros<T: Real>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(OutOfMemory, "cannot allocate {len} elements of {}", T::DTYPE))
}

/// The inner product, summed in order in `f64`.
pub(crate) fn dot<T: Real>(left: &[T], right: &[T]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left.to_double() * right.to_double()).sum()
}

/// Unlike `powi`, this has the same bits on every platform.
pub(crate) fn square(x: f64) -> f64 {
    x * x
}
