//! Brings the slots of an entry in `Optimizer.state` to the width that its options ask for.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use surefoot::engine::{Setup, Shard, SlotSpec, WEIGHT_SLOTS, recode, slot_specs};

use super::tensor::{Reader, STATE};
use crate::error::raise_in;
use crate::options::{Method, precision};

/// Converts each array that an entry has in another width, on the device where it is. A weight keeps
/// only the second plane that it uses. The old tensors are not written.
#[cold]
pub fn fit<'py>(
    (name, weight): (&str, &Bound<'py, PyAny>),
    entry: &Bound<'py, PyDict>,
    specs: &[SlotSpec],
    shard: Option<&Shard>,
) -> PyResult<()> {
    // A reader of its own lets go of the old tensors at once.
    let (py, reader) = (entry.py(), Reader::new(entry.py())?);
    let dtype_of = |slot| Some(reader.form_of_any(&entry.get_item(slot).ok()??).ok()??.1);
    for spec in specs {
        for stale in
            WEIGHT_SLOTS.into_iter().filter(|&it| spec.is_plane_of_weight() && it != spec.name)
        {
            entry.call_method1("pop", (stale, py.None()))?;
        }
        let Some(names) = spec.in_other_width(dtype_of) else { continue };
        let old = names.iter().map(|slot| entry.as_any().get_item(slot));
        let old = old.collect::<PyResult<Vec<_>>>()?;
        let (new, keywords) = (PyDict::new(py), PyDict::new(py));
        for plane in spec.planes(specs) {
            let (shape, dtype) = reader.form_of_slot(weight, &plane.shape, plane.dtype())?;
            keywords.set_item("dtype", dtype)?;
            new.set_item(plane.name, old[0].call_method("new_empty", (shape,), Some(&keywords))?)?;
        }
        // SAFETY: nothing else has the new tensors, and the old are only read.
        let lend = |object: &_, writable| unsafe { reader.lend(name, STATE, object, writable) };
        let to = new.values().iter().map(|it| lend(&it, true)).collect::<PyResult<_>>()?;
        let from = old.iter().map(|it| lend(it, false)).collect::<PyResult<_>>()?;
        let numbering = shard.map(|shard| shard.numbering(&spec.shape));
        py.detach(|| recode(to, from, numbering)).map_err(raise_in(name))?;
        names.iter().try_for_each(|slot| entry.del_item(slot))?;
        entry.update(new.as_mapping())?;
    }
    Ok(())
}

/// [`fit`], for the whole tensors of a parameter's saved entry.
#[pyfunction]
pub fn fit_width<'py>(
    method: &Method,
    options: &Bound<'py, PyDict>,
    name: &str,
    param: &Bound<'py, PyAny>,
    entry: &Bound<'py, PyDict>,
) -> PyResult<()> {
    let Some((shape, dtype)) = Reader::new(param.py())?.form(param)? else { return Ok(()) };
    let algorithm = method.algorithm(options)?;
    let specs = slot_specs(Setup::new(&algorithm, precision(options)?), &shape, dtype);
    fit((name, param), entry, &specs.map_err(raise_in(name))?, None)
}
