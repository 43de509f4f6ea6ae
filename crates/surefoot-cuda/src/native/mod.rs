//! A real GPU. This is the only part of the crate that the tests cannot run without one.

mod cublas;
mod download;
mod driver;
mod library;
mod nvrtc;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use surefoot_kernels::Result;
use surefoot_kernels::device::Download;
use surefoot_kernels::pool::lock;

pub use library::add_library_folder;
pub use nvrtc::{Compiled, compile};

use crate::gpu::{Function, Gemm, Gpu};
use cublas::Blas;
use download::PinnedPool;
use driver::{Driver, Stream};

/// The number of GPUs that the driver sees: 0 if there is no driver, or it cannot start.
///
/// This starts the driver, which a child that is forked afterwards cannot use.
pub fn device_count() -> usize {
    Driver::get().and_then(Driver::device_count).unwrap_or(0)
}

pub(crate) struct Native {
    stream: Stream,
    blas: Mutex<Option<Blas>>,
    pinned: PinnedPool,
}

impl Native {
    pub fn new(ordinal: usize, stream: usize) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(ordinal, stream)?,
            blas: Mutex::new(None),
            pinned: PinnedPool::default(),
        })
    }

    fn with_blas(&self, work: impl FnOnce(&Blas) -> Result<()>) -> Result<()> {
        match &mut *lock(&self.blas) {
            Some(blas) => work(blas),
            empty => work(empty.insert(Blas::new(self.stream)?)),
        }
    }
}

impl fmt::Debug for Native {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}, stream {:#x}", self.stream.architecture, self.stream.handle)
    }
}

impl Gpu for Native {
    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.stream.allocate(bytes)
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the contracts are the same.
        unsafe { self.stream.free(address) }
    }

    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.stream.upload(address, source) }
    }

    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.stream.download(address, target) }
    }

    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>> {
        self.pinned.download(self.stream, bytes)
    }

    fn compile(&self, source: &str, entry: &str) -> Result<Function> {
        // Shared by the streams of a GPU, and by the entries of a source.
        static MODULES: Mutex<BTreeMap<(usize, String), usize>> = Mutex::new(BTreeMap::new());
        let (mut modules, key) = (lock(&MODULES), (self.stream.context, source.to_owned()));
        let module = match modules.get(&key) {
            Some(module) => *module,
            None => *modules
                .entry(key)
                .or_insert(self.stream.load(&compile(source, self.stream.architecture)?.cubin)?),
        };
        self.stream.function(module, entry).map(Function)
    }

    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        table: usize,
    ) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.stream.launch(function.0, blocks, threads, table) }
    }

    fn prepare_gemm(&self) -> Result<()> {
        self.with_blas(|_| Ok(()))
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        // SAFETY: the contracts are the same.
        self.with_blas(|blas| unsafe { blas.gemm(gemm) })
    }
}
