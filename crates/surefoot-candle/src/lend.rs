//! Lends the memory of many candle tensors to Surefoot at once.
//!
//! Each storage is behind a lock. candle hands out guards for reading, but lends a storage for
//! writing only during a callback, so holding many means nesting one callback in another. Locks are
//! taken once each and in the order of their addresses, so that two steps cannot block each other.

use std::cell::Cell;
use std::ptr;

use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Storage, Tensor, Var};
use surefoot::{Dtype, Element, Tensor as View};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::region::Region;
use surefoot_kernels::{ensure, error, layout};

use crate::Result;

/// The stack that is kept free below each level of nesting, for the work at the bottom.
const FREE_STACK: usize = 1 << 20;
/// How much more the stack gets when it has less than that.
const MORE_STACK: usize = 8 << 20;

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
pub fn weights_and_gradients<R>(
    variables: &[(&str, &Var)],
    gradients: &[(&str, &Tensor)],
    work: impl FnOnce(Vec<View<'_>>, Vec<View<'_>>) -> surefoot::Result<R>,
) -> Result<R> {
    for &(name, gradient) in gradients {
        dtype("gradient", gradient).map_err(|error| error.in_parameter(name))?;
    }
    let written = lock_order(variables.iter().map(|(_, var)| var.as_tensor()));
    let order = lock_order(gradients.iter().map(|&(_, gradient)| gradient));
    let is_written = |address| written.binary_search_by_key(&address, |&(it, _)| it).is_ok();
    if !order.iter().any(|&(address, _)| is_written(address)) {
        return read_in(&order, gradients, |gradients| {
            write_in(&written, variables, |weights| work(weights, gradients))
        });
    }
    // A view of a weight would change while it is being read.
    let mut copies = Vec::from_iter(gradients.iter().map(|&(_, gradient)| gradient.clone()));
    for &(_, position) in order.iter().filter(|&&(address, _)| is_written(address)) {
        copies[position] = copies[position].force_contiguous()?;
    }
    let apart = Vec::from_iter(gradients.iter().map(|&(name, _)| name).zip(&copies));
    weights_and_gradients(variables, &apart, work)
}

/// Calls `work` with a view of each tensor, which [`dtype`] has accepted. They may share storage.
pub fn read<R>(
    tensors: &[(&str, &Tensor)],
    work: impl FnOnce(Vec<View<'_>>) -> Result<R>,
) -> Result<R> {
    read_in(&lock_order(tensors.iter().map(|&(_, tensor)| tensor)), tensors, work)
}

/// Calls `work` with a writable view of each of these distinct variables.
pub fn write<R>(
    variables: &[(&str, &Var)],
    work: impl FnOnce(Vec<View<'_>>) -> surefoot::Result<R>,
) -> Result<R> {
    write_in(&lock_order(variables.iter().map(|(_, var)| var.as_tensor())), variables, work)
}

/// The address of each tensor's storage and its position in the list, sorted.
type LockOrder = [(usize, usize)];

fn lock_order<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Box<LockOrder> {
    let address = |tensor: &Tensor| ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
    let mut order: Box<_> = tensors.map(address).zip(0..).collect();
    order.sort();
    order
}

fn read_in<R>(
    order: &LockOrder,
    tensors: &[(&str, &Tensor)],
    work: impl FnOnce(Vec<View<'_>>) -> Result<R>,
) -> Result<R> {
    let (mut guards, mut guard_of) = (Vec::with_capacity(order.len()), vec![0; order.len()]);
    for sharing in order.chunk_by(|a, b| a.0 == b.0) {
        sharing.iter().for_each(|&(_, position)| guard_of[position] = guards.len());
        guards.push(tensors[sharing[0].1].1.storage_and_layout().0);
    }
    let mut views = Vec::with_capacity(tensors.len());
    for ((name, tensor), guard) in tensors.iter().zip(guard_of) {
        let Storage::Cpu(storage) = &*guards[guard] else {
            unreachable!("the device has been checked");
        };
        let view = with_elements!(storage, |elements| strided(elements, tensor.layout()));
        views.push(view.map_err(|error| error.in_parameter(name))?);
    }
    work(views)
}

fn write_in<R>(
    order: &LockOrder,
    variables: &[(&str, &Var)],
    work: impl FnOnce(Vec<View<'_>>) -> surefoot::Result<R>,
) -> Result<R> {
    let mut result = None;
    let bottom = |views: Locked<'_>| result = Some(work(views.into_iter().flatten().collect()));
    nest(order, variables, variables.iter().map(|_| None).collect(), Box::new(bottom))?;
    Ok(result.expect("the bottom has been reached")?)
}

/// For each variable, its view if it has been locked.
type Locked<'a> = Vec<Option<View<'a>>>;

/// Locks the variables that `rest` lists, and then hands all the views to the `bottom`.
fn nest(
    rest: &LockOrder,
    variables: &[(&str, &Var)],
    views: Locked<'_>,
    bottom: Box<dyn FnOnce(Locked<'_>) + '_>,
) -> Result<()> {
    let Some((&(_, position), rest)) = rest.split_first() else {
        bottom(views);
        return Ok(());
    };
    let ((name, var), mut outcome) = (variables[position], Ok(()));
    let level = |storage: &mut CpuStorage| {
        // A variable is row-major and fills its storage.
        let view = with_elements!(storage, |elements| View::from_mut_slice(var.dims(), elements));
        outcome = view.map_err(|error| error.in_parameter(name).into()).and_then(|view| {
            let mut views = views;
            views[position] = Some(view);
            stacker::maybe_grow(FREE_STACK, MORE_STACK, || nest(rest, variables, views, bottom))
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

fn strided<'a, T: Element>(storage: &'a [T], place: &Layout) -> surefoot::Result<View<'a>> {
    let layout = layout::Layout::strided(place.dims(), place.stride())?;
    let elements = storage.get(place.start_offset()..).unwrap_or_default();
    ensure!(layout.span() <= elements.len(), InvalidInput, "{layout:?} overruns its storage");
    let region = Region { address: elements.as_ptr().expose_provenance(), dtype: T::DTYPE, layout };
    // SAFETY: every element lies in `storage`, which stays borrowed for as long as the view lives.
    unsafe { View::from_raw(cpu(), region, false) }
}
