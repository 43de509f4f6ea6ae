//! Copies to the GPU that never wait for it. A copy from pageable memory may.

use surefoot_kernels::Result;

use super::driver::{Pinned, Stream};

const SEGMENT_BYTES: usize = 1 << 20;

/// Pinned memory that is filled round and round. The host waits only if it gets a whole turn ahead.
pub(super) struct UploadRing {
    /// The first is being filled.
    segments: [Pinned; 4],
    used: usize,
}

impl UploadRing {
    pub fn new(stream: Stream) -> Result<Self> {
        let segment = || Pinned::new(stream, SEGMENT_BYTES);
        Ok(Self { segments: [segment()?, segment()?, segment()?, segment()?], used: 0 })
    }

    /// # Safety
    /// The bytes at `address` must be the caller's to write.
    pub unsafe fn upload(&mut self, address: usize, source: &[u8]) -> Result<()> {
        for (piece, address) in source.chunks(SEGMENT_BYTES).zip((address..).step_by(SEGMENT_BYTES))
        {
            if self.used + piece.len() > SEGMENT_BYTES {
                self.segments[0].record()?;
                self.segments[1].wait()?;
                self.segments.rotate_left(1);
                self.used = 0;
            }
            // SAFETY: as for this function. This part of the segment is unused since the wait.
            unsafe { self.segments[0].queue_upload(address, self.used, piece) }?;
            self.used += piece.len().next_multiple_of(64);
        }
        Ok(())
    }
}
