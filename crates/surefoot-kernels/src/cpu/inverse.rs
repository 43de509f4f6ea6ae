//! Block inverses as a device's job.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::pointer;
use crate::Result;
use crate::device::InverseJob;
use crate::dtype::Dtype;
use crate::linalg::{BlockStatus, Workspace, block_inverse_with_status};
use crate::vector::Real;

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(jobs: &[&InverseJob]) -> Result<()> {
    let (mut singles, mut doubles) = (Workspace::<f32>::default(), Workspace::<f64>::default());
    // SAFETY: as for this function.
    jobs.iter().try_for_each(|job| unsafe {
        if job.blocks.dtype == Dtype::F64 {
            invert(job, &mut doubles)
        } else {
            invert(job, &mut singles)
        }
    })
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
