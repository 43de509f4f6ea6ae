//! `surefoot._native.ops`: operations on row-major `f32` arrays, into arrays of the caller's.

use numpy::{PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::prelude::*;
use surefoot::ops::{self, Generator};

use crate::error::raise;
use crate::options::count;

type Input<'py> = PyReadonlyArrayDyn<'py, f32>;
type Output<'py, T = f32> = PyReadwriteArrayDyn<'py, T>;

/// Declares functions that take the arguments of their namesakes in `ops`, with the output last.
macro_rules! forward {
    ($($name:ident($($array:ident),+ $(; $number:ident: $type:ty)?);)+) => {
        $(#[pyfunction]
        fn $name(
            py: Python<'_>,
            $($array: Input<'_>,)+
            $($number: $type,)?
            mut out: Output<'_>,
        ) -> PyResult<()> {
            let ($($array,)+ out) = ($($array.as_slice()?,)+ out.as_slice_mut()?);
            py.detach(|| ops::$name(out, $($array,)+ $($number),*)).map_err(raise)
        })+

        fn register_forwarded(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(module.add_function(wrap_pyfunction!($name, module)?)?;)+
            Ok(())
        }
    };
}

forward! {
    gelu(x);
    elu(x);
    softplus(x);
    softcap(x; cap: f32);
    softmax(x; width: usize);
    rms_norm(x, gamma; eps: f32);
    layer_norm(x, gamma, beta; eps: f32);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    register_forwarded(module)?;
    module.add_function(wrap_pyfunction!(dot, module)?)?;
    module.add_function(wrap_pyfunction!(matvec, module)?)?;
    module.add_function(wrap_pyfunction!(vecmat, module)?)?;
    module.add_function(wrap_pyfunction!(argmax, module)?)?;
    module.add_function(wrap_pyfunction!(sample_top_k, module)?)
}

/// The `index`th of the rows that lie end to end. Unlike `chunks`, it allows empty rows.
fn row(rows: &[f32], width: usize, index: usize) -> &[f32] {
    &rows[index * width..][..width]
}

/// Fills `out` with a result for each row, without the GIL.
fn fill<T: numpy::Element>(
    mut out: Output<'_, T>,
    mut result: impl FnMut(usize) -> surefoot::Result<T> + Send,
) -> PyResult<()> {
    let (py, out) = (out.py(), out.as_slice_mut()?);
    py.detach(|| {
        out.iter_mut().enumerate().try_for_each(|(index, out)| result(index).map(|it| *out = it))
    })
    .map_err(raise)
}

#[pyfunction]
fn dot(a: Input<'_>, b: Input<'_>, width: usize, out: Output<'_>) -> PyResult<()> {
    let (a, b) = (a.as_slice()?, b.as_slice()?);
    fill(out, |index| ops::dot(row(a, width, index), row(b, width, index)))
}

#[pyfunction]
fn matvec(py: Python<'_>, w: Input<'_>, x: Input<'_>, mut out: Output<'_>) -> PyResult<()> {
    let (w, x, out) = (w.as_slice()?, x.as_slice()?, out.as_slice_mut()?);
    py.detach(|| ops::matvec(out, w, x.len(), x, None)).map_err(raise)
}

#[pyfunction]
fn vecmat(
    x: Input<'_>,
    w: Input<'_>,
    bias: Option<Input<'_>>,
    mut out: Output<'_>,
) -> PyResult<()> {
    let bias = bias.as_ref().map(Input::as_slice).transpose()?;
    let (py, w, x, out) = (out.py(), w.as_slice()?, x.as_slice()?, out.as_slice_mut()?);
    py.detach(|| ops::vecmat(out, x, w, out.len(), bias)).map_err(raise)
}

#[pyfunction]
fn argmax(py: Python<'_>, x: Input<'_>, width: usize, mut out: Output<'_, usize>) -> PyResult<()> {
    let (x, out) = (x.as_slice()?, out.as_slice_mut()?);
    py.detach(|| ops::argmax_rows(out, x, width)).map_err(raise)
}

#[pyfunction]
fn sample_top_k(
    logits: Input<'_>,
    width: usize,
    k: &Bound<'_, PyAny>,
    temperature: f32,
    seed: &Bound<'_, PyAny>,
    out: Output<'_, usize>,
) -> PyResult<()> {
    let (logits, k) = (logits.as_slice()?, count("k", k)?.try_into().unwrap_or(usize::MAX));
    let mut generator = Generator::new(count("seed", seed)?);
    fill(out, |index| ops::sample_top_k(row(logits, width, index), k, temperature, &mut generator))
}
