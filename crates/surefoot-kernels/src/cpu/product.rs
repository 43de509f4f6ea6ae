//! Stacks of matrix products, shared among threads both across matrices and within one.

use std::sync::OnceLock;

use super::pointer;
use crate::device::{ProductForm, ProductJob};
use crate::dtype::Dtype;
use crate::linalg::{MatMut, MatRef, matmul, symmetric_matmul};
use crate::region::Region;
use crate::vector::Real;
use crate::{Result, pool};

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(jobs: &[&ProductJob]) -> Result<()> {
    let mut products: Vec<_> = jobs
        .iter()
        .flat_map(|&job| (0..job.out.layout.shape()[0]).map(move |index| (job, index)))
        .collect();
    // The largest first, so that the threads finish together.
    products.sort_by_key(|(job, _)| {
        std::cmp::Reverse(
            job.left.layout.shape()[1] * job.right.layout.len() / job.out.layout.shape()[0],
        )
    });
    let failure = OnceLock::new();
    pool::for_each(products, |(job, index)| {
        // SAFETY: each matrix of `out` is written by one task, and overlaps no other.
        let result = unsafe {
            if job.out.dtype == Dtype::F64 {
                multiply::<f64>(job, index)
            } else {
                multiply::<f32>(job, index)
            }
        };
        if let Err(error) = result {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

unsafe fn multiply<T: Real>(job: &ProductJob, index: usize) -> Result<()> {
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
    let multiply = if symmetric { symmetric_matmul } else { matmul };
    multiply(
        matrix!(MatMut, &job.out),
        T::from_f64(alpha),
        matrix!(MatRef, &job.left),
        matrix!(MatRef, &job.right),
        T::from_f64(beta),
    )
}
