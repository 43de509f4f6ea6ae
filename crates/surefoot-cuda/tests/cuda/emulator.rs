//! A [`Gpu`] made of host memory and the shim. Its addresses fault if host code follows them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use libloading::Library;
use surefoot::{Dtype, Result};
use surefoot_cuda::Cuda;
use surefoot_cuda::gpu::{Function, Gemm, Gpu, Matrices};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::Download;
use surefoot_kernels::ensure;

const DEVICE_BIT: usize = 1 << 62;
/// Bytes after each allocation that must stay zero.
const FENCE: usize = 256;

type Kernel = unsafe extern "C" fn(usize);
type Emulate = unsafe extern "C" fn(Kernel, u32, u32, usize, bool);

#[derive(Debug, Default)]
pub struct Emulator {
    backwards: bool,
    allocations: Mutex<BTreeMap<usize, usize>>,
    functions: Mutex<Vec<(Emulate, Kernel)>>,
    pub launches: AtomicUsize,
    pub downloads: AtomicUsize,
    /// How often the host has waited for a queued download that had not ended.
    pub waits: Arc<AtomicUsize>,
    /// While it is set, queued downloads end only when they are waited for.
    pub is_behind: Arc<AtomicBool>,
    pub compilations: AtomicUsize,
    pub tf32_products: AtomicUsize,
    pub fail_to_compile: AtomicBool,
    pub fail_to_launch: AtomicBool,
    pub garble_downloads: AtomicBool,
}

/// A GPU that runs its blocks and threads in ascending order, or in descending.
pub fn emulated(backwards: bool) -> (Cuda, Arc<Emulator>) {
    let emulator = Arc::new(Emulator { backwards, ..Emulator::default() });
    (Cuda::over(0, emulator.clone()), emulator)
}

impl Emulator {
    /// The host address of bytes that must lie within one allocation.
    fn host(&self, address: usize, bytes: usize) -> usize {
        let allocations = self.allocations.lock().unwrap();
        let (start, len) = allocations.range(..=address).next_back().expect("a device address");
        assert!(address + bytes <= start + len, "an access past the end of an allocation");
        address ^ DEVICE_BIT
    }

    pub fn live_allocations(&self) -> usize {
        self.allocations.lock().unwrap().len()
    }

    /// The textbook product on column-major arguments, rounded as the CPU device rounds.
    fn multiply<T: Copy + std::ops::Mul<Output = T>>(
        &self,
        gemm: &Gemm,
        narrow: fn(f64) -> T,
        fused: fn(T, T, T) -> T,
    ) {
        let [m, n, k] = gemm.sizes.map(|size| size as usize);
        let element = |matrices: Matrices, index: usize, shape: [usize; 2], at: [usize; 2]| {
            let (rows, [row, column]) =
                if matrices.transposed { (shape[1], [at[1], at[0]]) } else { (shape[0], at) };
            assert!(matrices.leading as usize >= rows, "cuBLAS refuses this leading dimension");
            let offset =
                index * matrices.stride as usize + column * matrices.leading as usize + row;
            std::ptr::with_exposed_provenance_mut::<T>(
                self.host(matrices.address + offset * size_of::<T>(), size_of::<T>()),
            )
        };
        assert!(!gemm.c.transposed);
        for (index, row, column) in
            (0..gemm.stack as usize * m * n).map(|at| (at / (m * n), at % m, at / m % n))
        {
            // SAFETY: `host` has checked each address.
            unsafe {
                let terms = (0..k).map(|p| {
                    (
                        *element(gemm.a, index, [m, k], [row, p]),
                        *element(gemm.b, index, [k, n], [p, column]),
                    )
                });
                let sum = terms.fold(narrow(0.0), |sum, (a, b)| fused(a, b, sum));
                let (c, alpha) =
                    (element(gemm.c, index, [m, n], [row, column]), narrow(gemm.alpha));
                *c = if gemm.beta == 0.0 {
                    alpha * sum
                } else {
                    fused(alpha, sum, narrow(gemm.beta) * *c)
                };
            }
        }
    }
}

impl Gpu for Emulator {
    fn allocate(&self, bytes: usize) -> Result<usize> {
        let address = cpu().allocate(bytes + FENCE)? | DEVICE_BIT;
        self.allocations.lock().unwrap().insert(address, bytes);
        Ok(address)
    }

    unsafe fn free(&self, address: usize) {
        let bytes = self.allocations.lock().unwrap().remove(&address).expect("a live allocation");
        let mut fence = [0; FENCE];
        // SAFETY: `allocate` made this with its fence.
        unsafe {
            cpu().download((address ^ DEVICE_BIT) + bytes, &mut fence).unwrap();
            cpu().free(address ^ DEVICE_BIT, bytes + FENCE);
        }
        assert!(fence == [0; FENCE], "a kernel wrote past the end of an allocation");
    }

    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: `host` checks the range.
        unsafe { cpu().upload(self.host(address, source.len()), source) }
    }

    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()> {
        self.downloads.fetch_add(1, Relaxed);
        // SAFETY: `host` checks the range.
        unsafe { cpu().download(self.host(address, target.len()), target) }?;
        if self.garble_downloads.load(Relaxed) {
            target.fill(0xff);
        }
        Ok(())
    }

    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>> {
        let (waits, is_behind) = (self.waits.clone(), self.is_behind.clone());
        Ok(Box::new(QueuedDownload { bytes: vec![0; bytes], waits, is_behind }))
    }

    fn compile(&self, source: &str, entry: &str) -> Result<Function> {
        ensure!(!self.fail_to_compile.load(Relaxed), Device, "no compiler");
        self.compilations.fetch_add(1, Relaxed);
        // SAFETY: the library was just built from the shim and a kernel with these signatures.
        let function = unsafe {
            let library =
                Box::leak(Box::new(Library::new(crate::compile::library(source)).unwrap()));
            (*library.get("emulate").unwrap(), *library.get(entry).unwrap())
        };
        let mut functions = self.functions.lock().unwrap();
        functions.push(function);
        Ok(Function(functions.len() - 1))
    }

    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        table: usize,
    ) -> Result<()> {
        // The shim's fibers and shared memory are static.
        static TURN: Mutex<()> = Mutex::new(());
        ensure!(!self.fail_to_launch.load(Relaxed), Device, "the launch failed");
        self.launches.fetch_add(1, Relaxed);
        let (emulate, kernel) = self.functions.lock().unwrap()[function.0];
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller vouches for the table.
        unsafe { emulate(kernel, blocks, threads, table, self.backwards) };
        Ok(())
    }

    fn prepare_gemm(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        self.tf32_products.fetch_add(gemm.tf32.into(), Relaxed);
        match gemm.dtype {
            Dtype::F64 => self.multiply(gemm, |x| x, f64::mul_add),
            _ => self.multiply(gemm, |x| x as f32, f32::mul_add),
        }
        Ok(())
    }
}

struct QueuedDownload {
    bytes: Vec<u8>,
    waits: Arc<AtomicUsize>,
    is_behind: Arc<AtomicBool>,
}

impl Download for QueuedDownload {
    unsafe fn start(&mut self, address: usize) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { cpu().download(address ^ DEVICE_BIT, &mut self.bytes) }
    }

    fn is_done(&self) -> bool {
        !self.is_behind.load(Relaxed)
    }

    fn wait(&mut self) -> Result<&[u8]> {
        self.waits.fetch_add((!self.is_done()).into(), Relaxed);
        Ok(&self.bytes)
    }
}
