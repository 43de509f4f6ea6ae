//! Copies to the host that nothing waits for. The driver queues only those into pinned memory.

use std::sync::{Arc, Mutex};

use surefoot_kernels::Result;
use surefoot_kernels::device::Download;
use surefoot_kernels::pool::lock;

use super::driver::{Pinned, Stream};

/// The pinned buffers of one stream that are not in use. They are kept, since getting or freeing
/// one can wait for the GPU. One may still have a copy coming, which the stream ends before the next.
#[derive(Clone, Default)]
pub(super) struct PinnedPool(Arc<Mutex<Vec<Pinned>>>);

impl PinnedPool {
    pub fn download(&self, stream: Stream, bytes: usize) -> Result<Box<dyn Download>> {
        let mut spare = lock(&self.0);
        let pinned = match spare.iter().position(|pinned| pinned.capacity() >= bytes) {
            Some(index) => spare.swap_remove(index),
            None => Pinned::new(stream, bytes.next_power_of_two())?,
        };
        Ok(Box::new(QueuedDownload { pinned: Some(pinned), bytes, pool: self.clone() }))
    }
}

struct QueuedDownload {
    /// It is there until this is dropped.
    pinned: Option<Pinned>,
    bytes: usize,
    pool: PinnedPool,
}

impl QueuedDownload {
    fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("it has not been dropped")
    }
}

impl Download for QueuedDownload {
    unsafe fn start(&mut self, address: usize) -> Result<()> {
        let bytes = self.bytes;
        // SAFETY: the caller vouches for the source, and the buffer was chosen to fit.
        unsafe { self.pinned().queue_download(address, bytes) }
    }

    fn is_done(&self) -> bool {
        self.pinned.as_ref().is_some_and(Pinned::is_done)
    }

    fn wait(&mut self) -> Result<&[u8]> {
        let bytes = self.bytes;
        Ok(&self.pinned().wait()?[..bytes])
    }
}

impl Drop for QueuedDownload {
    fn drop(&mut self) {
        lock(&self.pool.0).extend(self.pinned.take());
    }
}
