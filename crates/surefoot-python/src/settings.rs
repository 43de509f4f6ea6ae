//! The thread count, and what Surefoot is running on.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use surefoot_kernels::settings::{self, MAX_THREADS};

use crate::error::raise;

/// Whether the user has chosen a thread count.
static CHOSEN: LazyLock<AtomicBool> = LazyLock::new(|| {
    std::env::var("SUREFOOT_NUM_THREADS").is_ok_and(|count| !count.trim().is_empty()).into()
});

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(info, module)?)?;
    module.add_function(wrap_pyfunction!(set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(suggest_num_threads, module)?)
}

#[pyfunction]
fn info() -> PyResult<(&'static str, usize, usize)> {
    let info = surefoot::info().map_err(raise)?;
    Ok((info.isa(), info.threads(), surefoot_cuda::device_count()))
}

#[pyfunction]
fn set_num_threads(count: &Bound<'_, PyAny>) -> PyResult<()> {
    let count = crate::options::count("the thread count", count)?.try_into().unwrap_or(usize::MAX);
    surefoot::set_num_threads(count).map_err(raise)?;
    CHOSEN.store(true, Relaxed);
    Ok(())
}

/// Follows another library's thread count, unless the user has chosen one for Surefoot.
#[pyfunction]
pub fn suggest_num_threads(count: usize) -> PyResult<()> {
    settings::check().map_err(raise)?;
    if CHOSEN.load(Relaxed) {
        return Ok(());
    }
    surefoot::set_num_threads(count.clamp(1, MAX_THREADS)).map_err(raise)
}
