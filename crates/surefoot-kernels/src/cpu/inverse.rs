//! Block inverses as a device's job.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::pointer;
use crate::Result;
use crate::device::{InverseJob, Launch};
use crate::dtype::Dtype;
use crate::linalg::{BlockStatus, Workspace, block_inverse_with_status};
use crate::vector::Real;

type Workspaces = (Workspace<f32>, Workspace<f64>);

/// Gets the workspace now, so that the launch cannot run out of memory.
///
/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn prepare(jobs: Vec<&InverseJob>) -> Result<Launch<'_>> {
    let shared = shared_workspaces();
    let (mut singles, mut doubles) = shared.take();
    let reserved = jobs.iter().try_for_each(|job| {
        let (count, n) = (job.statuses.layout.len(), job.blocks.layout.shape()[1]);
        match job.blocks.dtype {
            Dtype::F64 => doubles.reserve_blocks(count, n),
            _ => singles.reserve_blocks(count, n),
        }
    });
    shared.set((singles, doubles));
    reserved?;
    Ok(Box::new(move || {
        let (mut singles, mut doubles) = shared.take();
        // SAFETY: as for this function.
        let outcome = jobs.iter().try_for_each(|job| unsafe {
            match job.blocks.dtype {
                Dtype::F64 => invert(job, &mut doubles),
                _ => invert(job, &mut singles),
            }
        });
        shared.set((singles, doubles));
        outcome
    }))
}

/// The launches that a thread has waiting run in turn, so they need only one. It ends with the last.
fn shared_workspaces() -> Rc<Cell<Workspaces>> {
    thread_local!(static SHARED: Cell<Weak<Cell<Workspaces>>> = const { Cell::new(Weak::new()) });
    let shared = SHARED.take().upgrade().unwrap_or_default();
    SHARED.set(Rc::downgrade(&shared));
    shared
}

unsafe fn invert<T: Real>(job: &InverseJob, workspace: &mut Workspace<T>) -> Result<()> {
    let (len, count, n) =
        (job.blocks.layout.len(), job.statuses.layout.len(), job.blocks.layout.shape()[1]);
    // SAFETY: the regions are dense, distinct and of these types.
    let (out, blocks, codes) = unsafe {
        (
            from_raw_parts_mut(pointer::<T>(job.out.address), len),
            from_raw_parts(pointer::<T>(job.blocks.address), len),
            from_raw_parts_mut(pointer::<f64>(job.statuses.address), count),
        )
    };
    #[cfg(target_os = "linux")]
    map_pages(bytemuck::cast_slice_mut(out));
    let mut statuses = vec![BlockStatus::Done; count];
    block_inverse_with_status(out, &mut statuses, blocks, n, job.damping, workspace)?;
    codes.iter_mut().zip(statuses).for_each(|(code, status)| *code = (status as u8).into());
    Ok(())
}

/// Maps the pages of an output in bulk. A new one would fault on each, which takes longer than
/// inverting small blocks.
#[cfg(target_os = "linux")]
fn map_pages(memory: &mut [u8]) {
    /// A whole number of pages, whatever their size.
    const PIECE: usize = 1 << 18;
    super::prefer_huge_pages(memory.as_mut_ptr(), memory.len());
    let skipped = memory.as_ptr().align_offset(PIECE).min(memory.len());
    crate::pool::for_each(memory[skipped..].chunks_exact_mut(PIECE), |piece| {
        // SAFETY: the advice is for writable memory, and changes no contents. Old kernels decline it.
        unsafe { libc::madvise(piece.as_mut_ptr().cast(), PIECE, libc::MADV_POPULATE_WRITE) };
    });
}
