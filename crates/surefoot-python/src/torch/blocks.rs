//! The block inverse on PyTorch's tensors.

use std::cell::RefCell;

use pyo3::prelude::*;
use surefoot_kernels::program::Runner;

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
    let mut reader = Reader::new(py)?;
    let (blocks, out) =
        (reader.input("blocks", "tensor", blocks)?, reader.output("out", "tensor", out)?);
    // SAFETY: `out` is the caller's new tensor, and as with any PyTorch operation, other threads
    // must leave `blocks` alone meanwhile.
    let (blocks, out) =
        unsafe { (blocks.lend(false).map_err(raise)?, out.lend(true).map_err(raise)?) };
    py.detach(|| RUNNER.with_borrow_mut(|runner| runner.block_inverse(out, blocks, damping)))
        .map_err(raise)
}
