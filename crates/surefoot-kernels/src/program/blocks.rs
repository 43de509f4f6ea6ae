//! The block inverse of tensors on any device.

use super::{Program, Runner};
use crate::formula::GradientScale;
use crate::linalg::{BlockStatus, check_damping, count_blocks, name_faults};
use crate::tensor::Tensor;
use crate::{Result, ensure};

impl Runner {
    /// [`block_inverse`](crate::linalg::block_inverse) of a row-major `[count, n, n]` tensor, into
    /// another on the same device. It waits for the blocks' statuses.
    pub fn block_inverse(
        &mut self,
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

        let mut program = Program::new(blocks.device(), GradientScale::NONE);
        let (out, statuses, blocks) =
            (program.bind(out), program.output(&[count]), program.bind(blocks));
        program.invert_blocks(&out, &statuses, &blocks, damping);
        let codes = self.run(vec![program])?.outputs;
        let Some(first) = codes.iter().position(|&code| code != 0.0) else { return Ok(()) };
        let faults = [BlockStatus::NotFinite, BlockStatus::NotSymmetric];
        let status = faults.into_iter().find(|&status| f64::from(status as u8) == codes[first]);
        name_faults(
            codes.iter().filter(|&&code| code != 0.0).count(),
            first,
            status.unwrap_or(BlockStatus::NotPositiveDefinite),
        )
    }
}
