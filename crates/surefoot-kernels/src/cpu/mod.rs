//! The host as a [`Device`].

mod margins;
mod product;
mod route;
mod scaled;
mod selection;
mod stage;
mod sweep;
mod vectors;
mod worker;

use std::alloc;
use std::sync::{Arc, LazyLock};

use crate::device::{Batch, Device, DeviceId, Download, Launch};
use crate::isa::LINE;
use crate::{Result, error, settings};

/// The host.
pub fn cpu() -> &'static Arc<dyn Device> {
    static CPU: LazyLock<Arc<dyn Device>> = LazyLock::new(|| Arc::new(Cpu));
    &CPU
}

#[derive(Debug)]
struct Cpu;

/// Work on fewer elements than this is not worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 15;

#[inline(always)]
fn pointer<T>(address: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address)
}

/// A stream through small pages misses the address cache every 4 KiB, which is costly in a virtual
/// machine. Only whole huge pages are asked for, so no memory is added.
#[cfg(target_os = "linux")]
pub(crate) fn prefer_huge_pages(memory: *mut u8, bytes: usize) {
    const HUGE: usize = 2 << 20;
    let skipped = memory.align_offset(HUGE).min(bytes);
    let whole = (bytes - skipped) / HUGE * HUGE;
    if whole > 0 {
        // SAFETY: the range lies in the allocation, and the advice changes no contents. It may be
        // declined, which only costs speed.
        unsafe { libc::madvise(memory.add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

// SAFETY: its addresses are the host's, and each job touches only its own regions.
unsafe impl Device for Cpu {
    fn id(&self) -> DeviceId {
        DeviceId::Cpu
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let layout = alloc::Layout::from_size_align(bytes, LINE).ok().filter(|_| bytes > 0);
        // SAFETY: the size is not zero.
        let memory =
            layout.map(|layout| unsafe { alloc::alloc(layout) }).filter(|memory| !memory.is_null());
        let memory = memory.ok_or_else(|| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        #[cfg(target_os = "linux")]
        prefer_huge_pages(memory, bytes);
        // SAFETY: these bytes were just allocated.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory.expose_provenance())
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

    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>> {
        Ok(Box::new(ImmediateDownload(vec![0; bytes])))
    }

    unsafe fn prepare<'a>(&'a self, batch: Batch<'a>) -> Result<Launch<'a>> {
        settings::check()?;
        // SAFETY: the caller's contract is that of each of these.
        Ok(Box::new(move || unsafe {
            match batch {
                Batch::Sweep(kernel, jobs) => sweep::run(kernel, &jobs),
                Batch::Margins(jobs) => margins::run(&jobs),
                Batch::Product(jobs) => product::run(&jobs),
                Batch::Inverse(_) | Batch::Linalg(_) | Batch::Total(_) => {
                    unreachable!("a job for a GPU")
                }
            }
            Ok(())
        }))
    }
}

/// The host has no queue, so its copy ends as it starts.
struct ImmediateDownload(Vec<u8>);

impl Download for ImmediateDownload {
    unsafe fn start(&mut self, address: usize) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { Cpu.download(address, &mut self.0) }
    }

    fn is_done(&self) -> bool {
        true
    }

    fn wait(&mut self) -> Result<&[u8]> {
        Ok(&self.0)
    }
}
