//! cuBLAS, for matrix products and triangular solves.

use std::ffi::{c_char, c_int, c_void};

use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::{Result, error};

use super::driver::{Stream, out_of_memory};
use super::library::{bindings, by_preference, c_text, open};

const FILES: [&str; 2] = if cfg!(windows) {
    ["cublas64_12.dll", "cublas64_13.dll"]
} else {
    ["libcublas.so.12", "libcublas.so.13"]
};

bindings! {
    struct Cublas from open("cuBLAS", &by_preference(FILES), "install a CUDA build of PyTorch, the CUDA toolkit or `pip install nvidia-cublas`, and put its folder on the library path");
    fn cublasGetStatusString(c_int) -> *const c_char;
    fn cublasCreate_v2(*mut usize) -> c_int;
    fn cublasDestroy_v2(usize) -> c_int;
    fn cublasSetStream_v2(usize, usize) -> c_int;
    fn cublasSetMathMode(usize, c_int) -> c_int;
    fn cublasStrsm_v2(usize, c_int, c_int, c_int, c_int, c_int, c_int, *const f32, usize, c_int, usize, c_int) -> c_int;
    fn cublasDtrsm_v2(usize, c_int, c_int, c_int, c_int, c_int, c_int, *const f64, usize, c_int, usize, c_int) -> c_int;
    fn cublasGemmStridedBatchedEx(
        usize, c_int, c_int, c_int, c_int, c_int,
        *const c_void, usize, c_int, c_int, i64, usize, c_int, c_int, i64,
        *const c_void, usize, c_int, c_int, i64,
        c_int, c_int, c_int,
    ) -> c_int;
}

// From `library_types.h` and `cublas_api.h`.
const REAL_32F: c_int = 0;
const REAL_64F: c_int = 1;
const REAL_16F: c_int = 2;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DEFAULT_ALGORITHM: c_int = -1;
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
const ALLOC_FAILED: c_int = 3;
pub(super) const FILL_MODE_LOWER: c_int = 0;
const NON_UNIT: c_int = 0;

/// `c = alpha * op(a) * op(b) + beta * c` for a stack of column-major matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gemm {
    /// Whether `f32` inputs may be rounded to TF32.
    pub tf32: bool,
    /// The number of matrices.
    pub stack: i32,
    /// The rows of `c`, its columns, and the inner dimension.
    pub sizes: [i32; 3],
    pub alpha: f64,
    /// With 0, `c` is not read.
    pub beta: f64,
    /// `a`, `b` and `c`, which is never transposed.
    pub operands: [Matrices; 3],
}

/// One operand of a [`Gemm`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Matrices {
    pub dtype: Dtype,
    pub address: usize,
    /// Whether `op` transposes them.
    pub transposed: bool,
    /// Elements from one stored column to the next.
    pub leading: i32,
    /// Elements from one matrix to the next.
    pub stride: i64,
}

/// `x = inverse(L) x`, or `x = x inverse(L')`, for a lower triangle. Both are column-major, without gaps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trsm {
    pub dtype: Dtype,
    pub is_on_right: bool,
    /// The rows and columns of `x`.
    pub sizes: [i32; 2],
    pub triangle: usize,
    pub x: usize,
}

/// A handle that is bound to one stream, which is what makes cuBLAS repeatable.
pub(crate) struct Blas {
    cublas: &'static Cublas,
    stream: Stream,
    handle: usize,
}

impl Blas {
    pub(super) fn new(stream: Stream) -> Result<Self> {
        let (cublas, mut handle) = (Cublas::get()?, 0);
        // SAFETY: the call writes one handle.
        stream.enter(|| cublas.check("start", unsafe { (cublas.cublasCreate_v2)(&mut handle) }))?;
        let blas = Self { cublas, stream, handle };
        // SAFETY: the handle and the stream belong to the current context.
        stream.enter(|| unsafe {
            cublas.check("take the stream", (cublas.cublasSetStream_v2)(handle, stream.handle))?;
            let mode = DISALLOW_REDUCED_PRECISION_REDUCTION;
            cublas.check("keep sums wide", (cublas.cublasSetMathMode)(handle, mode))
        })?;
        Ok(blas)
    }

    pub unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let &Gemm { stack, sizes: [m, n, k], alpha, beta, operands: [a, b, c], tf32 } = gemm;
        let (doubles, singles) = ([alpha, beta], [alpha as f32, beta as f32]);
        let [alpha, beta] = match a.dtype {
            Dtype::F64 => doubles.each_ref().map(|x| std::ptr::from_ref(x).cast()),
            _ => singles.each_ref().map(|x| std::ptr::from_ref(x).cast()),
        };
        let [(input, compute), (output, _)] = [a, c].map(|matrices| match matrices.dtype {
            Dtype::F64 => (REAL_64F, COMPUTE_64F),
            Dtype::F16 => (REAL_16F, COMPUTE_32F),
            _ => (REAL_32F, if tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F }),
        });
        self.stream.enter(|| {
            // SAFETY: the caller vouches for the matrices, and the scalars are read before the return.
            #[rustfmt::skip]
            let status = unsafe {
                (self.cublas.cublasGemmStridedBatchedEx)(
                    self.handle, a.transposed.into(), b.transposed.into(), m, n, k,
                    alpha, a.address, input, a.leading, a.stride, b.address, input, b.leading, b.stride,
                    beta, c.address, output, c.leading, c.stride,
                    stack, compute, DEFAULT_ALGORITHM,
                )
            };
            self.cublas.check("multiply", status)
        })
    }

    pub unsafe fn trsm(
        &self,
        &Trsm { dtype, is_on_right, sizes: [m, n], triangle, x }: &Trsm,
    ) -> Result<()> {
        // `CUBLAS_SIDE_RIGHT` and `CUBLAS_OP_T` are both 1.
        let (Self { cublas, handle, .. }, right) = (self, c_int::from(is_on_right));
        let side = if is_on_right { n } else { m };
        self.stream.enter(|| {
            // SAFETY: as in `gemm`.
            #[rustfmt::skip]
            let status = unsafe { match dtype {
                Dtype::F64 => (cublas.cublasDtrsm_v2)(*handle, right, FILL_MODE_LOWER, right, NON_UNIT, m, n, &1.0, triangle, side, x, m),
                _ => (cublas.cublasStrsm_v2)(*handle, right, FILL_MODE_LOWER, right, NON_UNIT, m, n, &1.0, triangle, side, x, m),
            } };
            cublas.check("solve", status)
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
        match status {
            0 => Ok(()),
            ALLOC_FAILED => Err(out_of_memory(&format!("cuBLAS failed to {doing}"))),
            _ => Err(error!(Device, "cuBLAS failed to {doing}: {}", text())),
        }
    }
}
