//! What a device must do.

mod jobs;
mod vectors;

use std::fmt::{self, Debug};

pub(crate) use jobs::JobCalls;
pub use jobs::{
    Batch, InverseJob, Jobs, LinalgJob, MarginsJob, ProductForm, ProductJob, Routine, Rows, Stack,
    SumPlace, SweepJob, TotalJob,
};
pub use vectors::{Extent, SPAN, SPAN_LANES, Vectors, Work};

use crate::Result;

/// An address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    /// The host.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DeviceId::Cpu => f.write_str("cpu"),
            DeviceId::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Memory, and the few operations that every method is made of. Work happens in the order given,
/// though not necessarily before the call returns.
///
/// # Safety
/// Buffers and tensors rely on each method doing just what it says.
pub unsafe trait Device: Vectors + Debug + Send + Sync {
    /// Whose addresses this device understands.
    fn id(&self) -> DeviceId;

    /// The address of `bytes` (not 0) new bytes, all zero and aligned to 64.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// Gives back an allocation.
    ///
    /// # Safety
    /// The arguments must be those of a live allocation of this device, which is not used again.
    unsafe fn free(&self, address: usize, bytes: usize);

    /// Copies from the host.
    ///
    /// # Safety
    /// The bytes at `address` must be this device's, and the caller's to write.
    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()>;

    /// Copies to the host, after all earlier work.
    ///
    /// # Safety
    /// The bytes at `address` must be this device's, and the caller's to read.
    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()>;

    /// Gets what it takes to copy `bytes` (not 0) to the host without waiting.
    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>>;

    /// Does all that can be refused, such as compiling and allocating, and writes to no view.
    ///
    /// # Safety
    /// Every view of every call must stay valid on this device until the launch has run or is
    /// dropped. One that is written may overlap no other in the batch.
    unsafe fn prepare<'a>(&'a self, batch: Batch<'a>) -> Result<Launch<'a>>;
}

/// A copy to the host that is queued like other work, and read later.
pub trait Download: Send + Sync {
    /// Queues the copy.
    ///
    /// # Safety
    /// The bytes at `address` must be the device's, and the caller's to read.
    unsafe fn start(&mut self, address: usize) -> Result<()>;

    /// Whether [`wait`](Self::wait) would return at once.
    fn is_done(&self) -> bool;

    /// The bytes, once the copy and all earlier work have ended.
    fn wait(&mut self) -> Result<&[u8]>;
}

/// Prepared work. It fails only if the device does.
pub type Launch<'a> = Box<dyn FnOnce() -> Result<()> + 'a>;
