//! The host as a [`Device`].

mod draws;
mod inverse;
mod margins;
mod pair;
mod product;
mod stage;
mod sweep;
pub(crate) mod tile;
mod vectors;

use std::alloc;
use std::sync::{Arc, LazyLock};

use crate::device::{Batch, Device, DeviceId, Launch};
use crate::{Result, error, settings};

/// The host.
pub fn cpu() -> &'static Arc<dyn Device> {
    static CPU: LazyLock<Arc<dyn Device>> = LazyLock::new(|| Arc::new(Cpu));
    &CPU
}

#[derive(Debug)]
struct Cpu;

/// The bytes in a cache line. Memory is aligned to it, so that no vector straddles two.
const LINE: usize = 64;

/// Work on fewer elements than this is not worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 15;

#[inline(always)]
fn pointer<T>(address: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address)
}

// SAFETY: its addresses are the host's, and each job touches only its own regions.
unsafe impl Device for Cpu {
    fn id(&self) -> DeviceId {
        DeviceId::Cpu
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let layout = alloc::Layout::from_size_align(bytes, LINE).ok().filter(|_| bytes > 0);
        // SAFETY: the size is not zero.
        let address =
            layout.map(|layout| unsafe { alloc::alloc_zeroed(layout) }.expose_provenance());
        address
            .filter(|&address| address != 0)
            .ok_or_else(|| error!(OutOfMemory, "cannot allocate {bytes} bytes"))
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        // SAFETY: `allocate` returned this address for this layout.
        unsafe {
            alloc::dealloc(pointer(address), alloc::Layout::from_size_align_unchecked(bytes, LINE))
        }
    }

    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the target.
        unsafe { pointer::<u8>(address).copy_from(source.as_ptr(), source.len()) };
        Ok(())
    }

    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { pointer::<u8>(address).copy_to(target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    unsafe fn prepare<'a>(&'a self, batch: Batch<'a>) -> Result<Launch<'a>> {
        settings::check()?;
        // SAFETY: the caller's contract is that of each of these.
        Ok(Box::new(move || unsafe {
            match batch {
                Batch::Sweep(kernel, jobs) => sweep::run(kernel, &jobs),
                Batch::Margins(jobs) => margins::run(&jobs),
                Batch::Product(jobs) => product::run(&jobs),
                Batch::Inverse(jobs) => inverse::run(&jobs),
            }
        }))
    }
}
