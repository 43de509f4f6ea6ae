//! Stacks of matrix products, shared among threads both across matrices and within one.

use smallvec::SmallVec;

use super::pointer;
use crate::device::{Jobs, ProductForm, ProductJob};
use crate::linalg::{MatMut, MatRef, Outputs, Product, multiply_all};
use crate::vector::Real;

/// The products that share the threads at once. A list of this many fits on the stack.
const GROUP: usize = 256;

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(jobs: &Jobs<'_, ProductJob>) {
    // SAFETY: as for this function.
    unsafe {
        multiply::<f32>(jobs);
        multiply::<f64>(jobs);
    }
}

/// Runs the jobs that have this type.
unsafe fn multiply<T: Real>(jobs: &Jobs<'_, ProductJob>) {
    let calls = jobs.calls().filter(|(job, _)| job.out.dtype() == T::DTYPE);
    let products = calls.flat_map(|(job, call)| {
        // SAFETY: each matrix of `out` goes into one product, and overlaps no other.
        (0..job.out.shape()[0]).map(|index| unsafe { product(job, call, index) })
    });
    let (mut products, mut group) = (products.peekable(), SmallVec::<[_; GROUP]>::new());
    while products.peek().is_some() {
        group.clear();
        group.extend(products.by_ref().take(GROUP));
        multiply_all::<T>(&mut group);
    }
}

unsafe fn product<'a, T: Real>(job: &ProductJob, call: &[usize], index: usize) -> Product<'a, T> {
    macro_rules! matrix {
        ($matrix:ident, $view:expr) => {{
            let (shape, strides) = ($view.shape(), $view.layout().strides());
            let first = pointer::<T>($view.address(call)).wrapping_add(index * strides[0]);
            // SAFETY: these are the elements of one matrix of the view's stack.
            unsafe { $matrix::from_raw_parts(first, shape[1], shape[2], strides[1], strides[2]) }
        }};
    }
    let ProductForm { alpha, beta, symmetric } = job.form;
    Product::new(
        if symmetric { Outputs::Mirrored } else { Outputs::All },
        matrix!(MatMut, job.out),
        T::from_double(alpha),
        matrix!(MatRef, job.left),
        matrix!(MatRef, job.right),
        T::from_double(beta),
    )
}
