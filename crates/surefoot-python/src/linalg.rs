//! `surefoot._native.linalg`: linear algebra on `f32` or `f64` arrays, into arrays of the caller's.

use numpy::ndarray::Dimension;
use numpy::{Element, PyArray, PyArray2, PyArrayMethods, PyReadonlyArray2, PyUntypedArrayMethods};
use numpy::{Ix1, Ix2, Ix3, PyReadonlyArray, PyReadwriteArray, PyReadwriteArray2};
use pyo3::prelude::*;
use surefoot::linalg::{self, MatMut, MatRef, NewtonSchulz, Workspace};
use surefoot_kernels::vector::Real;

use crate::error::raise;
use crate::options::count;

type Array<'a, 'py> = &'a Bound<'py, PyAny>;

/// Declares functions that are generic over the dtype of their first argument.
macro_rules! functions {
    ($(fn $name:ident<T>($py:ident, $first:ident: Array $(, $argument:ident: $type:ty)*) $body:block)+) => {
        $(#[pyfunction]
        fn $name($first: Array<'_, '_> $(, $argument: $type)*) -> PyResult<()> {
            fn run<T: Real + Element>(
                $py: Python<'_>, $first: Array<'_, '_> $(, $argument: $type)*
            ) -> PyResult<()> $body

            let is_wide = $first.getattr("itemsize")?.eq(size_of::<f64>())?;
            (if is_wide { run::<f64> } else { run::<f32> })($first.py(), $first $(, $argument)*)
        })+

        pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(module.add_function(wrap_pyfunction!($name, module)?)?;)+
            Ok(())
        }
    };
}

