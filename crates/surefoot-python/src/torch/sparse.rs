//! A gradient in the form that PyTorch has it: dense, or sparse in coordinates.

use numpy::PyReadonlyArray2;
use pyo3::prelude::*;
use surefoot::SparseGrad;
use surefoot::engine::Gradient;
use surefoot_kernels::error;

use super::tensor::Reader;
use crate::error::raise_in;

/// Lends a gradient. A sparse one has its repeated rows added up, and is kept in `room`.
///
/// # Safety
/// As for [`Reader::lend`].
pub unsafe fn lend_gradient<'a, 'py>(
    reader: &'a Reader<'py>,
    name: &str,
    grad: &Bound<'py, PyAny>,
    room: &'a mut Option<Box<SparseGrad>>,
) -> PyResult<Gradient<'a>> {
    // SAFETY: as for this function.
    let lend = |object| unsafe { reader.lend(name, "gradient", object, false) };
    // SAFETY: the same.
    if let Some(dense) = unsafe { reader.lend_in_place(name, "gradient", grad, false) }? {
        return Ok(Gradient::Dense(dense));
    }
    if !grad.getattr("is_sparse")?.is_truthy()? {
        return lend(grad).map(Gradient::Dense);
    }

    // NumPy gets a copy, since PyTorch can never again resize a storage that NumPy has seen.
    let indices = ["_indices", "clone", "cpu", "numpy"]
        .into_iter()
        .try_fold(grad.clone(), |tensor, method| tensor.call_method0(method))?;
    let (indices, shape): (PyReadonlyArray2<'_, i64>, Vec<usize>) =
        (indices.extract()?, grad.getattr("shape")?.extract()?);
    let indices = indices.as_array();
    let mut rows = vec![0; indices.ncols()];
    for (along, &len) in indices.rows().into_iter().zip(&shape) {
        // PyTorch does not check these unless it is asked to.
        if let Some(index) = along.iter().find(|&&index| index as usize >= len) {
            let error =
                error!(InvalidInput, "its sparse gradient has index {index} in an axis of {len}");
            return Err(raise_in(name)(error));
        }
        rows.iter_mut().zip(along).for_each(|(row, &index)| *row = *row * len + index as usize);
    }
    let values = grad.call_method0("_values")?.call_method0("contiguous")?;
    let (py, values) = (grad.py(), lend(&values)?);
    let sums = py.detach(|| SparseGrad::new(&rows, &values)).map_err(raise_in(name))?;
    Ok(Gradient::Sparse(room.insert(Box::new(sums))))
}
