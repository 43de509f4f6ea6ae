//! Stacks of matrix products, shared among threads both across matrices and within one.

use super::pointer;
use crate::Result;
use crate::device::{ProductForm, ProductJob};
use crate::linalg::{MatMut, MatRef, Outputs, Product, multiply_all};
use crate::region::Region;
use crate::vector::Real;

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(jobs: &[&ProductJob]) -> Result<()> {
    // SAFETY: as for this function.
    unsafe {
        multiply::<f32>(jobs);
        multiply::<f64>(jobs);
    }
    Ok(())
}

/// Runs the jobs that have this type.
unsafe fn multiply<T: Real>(jobs: &[&ProductJob]) {
    let jobs = jobs.iter().filter(|job| job.out.dtype == T::DTYPE);
    let products = jobs.flat_map(|job| {
        // SAFETY: each matrix of `out` goes into one product, and overlaps no other.
        (0..job.out.layout.shape()[0]).map(|index| unsafe { product(job, index) })
    });
    multiply_all::<T>(&mut products.collect::<Vec<_>>());
}

unsafe fn product<T: Real>(job: &ProductJob, index: usize) -> Product<'_, T> {
    macro_rules! matrix {
        ($view:ident, $region:expr) => {{
            let Region { address, layout, .. } = $region;
            let (shape, strides) = (layout.shape(), layout.strides());
            // SAFETY: these are the elements of one matrix of the region's stack.
            unsafe {
                $view::from_raw_parts(
                    pointer::<T>(*address).add(index * strides[0]),
                    shape[1],
                    shape[2],
                    strides[1],
                    strides[2],
                )
            }
        }};
    }
    let ProductForm { alpha, beta, symmetric } = job.form;
    Product::new(
        if symmetric { Outputs::Mirrored } else { Outputs::All },
        matrix!(MatMut, &job.out),
        T::from_double(alpha),
        matrix!(MatRef, &job.left),
        matrix!(MatRef, &job.right),
        T::from_double(beta),
    )
}
