//! `surefoot._native`: what the Python package needs from Rust. It holds no optimizer maths.
//!
//! The package converts arguments and allocates results. `python/surefoot/_native/` has the types.

mod error;
mod guard;
mod lbfgs;
mod linalg;
mod ops;
mod options;
mod settings;
mod torch;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<options::Method>()?;
    module.add_function(wrap_pyfunction!(guard::guard_counters, module)?)?;
    settings::register(module)?;
    torch::register(module)?;
    add_submodule(module, "lbfgs", lbfgs::register)?;
    add_submodule(module, "linalg", linalg::register)?;
    add_submodule(module, "ops", ops::register)
}

fn add_submodule(
    parent: &Bound<'_, PyModule>,
    name: &str,
    register: fn(&Bound<'_, PyModule>) -> PyResult<()>,
) -> PyResult<()> {
    let module = PyModule::new(parent.py(), &format!("surefoot._native.{name}"))?;
    register(&module)?;
    // So that `from surefoot._native.name import ...` and pickle find it.
    parent.py().import("sys")?.getattr("modules")?.set_item(module.name()?, &module)?;
    parent.add(name, module)
}
