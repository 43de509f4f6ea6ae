//! cuBLAS, for matrix products.

use std::ffi::{c_char, c_int, c_void};

use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::{Result, ensure};

use super::driver::Stream;
use super::library::{bindings, c_text, open};
use crate::gpu::Gemm;

const FILES: &[&str] = if cfg!(windows) {
    &["cublas64_13.dll", "cublas64_12.dll"]
} else {
    &["libcublas.so.13", "libcublas.so.12"]
};

bindings! {
    struct Cublas from open("cuBLAS", FILES, "install a CUDA build of PyTorch, the CUDA toolkit or `pip install nvidia-cublas`, and put its folder on the library path");
    fn cublasGetStatusString(c_int) -> *const c_char;
    fn cublasCreate_v2(*mut usize) -> c_int;
    fn cublasDestroy_v2(usize) -> c_int;
    fn cublasSetStream_v2(usize, usize) -> c_int;
    fn cublasGemmStridedBatchedEx(
        usize, c_int, c_int, c_int, c_int, c_int,
        *const c_void, usize, c_int, c_int, i64, usize, c_int, c_int, i64,
        *const c_void, usize, c_int, c_int, i64,
        c_int, c_int, c_int,
    ) -> c_int;
}

// From `cudaDataType`, `cublasComputeType_t` and `cublasGemmAlgo_t`.
const REAL_32F: c_int = 0;
const REAL_64F: c_int = 1;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DEFAULT_ALGORITHM: c_int = -1;

/// A handle that is bound to one stream, which is what makes cuBLAS repeatable.
pub(super) struct Blas {
    cublas: &'static Cublas,
    stream: Stream,
    handle: usize,
}

impl Blas {
    pub fn new(stream: Stream) -> Result<Self> {
        let (cublas, mut handle) = (Cublas::get()?, 0);
        // SAFETY: the call writes one handle.
        stream.enter(|| cublas.check("start", unsafe { (cublas.cublasCreate_v2)(&mut handle) }))?;
        let blas = Self { cublas, stream, handle };
        stream.enter(|| {
            // SAFETY: the handle and the stream belong to the current context.
            cublas.check("take the stream", unsafe {
                (cublas.cublasSetStream_v2)(handle, stream.handle)
            })
        })?;
        Ok(blas)
    }

    pub unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let &Gemm { stack, sizes: [m, n, k], alpha, beta, a, b, c, .. } = gemm;
        let (doubles, singles) = ([alpha, beta], [alpha as f32, beta as f32]);
        let (kind, compute, [alpha, beta]) = match gemm.dtype {
            Dtype::F64 => {
                (REAL_64F, COMPUTE_64F, doubles.each_ref().map(|x| std::ptr::from_ref(x).cast()))
            }
            _ => {
                let compute = if gemm.tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F };
                (REAL_32F, compute, singles.each_ref().map(|x| std::ptr::from_ref(x).cast()))
            }
        };
        self.stream.enter(|| {
            // SAFETY: the caller vouches for the matrices, and the scalars are read before the return.
            #[rustfmt::skip]
            let status = unsafe {
                (self.cublas.cublasGemmStridedBatchedEx)(
                    self.handle, a.transposed.into(), b.transposed.into(), m, n, k,
                    alpha, a.address, kind, a.leading, a.stride, b.address, kind, b.leading, b.stride,
                    beta, c.address, kind, c.leading, c.stride,
                    stack, compute, DEFAULT_ALGORITHM,
                )
            };
            self.cublas.check("multiply", status)
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. A failure means that its context is already gone.
        let _ = self.stream.enter(|| Ok(unsafe { (self.cublas.cublasDestroy_v2)(self.handle) }));
    }
}

impl Cublas {
    fn check(&self, doing: &str, status: c_int) -> Result<()> {
        // SAFETY: cuBLAS returns a static string for any status.
        let text = || unsafe { c_text((self.cublasGetStatusString)(status)) };
        ensure!(
            status == 0,
            Device,
            "cuBLAS failed to {doing}: {}; check that the GPU has free memory",
            text()
        );
        Ok(())
    }
}
