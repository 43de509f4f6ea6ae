//! The engine on PyTorch's tensors. Nothing links to libtorch, so one build serves every version.

mod blocks;
mod checkpoint;
mod counters;
mod device;
mod engine;
mod group;
mod libtorch;
mod openmp;
mod outcome;
mod sparse;
mod state;
pub mod tensor;
mod width;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    std::sync::LazyLock::force(&openmp::PROCESS);
    module.add("WEIGHT_SLOTS", surefoot::engine::WEIGHT_SLOTS)?;
    module.add("EIGHT_BIT_SLOTS", Vec::from_iter(surefoot::engine::eight_bit_slots()))?;
    module.add("BLOCK", surefoot_kernels::blocks::BLOCK)?;
    module.add("SHORTEST_8BIT_VECTOR", surefoot::engine::SHORTEST_8BIT_VECTOR)?;
    module.add_class::<engine::Parts>()?;
    module.add_function(wrap_pyfunction!(width::fit_width, module)?)?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<outcome::Outcome>()?;
    module.add_class::<state::SlotSpec>()?;
    module.add_function(wrap_pyfunction!(blocks::block_inverse, module)?)?;
    module.add_function(wrap_pyfunction!(state::wanted_sums, module)?)?;
    module.add_function(wrap_pyfunction!(counters::counters, module)?)?;
    module.add_function(wrap_pyfunction!(state::slots, module)?)?;
    module.add_function(wrap_pyfunction!(engine::clip_multiplier, module)?)
}
