//! Plans a batch of block inverses.

use surefoot_kernels::Result;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::{Batch, Device, InverseJob};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::linalg::pivot_tolerance;
use surefoot_kernels::region::Region;
use surefoot_kernels::tensor::Buffer;

use crate::launch::Grid;
use crate::source::Source;

/// The largest block that the registers of one thread block hold.
const MAX_SIDE: usize = 128;

/// The threads that share a block of this side: each has up to 32 elements of one column.
pub(crate) fn team(side: usize) -> usize {
    side * side.div_ceil(32)
}

/// Small blocks go several to a thread block.
pub(crate) fn threads(side: usize) -> usize {
    team(side).max(128)
}

pub(crate) fn fits(job: &InverseJob) -> bool {
    job.blocks.layout.shape()[1] <= MAX_SIDE
}

pub(crate) fn plan(jobs: &[&InverseJob]) -> Vec<Grid> {
    let mut grids = Vec::new();
    for &&InverseJob { ref out, ref blocks, ref statuses, damping } in jobs {
        let (dtype, count, n) = (blocks.dtype, blocks.layout.shape()[0], blocks.layout.shape()[1]);
        let side = n.next_power_of_two().max(4);
        let tolerance =
            if dtype == Dtype::F64 { pivot_tolerance::<f64>(n) } else { pivot_tolerance::<f32>(n) };
        let grid = Grid::of(&mut grids, Source::Inverse(dtype, side))
            .job(count.div_ceil(threads(side) / team(side)));
        grid.words([blocks.address, out.address, statuses.address, count, n])
            .real(dtype, damping)
            .real(dtype, tolerance);
    }
    grids
}

/// Has the CPU invert blocks that are too large for the kernel.
///
/// # Safety
/// The job's regions must be valid on `device`.
pub(crate) unsafe fn through_host(device: &dyn Device, job: &InverseJob) -> Result<()> {
    let bytes = |region: &Region| {
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut::<u8>(region.address),
            region.bytes().len(),
        )
    };
    let mut buffers = Vec::new();
    let mut fetch = |region: &Region| {
        let buffer = Buffer::zeros(cpu(), region.dtype, region.layout.shape())?;
        let copy = buffer.tensor().region().clone();
        buffers.push(buffer);
        // SAFETY: both regions are dense and equally long, and `buffers` keeps the copy.
        unsafe { device.download(region.address, &mut *bytes(&copy)) }.map(|()| copy)
    };
    let copy = InverseJob {
        out: fetch(&job.out)?,
        blocks: fetch(&job.blocks)?,
        statuses: fetch(&job.statuses)?,
        ..*job
    };
    // SAFETY: the copies are distinct buffers on the host, as long as the regions that they return to.
    unsafe {
        cpu().prepare(Batch::Inverse(vec![&copy]))?()?;
        device.upload(job.out.address, &*bytes(&copy.out))?;
        device.upload(job.statuses.address, &*bytes(&copy.statuses))
    }
}
