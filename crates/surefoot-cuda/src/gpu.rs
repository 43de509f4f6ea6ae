//! The seam between what is tested everywhere and what only a GPU can check.
//!
//! Above it are the kernels, their launches and their arguments. Below it are single calls into
//! NVIDIA's libraries, or in tests an emulator.

use std::fmt::Debug;

use surefoot_kernels::Result;
use surefoot_kernels::device::Download;
use surefoot_kernels::dtype::Dtype;

/// A kernel that is ready to launch.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub usize);

/// One stream of one GPU. Calls take effect in order.
pub trait Gpu: Debug + Send + Sync {
    /// Zeroed memory.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// Frees memory once the work on it has finished.
    ///
    /// # Safety
    /// The address must come from `allocate`, and not be used again.
    unsafe fn free(&self, address: usize);

    /// Queues a copy. `source` may be reused as soon as this returns.
    ///
    /// # Safety
    /// The bytes at `address` must be the caller's to write.
    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()>;

    /// Waits for the stream, and copies.
    ///
    /// # Safety
    /// The bytes at `address` must be the caller's to read.
    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()>;

    /// Gets what it takes to copy `bytes` to the host without waiting.
    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>>;

    /// The kernel `extern "C" __global__ void entry(u64 table)` of a source.
    fn compile(&self, source: &str, entry: &str) -> Result<Function>;

    /// Queues a kernel on a line of blocks.
    ///
    /// # Safety
    /// `table` must lead to what the kernel expects, and that to memory that it may use.
    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        table: usize,
    ) -> Result<()>;

    /// Sees that `gemm` can be called.
    fn prepare_gemm(&self) -> Result<()>;

    /// Queues a product.
    ///
    /// # Safety
    /// The matrices must be the caller's to read, and `c` to write.
    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()>;
}

/// `c = alpha * op(a) * op(b) + beta * c` for a stack of column-major matrices, as cuBLAS takes it.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// `F32` or `F64`.
    pub dtype: Dtype,
    /// Whether inputs may be rounded to TF32.
    pub tf32: bool,
    /// The number of matrices.
    pub stack: i32,
    /// The rows of `c`, its columns, and the inner dimension.
    pub sizes: [i32; 3],
    /// Multiplies the product.
    pub alpha: f64,
    /// Multiplies what `c` held. With 0, `c` is not read.
    pub beta: f64,
    /// The left operand.
    pub a: Matrices,
    /// The right operand.
    pub b: Matrices,
    /// The result. It is never transposed.
    pub c: Matrices,
}

/// One operand of a [`Gemm`].
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    /// Where the first starts.
    pub address: usize,
    /// Whether `op` transposes them.
    pub transposed: bool,
    /// Elements from one stored column to the next.
    pub leading: i32,
    /// Elements from one matrix to the next.
    pub stride: i64,
}
