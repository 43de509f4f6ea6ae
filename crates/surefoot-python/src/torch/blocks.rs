//! The block inverse on PyTorch's tensors.

use std::cell::RefCell;

use pyo3::prelude::*;
use surefoot_kernels::program::{self, Runner};

use super::tensor::Reader;
use crate::error::raise;

/// Overwrites `out` with the inverses of the damped `blocks`.
#[pyfunction]
pub fn block_inverse<'py>(
    blocks: Bound<'py, PyAny>,
    damping: f64,
    out: Bound<'py, PyAny>,
) -> PyResult<()> {
    // Kept, since allocating on a GPU takes longer than inverting.
    thread_local!(static RUNNER: RefCell<Runner> = RefCell::default());
    let py = blocks.py();
    let reader = Reader::new(py)?;
    // SAFETY: `out` is the caller's new tensor, and `blocks` is only read.
    let (blocks, out) = unsafe {
        (
            reader.lend("blocks", "tensor", &blocks, false)?,
            reader.lend("out", "tensor", &out, true)?,
        )
    };
    py.detach(|| {
        RUNNER.with_borrow_mut(|runner| program::block_inverse(runner, out, blocks, damping))
    })
    .map_err(raise)
}
