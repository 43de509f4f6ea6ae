//! Single calls into NVIDIA's libraries.

mod cache;
mod cublas;
mod cusolver;
mod download;
mod driver;
mod library;
mod nvrtc;
mod upload;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use surefoot_kernels::Result;
use surefoot_kernels::device::Download;
use surefoot_kernels::pool::lock;

pub(crate) use cublas::{Gemm, Matrices, Trsm};
pub(crate) use cusolver::{Decomposition, Lapack};
pub use library::{add_library_folder, prefer_cuda_version};

use cublas::Blas;
use cusolver::Solver;
use download::PinnedPool;
use driver::{Driver, Stream};
use upload::UploadRing;

/// The number of GPUs that the driver sees: 0 if there is no driver, or it cannot start.
///
/// This starts the driver, which a child that is forked afterwards cannot use.
pub fn device_count() -> usize {
    Driver::get().and_then(Driver::device_count).unwrap_or(0)
}

/// A source of GPU memory other than the driver, such as a framework's cache.
///
/// # Safety
/// An allocation must be memory of the stream's GPU, aligned to 256 bytes, that later work on that
/// stream has to itself.
pub unsafe trait Allocator: Send + Sync {
    /// The address of so many bytes. A lack of them is an error of the kind `OutOfMemory`.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// Takes an allocation back. Work that is queued on the stream may still be using it.
    fn free(&self, address: usize);
}

/// A kernel that is ready to launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function(usize);

/// One stream of one GPU. Calls take effect in order.
pub(crate) struct Gpu {
    stream: Stream,
    allocator: Option<Box<dyn Allocator>>,
    blas: Mutex<Option<Blas>>,
    solver: Mutex<Option<Solver>>,
    uploads: Mutex<UploadRing>,
    downloads: PinnedPool,
}

/// Memory that is given back when this is dropped.
#[derive(Debug)]
pub(crate) struct Allocation {
    gpu: Arc<Gpu>,
    pub address: usize,
    pub bytes: usize,
}

impl Allocation {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Ok(Self { address: gpu.allocate(bytes)?, gpu: Arc::clone(gpu), bytes })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it.
        unsafe { self.gpu.free(self.address) };
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}, stream {:#x}", self.stream.architecture, self.stream.handle)
    }
}

impl Gpu {
    pub fn new(
        ordinal: usize,
        stream: usize,
        allocator: Option<Box<dyn Allocator>>,
    ) -> Result<Self> {
        let (stream, (blas, solver, downloads)) =
            (Stream::new(ordinal, stream)?, Default::default());
        Ok(Self {
            stream,
            allocator,
            blas,
            solver,
            uploads: UploadRing::new(stream)?.into(),
            downloads,
        })
    }

    /// Zeroed memory.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let address = match &self.allocator {
            Some(own) => own.allocate(bytes)?,
            None => self.stream.allocate(bytes)?,
        };
        // SAFETY: nothing else has the allocation.
        unsafe { self.clear(address, bytes).inspect_err(|_| self.free(address)) }?;
        Ok(address)
    }

    /// Frees memory once the work on it has finished.
    ///
    /// # Safety
    /// The address must come from `allocate`, and not be used again.
    pub unsafe fn free(&self, address: usize) {
        match &self.allocator {
            Some(own) => own.free(address),
            // SAFETY: as for this function.
            None => unsafe { self.stream.free(address) },
        }
    }

    /// # Safety
    /// The bytes must be the caller's to write.
    pub unsafe fn clear(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: as for this function.
        unsafe { self.stream.clear(address, bytes) }
    }

    /// Queues a copy. `source` may be reused as soon as this returns.
    ///
    /// # Safety
    /// The bytes at `address` must be the caller's to write.
    pub unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: as for this function.
        unsafe { lock(&self.uploads).upload(address, source) }
    }

    /// Waits for the stream, and copies.
    ///
    /// # Safety
    /// The bytes at `address` must be the caller's to read.
    pub unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()> {
        // SAFETY: as for this function.
        unsafe { self.stream.download(address, target) }
    }

    /// Gets what it takes to copy `bytes` to the host without waiting.
    pub fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>> {
        self.downloads.download(self.stream, bytes)
    }

    /// The kernel `extern "C" __global__ void entry(u64 table)` of a source.
    pub fn compile(&self, source: &str, entry: &str) -> Result<Function> {
        // Shared by the streams of a GPU, and by the entries of a source.
        static MODULES: Mutex<BTreeMap<(usize, String), usize>> = Mutex::new(BTreeMap::new());
        let key = (self.stream.context, source.to_owned());
        let known = lock(&MODULES).get(&key).copied();
        let load = || self.stream.load(&nvrtc::image(source, self.stream.architecture)?);
        let module = known.map_or_else(load, Ok)?;
        lock(&MODULES).insert(key, module);
        self.stream.function(module, entry).map(Function)
    }

    /// Queues a kernel on a line of blocks.
    ///
    /// # Safety
    /// `table` must lead to what the kernel expects, and that to memory that it may use.
    pub unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        table: usize,
    ) -> Result<()> {
        // SAFETY: as for this function.
        unsafe { self.stream.launch(function.0, blocks, threads, table) }
    }

    /// Starts cuBLAS on first use.
    pub fn with_blas<T>(&self, work: impl FnOnce(&Blas) -> Result<T>) -> Result<T> {
        match &mut *lock(&self.blas) {
            Some(blas) => work(blas),
            empty => work(empty.insert(Blas::new(self.stream)?)),
        }
    }

    /// Starts cuSOLVER on first use.
    pub fn with_solver<T>(&self, work: impl FnOnce(&Solver) -> Result<T>) -> Result<T> {
        match &mut *lock(&self.solver) {
            Some(solver) => work(solver),
            empty => work(empty.insert(Solver::new(self.stream)?)),
        }
    }
}
