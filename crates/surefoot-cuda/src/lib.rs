//! Surefoot's optimizers on NVIDIA GPUs.
//!
//! Nothing of CUDA is needed to build this crate. The driver, NVRTC, cuBLAS and cuSOLVER are
//! loaded when first needed. Each kernel is compiled on first use, and kept on disk.
//!
//! ```no_run
//! use surefoot::{AdamW, Dtype, Optimizer, Param};
//! use surefoot_cuda::Cuda;
//!
//! # let (stream, weight_address, grad_address) = (0, 0, 0);
//! // SAFETY: the stream is one of GPU 0, and outlives the optimizer.
//! let gpu = unsafe { Cuda::new(0, stream) }?;
//! let mut optimizer = Optimizer::new(AdamW::new())?;
//! // SAFETY: each address leads to 768 x 768 `f32` on GPU 0, used only on this stream.
//! let weight = unsafe { gpu.tensor_mut(weight_address, Dtype::F32, &[768, 768], None) }?;
//! let grad = unsafe { gpu.tensor(grad_address, Dtype::F32, &[768, 768], None) }?;
//! optimizer.step([Param::from_tensors("fc.weight", weight, Some(grad))])?;
//! # Ok::<(), surefoot::Error>(())
//! ```

mod device;
mod inverse;
mod launch;
mod linalg;
mod margins;
mod native;
mod print;
mod product;
mod queue;
mod signature;
mod source;
mod sweep;
mod vectors;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use surefoot_kernels::Result;
use surefoot_kernels::device::Device;
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::layout::Layout;
use surefoot_kernels::program::{Runner, block_inverse};
use surefoot_kernels::region::Region;
use surefoot_kernels::tensor::Tensor;

pub use native::{Allocator, add_library_folder, device_count, prefer_cuda_version};

use queue::Queue;

/// One stream of one GPU. Keep it from step to step, since it holds the compiled kernels.
///
/// A step queues its work on the stream and returns. `docs/cuda.md` lists the few that wait.
#[derive(Debug)]
pub struct Cuda {
    queue: Arc<Queue>,
    device: Arc<dyn Device>,
    runner: Mutex<Runner>,
}

impl Cuda {
    /// The GPU with this ordinal, in its primary context, which is the one that the CUDA runtime
    /// uses.
    ///
    /// # Safety
    /// `stream` must be 0, for the default stream, or a `CUstream` of that context that outlives
    /// this value and every optimizer that has stepped on it.
    pub unsafe fn new(ordinal: usize, stream: usize) -> Result<Self> {
        Ok(Self::over(ordinal, native::Gpu::new(ordinal, stream, None)?))
    }

    /// As [`new`](Self::new), with state and scratch from an allocator of your own.
    ///
    /// # Safety
    /// As for `new`.
    pub unsafe fn with_allocator(
        ordinal: usize,
        stream: usize,
        allocator: impl Allocator + 'static,
    ) -> Result<Self> {
        Ok(Self::over(ordinal, native::Gpu::new(ordinal, stream, Some(Box::new(allocator)))?))
    }

    fn over(ordinal: usize, gpu: native::Gpu) -> Self {
        let queue = Arc::new(Queue::new(ordinal, gpu));
        Self { device: queue.clone(), queue, runner: Mutex::default() }
    }

    /// Lets the matrix methods' `f32` products round their inputs to TF32, which is several times
    /// faster and keeps 10 bits of fraction. It is off at first.
    pub fn allow_tf32(&self, allow: bool) {
        self.queue.tf32.store(allow, Relaxed);
    }

    /// A read-only tensor at a device address. `strides` count elements; `None` means row-major.
    ///
    /// # Safety
    /// The elements must lie in memory of this GPU, and stay allocated and unchanged until the work
    /// that is queued on them has finished. Work that comes later on the same stream is safe.
    pub unsafe fn tensor(
        &self,
        address: usize,
        dtype: Dtype,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Tensor<'_>> {
        // SAFETY: as for this function.
        unsafe { Tensor::from_raw(&self.device, region(address, dtype, shape, strides)?, false) }
    }

    /// As [`tensor`](Self::tensor), but writable.
    ///
    /// # Safety
    /// As for `tensor`, and nothing else may read the elements meanwhile.
    pub unsafe fn tensor_mut(
        &self,
        address: usize,
        dtype: Dtype,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Tensor<'_>> {
        // SAFETY: as for this function.
        unsafe { Tensor::from_raw(&self.device, region(address, dtype, shape, strides)?, true) }
    }

    /// Inverts each block of a row-major `[count, n, n]` tensor after adding `damping` to its
    /// diagonal, as `surefoot::linalg::block_inverse` does, and waits to hear of bad blocks.
    pub fn block_inverse(&self, out: Tensor<'_>, blocks: Tensor<'_>, damping: f64) -> Result<()> {
        block_inverse(&mut surefoot_kernels::pool::lock(&self.runner), out, blocks, damping)
    }

    #[doc(hidden)]
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }
}

fn region(
    address: usize,
    dtype: Dtype,
    shape: &[usize],
    strides: Option<&[usize]>,
) -> Result<Region> {
    let layout =
        strides.map_or_else(|| Layout::dense(shape), |strides| Layout::strided(shape, strides))?;
    Ok(Region { address, dtype, layout })
}