functions! {
    fn matmul<T>(py, a: Array, b: Array<'_, '_>, out: Array<'_, '_>) {
        let (a, b, mut out) = (read::<T, Ix2>(a)?, read(b)?, write(out)?);
        let (a, b, out) = (view(&a)?, view(&b)?, view_mut(&mut out)?);
        py.detach(|| linalg::matmul(out, T::from_double(1.0), a, b, T::from_double(0.0))).map_err(raise)
    }

    fn symmetric_matmul<T>(py, a: Array, b: Array<'_, '_>, out: Array<'_, '_>) {
        let (a, b, mut out) = (read::<T, Ix2>(a)?, read(b)?, write(out)?);
        let (a, b, out) = (view(&a)?, view(&b)?, view_mut(&mut out)?);
        py.detach(|| linalg::symmetric_matmul(out, T::from_double(1.0), a, b, T::from_double(0.0)))
            .map_err(raise)
    }

    fn solve<T>(py, triangle: Array, is_lower: bool, b: Array<'_, '_>) {
        let (triangle, mut b) = (read::<T, Ix2>(triangle)?, write(b)?);
        let (triangle, b) = (view(&triangle)?, view_mut(&mut b)?);
        let solve = if is_lower { linalg::solve_lower } else { linalg::solve_upper };
        py.detach(|| solve(b, triangle)).map_err(raise)
    }

    fn cholesky<T>(py, a: Array, out: Array<'_, '_>) {
        let (a, mut out) = (read::<T, Ix2>(a)?, write(out)?);
        let (a, out) = (view(&a)?, view_mut(&mut out)?);
        py.detach(|| linalg::cholesky(out, a, &mut Workspace::default())).map_err(raise)
    }

    fn qr<T>(py, a: Array, q: Array<'_, '_>, r: Array<'_, '_>) {
        let (a, mut q, mut r) = (read::<T, Ix2>(a)?, write(q)?, write(r)?);
        let (a, q, r) = (view(&a)?, view_mut(&mut q)?, view_mut(&mut r)?);
        py.detach(|| linalg::qr(q, Some(r), a, &mut Workspace::default())).map_err(raise)
    }

    fn eigh<T>(py, a: Array, values: Array<'_, '_>, vectors: Array<'_, '_>) {
        let (a, mut values, mut vectors) = (read::<T, Ix2>(a)?, write::<T, Ix1>(values)?, write(vectors)?);
        let (a, values, vectors) = (view(&a)?, values.as_slice_mut()?, view_mut(&mut vectors)?);
        py.detach(|| linalg::eigh(values, vectors, a, &mut Workspace::default())).map_err(raise)
    }

    fn inverse_root<T>(py, a: Array, p: &Bound<'_, PyAny>, ridge: f64, out: Array<'_, '_>) {
        let p = count("p", p)?.try_into().unwrap_or(u32::MAX);
        let (a, mut out) = (read::<T, Ix2>(a)?, write(out)?);
        let (a, out) = (view(&a)?, view_mut(&mut out)?);
        py.detach(|| linalg::inverse_root(out, a, p, ridge, &mut Workspace::default()))
            .map_err(raise)
    }

    fn orthogonalize<T>(py, a: Array, steps: &Bound<'_, PyAny>, polar_express: bool, out: Array<'_, '_>) {
        let steps = count("steps", steps)?.try_into().unwrap_or(usize::MAX);
        let iteration = NewtonSchulz::new().steps(steps).polar_express(polar_express);
        let (a, mut out) = (read::<T, Ix2>(a)?, write(out)?);
        let (a, out) = (view(&a)?, view_mut(&mut out)?);
        py.detach(|| linalg::orthogonalize(out, a, &iteration)).map_err(raise)
    }

    fn block_inverse<T>(py, blocks: Array, damping: f64, out: Array<'_, '_>) {
        let (blocks, mut out) = (read::<T, Ix3>(blocks)?, write::<T, Ix3>(out)?);
        let (side, blocks, out) = (blocks.shape()[2], blocks.as_slice()?, out.as_slice_mut()?);
        py.detach(|| linalg::block_inverse(out, blocks, side, damping, &mut Workspace::default()))
            .map_err(raise)
    }

    fn block_solve<T>(py, blocks: Array, vectors: Array<'_, '_>, damping: f64, out: Array<'_, '_>) {
        let (blocks, vectors) = (read::<T, Ix3>(blocks)?, read::<T, Ix2>(vectors)?);
        let (side, mut out) = (blocks.shape()[2], write::<T, Ix2>(out)?);
        let (blocks, vectors, out) = (blocks.as_slice()?, vectors.as_slice()?, out.as_slice_mut()?);
        py.detach(|| linalg::block_solve(out, blocks, vectors, side, damping, &mut Workspace::default()))
            .map_err(raise)
    }
}

fn read<'py, T: Element, D: Dimension>(
    array: Array<'_, 'py>,
) -> PyResult<PyReadonlyArray<'py, T, D>> {
    Ok(array.cast::<PyArray<T, D>>()?.try_readonly()?)
}

fn write<'py, T: Element, D: Dimension>(
    array: Array<'_, 'py>,
) -> PyResult<PyReadwriteArray<'py, T, D>> {
    Ok(array.cast::<PyArray<T, D>>()?.try_readwrite()?)
}

/// A matrix that is contiguous by rows or by columns.
fn view<'a, T: Real + Element>(array: &'a PyReadonlyArray2<'_, T>) -> PyResult<MatRef<'a, T>> {
    let ((rows, columns), elements) = (sides(array), array.as_slice()?);
    match array.is_c_contiguous() {
        true => MatRef::new(elements, rows, columns),
        false => MatRef::new(elements, columns, rows).map(MatRef::t),
    }
    .map_err(raise)
}

/// A row-major matrix.
fn view_mut<'a, T: Real + Element>(
    array: &'a mut PyReadwriteArray2<'_, T>,
) -> PyResult<MatMut<'a, T>> {
    let (rows, columns) = sides(array);
    MatMut::new(array.as_slice_mut()?, rows, columns).map_err(raise)
}

fn sides<T: Element>(array: &Bound<'_, PyArray2<T>>) -> (usize, usize) {
    array.dims().into_pattern()
}
