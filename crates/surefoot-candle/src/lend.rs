//! Lends the memory of many candle tensors to Surefoot at once.
//!
//! Each storage is behind a lock. candle hands out guards for reading, but lends a storage for
//! writing only during a callback, so holding many means nesting one callback in another. Locks are
//! taken once each and in the order of their addresses, so that two steps cannot block each other.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::{panic, ptr, thread};

use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Storage, Tensor, Var};
use surefoot::{Dtype, Element, Tensor as View};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::region::Region;
use surefoot_kernels::{ensure, error, layout};

use crate::Result;

/// The deepest nesting that the caller's own stack is asked to bear.
const SHALLOW: usize = 64;
/// The stack for one level. An unoptimised build takes 4.5 KiB on x86-64.
const LEVEL_BYTES: usize = 16 << 10;
/// The stack for the work at the bottom.
const WORK_BYTES: usize = 8 << 20;

/// Evaluates `$body` on the elements of a storage that [`dtype`] has accepted.
macro_rules! with_elements {
    ($storage:expr, |$elements:ident| $body:expr) => {
        match $storage {
            CpuStorage::F16($elements) => $body,
            CpuStorage::BF16($elements) => $body,
            CpuStorage::F32($elements) => $body,
            CpuStorage::F64($elements) => $body,
            _ => unreachable!("the dtype has been checked"),
        }
    };
}

/// Surefoot's name for a tensor's dtype, if Surefoot can work on that tensor.
pub fn dtype(part: &str, tensor: &Tensor) -> surefoot::Result<Dtype> {
    ensure!(
        tensor.device().is_cpu(),
        Unsupported,
        "its {part} is on {:?}, but surefoot-candle works only on the CPU",
        tensor.device().location()
    );
    match tensor.dtype() {
        DType::F16 => Ok(Dtype::F16),
        DType::BF16 => Ok(Dtype::Bf16),
        DType::F32 => Ok(Dtype::F32),
        DType::F64 => Ok(Dtype::F64),
        other => {
            Err(error!(Unsupported, "its {part} is {}, not f32, f64, bf16 or f16", other.as_str()))
        }
    }
}

/// Calls `work` with a writable view of each variable and a view of each gradient.
pub fn weights_and_gradients<R: Send>(
    variables: &[(&str, &Var)],
    gradients: &[(&str, &Tensor)],
    work: impl FnOnce(Vec<View<'_>>, Vec<View<'_>>) -> surefoot::Result<R> + Send,
) -> Result<R> {
    let written: HashSet<_> = variables.iter().map(|(_, var)| address(var)).collect();
    let mut apart = Vec::with_capacity(gradients.len());
    for &(name, gradient) in gradients {
        dtype("gradient", gradient).map_err(|error| error.in_parameter(name))?;
        // A view of a weight would change while it is being read.
        let aliased = written.contains(&address(gradient));
        apart.push((name, if aliased { gradient.force_contiguous()? } else { gradient.clone() }));
    }
    let apart: Vec<_> = apart.iter().map(|(name, gradient)| (*name, gradient)).collect();
    read(&apart, |gradients| write(variables, |weights| work(weights, gradients)))
}

/// Calls `work` with a view of each tensor, which [`dtype`] has accepted. They may share storage.
pub fn read<R>(
    tensors: &[(&str, &Tensor)],
    work: impl FnOnce(Vec<View<'_>>) -> Result<R>,
) -> Result<R> {
    let addresses: Vec<_> = tensors.iter().map(|(_, tensor)| address(tensor)).collect();
    let distinct: BTreeMap<_, _> = addresses.iter().zip(tensors).collect();
    let guards: BTreeMap<_, _> = (distinct.into_iter())
        .map(|(address, (_, tensor))| (address, tensor.storage_and_layout().0))
        .collect();
    let views = addresses.iter().zip(tensors).map(|(address, (name, tensor))| {
        let Storage::Cpu(storage) = &*guards[address] else {
            unreachable!("the device has been checked");
        };
        with_elements!(storage, |elements| strided(elements, tensor.layout()))
            .map_err(|error| error.in_parameter(name))
    });
    work(views.collect::<surefoot::Result<_>>()?)
}

/// Calls `work` with a writable view of each of these distinct variables.
pub fn write<R: Send>(
    variables: &[(&str, &Var)],
    work: impl FnOnce(Vec<View<'_>>) -> surefoot::Result<R> + Send,
) -> Result<R> {
    let mut order: Vec<_> = variables.iter().copied().enumerate().collect();
    order.sort_by_cached_key(|(_, (_, var))| address(var));
    let nested = || {
        let mut result = None;
        let bottom = |mut held: Held<'_>| {
            held.sort_unstable_by_key(|(index, _)| *index);
            result = Some(work(held.into_iter().map(|(_, view)| view).collect()));
        };
        nest(&order, Vec::with_capacity(order.len()), Box::new(bottom))?;
        Ok(result.expect("the bottom has been reached")?)
    };
    if variables.len() <= SHALLOW {
        return nested();
    }
    let deep = thread::Builder::new().stack_size(WORK_BYTES + LEVEL_BYTES * variables.len());
    thread::scope(|scope| {
        let thread = deep.spawn_scoped(scope, nested).map_err(|cause| {
            error!(OutOfMemory, "no stack for holding {} variables: {cause}", variables.len())
        })?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

/// Views, each with its place in the caller's list.
type Held<'a> = Vec<(usize, View<'a>)>;

/// Locks the `rest`, and then hands all that is held to the `bottom`.
fn nest(
    rest: &[(usize, (&str, &Var))],
    held: Held<'_>,
    bottom: Box<dyn FnOnce(Held<'_>) + '_>,
) -> Result<()> {
    let Some((&(index, (name, var)), rest)) = rest.split_first() else {
        bottom(held);
        return Ok(());
    };
    let mut outcome = Ok(());
    let level = |storage: &mut CpuStorage| {
        // A variable is row-major and fills its storage.
        let view = with_elements!(storage, |elements| View::from_mut_slice(var.dims(), elements));
        outcome = view.map_err(|error| error.in_parameter(name).into()).and_then(|view| {
            let mut held = held;
            held.push((index, view));
            nest(rest, held, bottom)
        });
    };
    var.inplace_op1(&Callback(Cell::new(Some(level))))?;
    outcome
}

/// A closure as one of candle's operations in place.
struct Callback<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut CpuStorage)> InplaceOp1 for Callback<F> {
    fn name(&self) -> &'static str {
        "surefoot"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        self.0.take().expect("candle calls an operation once")(storage);
        Ok(())
    }
}

/// Equal for tensors that share a storage, and so a lock.
fn address(tensor: &Tensor) -> usize {
    ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

fn strided<'a, T: Element>(storage: &'a [T], place: &Layout) -> surefoot::Result<View<'a>> {
    let layout = layout::Layout::strided(place.dims(), place.stride())?;
    let elements = storage.get(place.start_offset()..).unwrap_or_default();
    ensure!(layout.span() <= elements.len(), InvalidInput, "{layout:?} overruns its storage");
    let region = Region { address: elements.as_ptr().expose_provenance(), dtype: T::DTYPE, layout };
    // SAFETY: every element lies in `storage`, which stays borrowed for as long as the view lives.
    unsafe { View::from_raw(cpu(), region, false) }
}
