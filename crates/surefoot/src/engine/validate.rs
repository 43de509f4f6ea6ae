//! Everything about a step's input that can be wrong, found before anything is written.

use std::ops::Range;

use surefoot_kernels::{Result, ensure, error};

use super::{Action, Slot, Task};
use crate::Tensor;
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
        grad.is_some() || matches!(action, Action::Allocate | Action::Eval | Action::Train),
        InvalidInput,
        "there is no gradient"
    );

    task.shard.map_or(Ok(()), |shard| shard.check(task))?;
    task.layer.as_ref().map_or(Ok(()), |layer| layer.form.check(task))?;
    for Slot { spec, tensor: found, .. } in slots {
        let name = &spec.name;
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

/// One tensor of a task.
struct Part<'a> {
    name: &'a str,
    tensor: &'a Tensor<'a>,
    written: bool,
}

fn parts<'a>(task: &'a Task<'_>) -> impl Iterator<Item = Part<'a>> {
    let weight = Part { name: "weight", tensor: &task.weight, written: true };
    let grad = task.grad.iter().map(|tensor| Part { name: "gradient", tensor, written: false });
    let slots = task.slots.iter().map(|Slot { spec, tensor, .. }| Part {
        name: &spec.name,
        tensor,
        written: true,
    });
    std::iter::once(weight).chain(grad).chain(slots)
}

/// Where a part's bytes lie, and which it is. It is small, since thousands are sorted.
struct Extent {
    bytes: Range<usize>,
    task: u32,
    part: u32,
}

/// Safe Rust cannot lend the same memory twice, but a front that passes addresses can.
fn no_overlap(tasks: &[Task<'_>]) -> Result<()> {
    let mut extents = Vec::with_capacity(4 * tasks.len());
    for (task, whole) in (0..).zip(tasks) {
        parts(whole).enumerate().for_each(|(part, Part { tensor, .. })| {
            extents.push(Extent { bytes: tensor.region().bytes(), task, part: part as u32 });
        });
    }
    extents.sort_unstable_by_key(|extent| extent.bytes.start);

    let find = |extent: &Extent| {
        let task = &tasks[extent.task as usize];
        (task.name, parts(task).nth(extent.part as usize).expect("it came from there"))
    };
    for (index, extent) in extents.iter().enumerate() {
        let later = extents[index + 1..].iter();
        for near in later.take_while(|next| next.bytes.start < extent.bytes.end) {
            let ((parameter, first), (other, second)) = (find(extent), find(near));
            if first.tensor.place() == second.tensor.place()
                && (first.written || second.written)
                && first.tensor.region().overlaps(second.tensor.region())
            {
                let (first, second) = (first.name, second.name);
                let error = error!(
                    InvalidInput,
                    "its {first} shares memory with the {second} of {other:?}"
                );
                return Err(error.in_parameter(parameter));
            }
        }
    }
    Ok(())
}
