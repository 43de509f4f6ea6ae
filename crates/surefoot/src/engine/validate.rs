//! Everything about a step's input that can be wrong, found before anything is written.

use std::ops::Range;

use surefoot_kernels::device::DeviceId;
use surefoot_kernels::region::Region;
use surefoot_kernels::{Result, ensure, error};

use super::{Action, Shard, Task, slot_specs};
use crate::options::POSITIVE;

pub(super) fn tasks(tasks: &[Task<'_>], action: Action) -> Result<()> {
    if let Action::HessianFromGradient(factor) = action {
        POSITIVE.check("the Hessian's factor", &factor)?;
    }
    for task in tasks {
        fits_together(task, action).map_err(|error| error.in_parameter(task.name))?;
    }
    super::layers::validate(tasks, action)?;
    no_overlap(tasks)
}

fn fits_together(task: &Task<'_>, action: Action) -> Result<()> {
    let Task { weight, grad, slots, .. } = task;
    let (shape, dtype, place) = (weight.shape(), weight.dtype(), weight.place());
    ensure!(weight.is_writable(), InvalidInput, "the weight is read-only");
    task.counters.check()?;

    if let Some(grad) = grad {
        ensure!(
            grad.shape() == shape,
            InvalidInput,
            "the weight has shape {shape:?}, but its gradient has {:?}",
            grad.shape()
        );
        ensure!(
            grad.place() == place,
            InvalidInput,
            "the weight is on {place}, but its gradient is on {}",
            grad.place()
        );
        ensure!(
            grad.dtype().computed_in() == dtype.computed_in(),
            Unsupported,
            "the weight is {dtype} and its gradient {}, but f64 goes only with f64",
            grad.dtype()
        );
    }
    ensure!(
        grad.is_some() || matches!(action, Action::Eval | Action::Train),
        InvalidInput,
        "there is no gradient"
    );

    task.shard.map_or(Ok(()), |shard| shard.check(task))?;
    let whole = task.shard.map_or(shape, |shard| &shard.whole);
    let mut specs =
        slot_specs(task.algorithm, task.precision, action, whole, dtype, task.counters)?;
    if task.shard.is_some() {
        Shard::localize(&mut specs, shape);
    }
    if let Some(layer) = &task.layer {
        layer.form.check(task.counters)?;
        layer.form.list_slots(task.algorithm, shape, dtype, &mut specs)?;
    }
    let names_match = specs.iter().map(|spec| &*spec.name).eq(slots.iter().map(|slot| slot.name));
    ensure!(names_match, Mismatch, "its state is not that of {}", task.algorithm.name());
    for (spec, slot) in specs.iter().zip(slots) {
        let (name, found) = (slot.name, &slot.tensor);
        ensure!(
            found.shape() == &spec.shape[..] && found.dtype() == spec.dtype,
            Mismatch,
            "its state {name:?} is {} {:?}, but the weight, which is {dtype} {shape:?}, needs {} {:?}",
            found.dtype(),
            found.shape(),
            spec.dtype,
            spec.shape
        );
        ensure!(
            found.place() == place,
            Mismatch,
            "the weight is on {place}, but its state {name:?} is on {}",
            found.place()
        );
        ensure!(found.is_writable(), InvalidInput, "its state {name:?} is read-only");
        // Only slots shaped like the weight are sure to be used by sweeps alone.
        ensure!(
            found.shape() == shape || found.region().layout.is_dense(),
            Mismatch,
            "its state {name:?} is not row-major"
        );
    }
    Ok(())
}

struct Extent<'a> {
    place: DeviceId,
    bytes: Range<usize>,
    region: &'a Region,
    written: bool,
    parameter: &'a str,
    part: &'a str,
}

/// Safe Rust cannot lend the same memory twice, but a front that passes addresses can.
fn no_overlap(tasks: &[Task<'_>]) -> Result<()> {
    let mut extents = Vec::with_capacity(4 * tasks.len());
    for task in tasks {
        let slots = task.slots.iter().map(|slot| (slot.name, &slot.tensor, true));
        let grad = task.grad.iter().map(|grad| ("gradient", grad, false));
        for (part, tensor, written) in
            [("weight", &task.weight, true)].into_iter().chain(grad).chain(slots)
        {
            let region = tensor.region();
            extents.push(Extent {
                place: tensor.place(),
                bytes: region.bytes(),
                region,
                written,
                parameter: task.name,
                part,
            });
        }
    }
    extents.sort_unstable_by_key(|extent| extent.bytes.start);

    for (index, first) in extents.iter().enumerate() {
        let mut near =
            extents[index + 1..].iter().take_while(|next| next.bytes.start < first.bytes.end);
        if let Some(second) = near.find(|next| {
            next.place == first.place
                && (first.written || next.written)
                && first.region.overlaps(next.region)
        }) {
            let error = error!(
                InvalidInput,
                "its {} shares memory with the {} of {:?}",
                first.part,
                second.part,
                second.parameter
            );
            return Err(error.in_parameter(first.parameter));
        }
    }
    Ok(())
}
