//! The block inverse on any device: as a job for a GPU, or else as a task for the host.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::workspaces::{Decomposition, Workspaces};
use super::{Op, Program, Runner, View};
use crate::device::InverseJob;
use crate::dtype::Dtype;
use crate::linalg::{
    BlockStatus, block_inverse_with_status, check_damping, count_blocks, name_faults,
};
use crate::tensor::Tensor;
use crate::vector::Real;
use crate::{Result, ensure};

impl Program {
    /// Inverts the symmetric positive-definite blocks of a row-major `[count, n, n]`, after adding
    /// `damping` to their diagonals. See [`InverseJob`] for `statuses` and for bad blocks.
    pub fn invert_blocks(&mut self, out: &View, statuses: &View, blocks: &View, damping: f64) {
        let (count, n, dtype) = (blocks.shape()[0], blocks.shape()[1], blocks.dtype());
        let views = [(out, true), (blocks, false), (statuses, true)];
        let needed = [(&[count, n, n][..], dtype), (&[count, n, n], dtype), (&[count], Dtype::F64)];
        assert_eq!(views.map(|(view, _)| (view.shape(), view.dtype())), needed);
        assert!(views.iter().all(|(view, _)| view.is_dense() && !view.is_empty()));
        assert!(!dtype.is_half() && (0.0..=dtype.limits().max).contains(&damping));
        if self.is_on_gpu {
            self.check_access(&views);
            let [out, statuses, blocks] = [out, statuses, blocks].map(View::clone);
            return self.ops.push(Op::Inverse(InverseJob { out, blocks, statuses, damping }));
        }
        let invert = if dtype == Dtype::F64 { invert::<f64> } else { invert::<f32> };
        // SAFETY: the addresses are those of the views, which have just been checked.
        let task = move |addresses: &[usize], workspaces: &mut [Workspaces]| unsafe {
            invert(addresses, (count, n), damping, &mut workspaces[0])
        };
        self.push_host(&views, dtype, vec![Decomposition::Blocks(count, n)], Box::new(task));
    }
}

/// # Safety
/// The addresses must be those of the output, the blocks and the statuses, dense and distinct.
unsafe fn invert<T: Real>(
    addresses: &[usize],
    (count, n): (usize, usize),
    damping: f64,
    workspaces: &mut Workspaces,
) -> Result<()> {
    let first = |index: usize| std::ptr::with_exposed_provenance_mut::<T>(addresses[index]);
    // SAFETY: as for this function.
    let (out, blocks, codes) = unsafe {
        let codes = from_raw_parts_mut(first(2).cast::<f64>(), count);
        (
            from_raw_parts_mut(first(0), count * n * n),
            from_raw_parts(first(1), count * n * n),
            codes,
        )
    };
    #[cfg(target_os = "linux")]
    map_pages(bytemuck::cast_slice_mut(out));
    codes.fill(0.0);
    let report = |index: usize, status| codes[index] = f64::from(status as u8);
    block_inverse_with_status(out, blocks, n, damping, workspaces.of(), report)
}

/// Maps the pages of an output in bulk. A new one would fault on each, which takes longer than
/// inverting small blocks.
#[cfg(target_os = "linux")]
fn map_pages(memory: &mut [u8]) {
    /// A whole number of pages, whatever their size.
    const PIECE: usize = 1 << 18;
    crate::cpu::prefer_huge_pages(memory.as_mut_ptr(), memory.len());
    let skipped = memory.as_ptr().align_offset(PIECE).min(memory.len());
    crate::pool::for_each(memory[skipped..].chunks_exact_mut(PIECE), |piece| {
        // SAFETY: the advice is for writable memory, and changes no contents. Old kernels decline it.
        unsafe { libc::madvise(piece.as_mut_ptr().cast(), PIECE, libc::MADV_POPULATE_WRITE) };
    });
}

/// [`block_inverse`](crate::linalg::block_inverse) of a row-major `[count, n, n]` tensor, into
/// another on the same device. It waits for the blocks' statuses.
pub fn block_inverse(
    runner: &mut Runner,
    out: Tensor<'_>,
    blocks: Tensor<'_>,
    damping: f64,
) -> Result<()> {
    let (shape, dtype) = (blocks.shape(), blocks.dtype());
    ensure!(
        matches!(shape, [_, rows, columns] if rows == columns),
        InvalidInput,
        "blocks must have the shape [count, n, n], not {shape:?}"
    );
    ensure!(!dtype.is_half(), Unsupported, "blocks must be f32 or f64, not {dtype}");
    ensure!(
        (out.shape(), out.dtype(), out.place()) == (shape, dtype, blocks.place())
            && out.is_writable(),
        InvalidInput,
        "the output must be writable, and have the blocks' shape, dtype and device"
    );
    let [to, from] = [&out, &blocks].map(Tensor::region);
    ensure!(
        to.layout.is_dense() && from.layout.is_dense() && !to.overlaps(from),
        InvalidInput,
        "the blocks and the output must be row-major, and apart"
    );
    let count = count_blocks(from.layout.len(), shape[1])?;
    check_damping(damping, dtype)?;

    let codes = runner.run_once([out, blocks], |program, [out, blocks]| {
        let statuses = program.output(&[count]);
        program.invert_blocks(out, &statuses, blocks, damping);
    })?;
    let Some(first) = codes.iter().position(|&code| code != 0.0) else { return Ok(()) };
    let faults = [BlockStatus::NotFinite, BlockStatus::NotSymmetric];
    let status = faults.into_iter().find(|&status| f64::from(status as u8) == codes[first]);
    name_faults(
        codes.iter().filter(|&&code| code != 0.0).count(),
        first,
        status.unwrap_or(BlockStatus::NotPositiveDefinite),
    )
}
