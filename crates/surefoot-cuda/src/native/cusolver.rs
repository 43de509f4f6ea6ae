//! cuSOLVER, for decompositions.

use std::ffi::c_int;

use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::{Result, error};

use super::cublas::FILL_MODE_LOWER as LOWER;
use super::driver::{Stream, out_of_memory};
use super::library::{bindings, by_preference, open};

/// Its own version is one behind CUDA's.
const FILES: [&str; 2] = if cfg!(windows) {
    ["cusolver64_11.dll", "cusolver64_12.dll"]
} else {
    ["libcusolver.so.11", "libcusolver.so.12"]
};

bindings! {
    struct Cusolver from open("cuSOLVER", &by_preference(FILES), "install a CUDA build of PyTorch, the CUDA toolkit or `pip install nvidia-cusolver`, and put its folder on the library path");
    fn cusolverDnCreate(*mut usize) -> c_int;
    fn cusolverDnDestroy(usize) -> c_int;
    fn cusolverDnSetStream(usize, usize) -> c_int;
    fn cusolverDnSgeqrf_bufferSize(usize, c_int, c_int, usize, c_int, *mut c_int) -> c_int;
    fn cusolverDnSgeqrf(usize, c_int, c_int, usize, c_int, usize, usize, c_int, usize) -> c_int;
    fn cusolverDnDgeqrf_bufferSize(usize, c_int, c_int, usize, c_int, *mut c_int) -> c_int;
    fn cusolverDnDgeqrf(usize, c_int, c_int, usize, c_int, usize, usize, c_int, usize) -> c_int;
    fn cusolverDnSorgqr_bufferSize(usize, c_int, c_int, c_int, usize, c_int, usize, *mut c_int) -> c_int;
    fn cusolverDnSorgqr(usize, c_int, c_int, c_int, usize, c_int, usize, usize, c_int, usize) -> c_int;
    fn cusolverDnDorgqr_bufferSize(usize, c_int, c_int, c_int, usize, c_int, usize, *mut c_int) -> c_int;
    fn cusolverDnDorgqr(usize, c_int, c_int, c_int, usize, c_int, usize, usize, c_int, usize) -> c_int;
    fn cusolverDnSsyevd_bufferSize(usize, c_int, c_int, c_int, usize, c_int, usize, *mut c_int) -> c_int;
    fn cusolverDnSsyevd(usize, c_int, c_int, c_int, usize, c_int, usize, usize, c_int, usize) -> c_int;
    fn cusolverDnDsyevd_bufferSize(usize, c_int, c_int, c_int, usize, c_int, usize, *mut c_int) -> c_int;
    fn cusolverDnDsyevd(usize, c_int, c_int, c_int, usize, c_int, usize, usize, c_int, usize) -> c_int;
    fn cusolverDnSpotrf_bufferSize(usize, c_int, c_int, usize, c_int, *mut c_int) -> c_int;
    fn cusolverDnSpotrf(usize, c_int, c_int, usize, c_int, usize, c_int, usize) -> c_int;
    fn cusolverDnDpotrf_bufferSize(usize, c_int, c_int, usize, c_int, *mut c_int) -> c_int;
    fn cusolverDnDpotrf(usize, c_int, c_int, usize, c_int, usize, c_int, usize) -> c_int;
    fn cusolverDnSpotri_bufferSize(usize, c_int, c_int, usize, c_int, *mut c_int) -> c_int;
    fn cusolverDnSpotri(usize, c_int, c_int, usize, c_int, usize, c_int, usize) -> c_int;
    fn cusolverDnDpotri_bufferSize(usize, c_int, c_int, usize, c_int, *mut c_int) -> c_int;
    fn cusolverDnDpotri(usize, c_int, c_int, usize, c_int, usize, c_int, usize) -> c_int;
}

// From `cusolver_common.h`.
const ALLOC_FAILED: c_int = 2;
const WITH_VECTORS: c_int = 1;

/// The routines, by LAPACK's names. Those for symmetric matrices use the lower triangle.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lapack {
    /// QR, as reflectors.
    Geqrf,
    /// Q from those.
    Orgqr,
    /// Eigenvalues and eigenvectors.
    Syevd,
    /// The Cholesky factor.
    Potrf,
    /// The inverse from that.
    Potri,
}

/// A routine, in place on a column-major matrix without gaps that is no wider than it is tall.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decomposition {
    pub routine: Lapack,
    pub dtype: Dtype,
    pub sizes: [i32; 2],
    pub matrix: usize,
    /// One number for each column: the reflectors' factors, or the eigenvalues.
    pub values: usize,
    /// An `int` that is 0 on success.
    pub info: usize,
    /// The workspace's address, and its length in elements.
    pub workspace: (usize, i32),
}

/// A handle that is bound to one stream.
pub(crate) struct Solver {
    library: &'static Cusolver,
    stream: Stream,
    handle: usize,
}

impl Solver {
    pub(super) fn new(stream: Stream) -> Result<Self> {
        let (library, mut handle) = (Cusolver::get()?, 0);
        // SAFETY: the call writes one handle.
        stream.enter(|| check("start", unsafe { (library.cusolverDnCreate)(&mut handle) }))?;
        let solver = Self { library, stream, handle };
        // SAFETY: the handle and the stream belong to the current context.
        let bind = || unsafe { (library.cusolverDnSetStream)(handle, stream.handle) };
        stream.enter(|| check("take the stream", bind()))?;
        Ok(solver)
    }

    /// The length of the workspace that a decomposition needs. It reads no memory.
    pub fn workspace(
        &self,
        &Decomposition { routine, dtype, sizes: [m, n], matrix: a, values: w, .. }: &Decomposition,
    ) -> Result<i32> {
        let (it, handle, wide, mut len) =
            (self.library, self.handle, usize::from(dtype == Dtype::F64), 0);
        // SAFETY: each call writes one integer.
        #[rustfmt::skip]
        let mut call = || unsafe { match routine {
            Lapack::Geqrf => [it.cusolverDnSgeqrf_bufferSize, it.cusolverDnDgeqrf_bufferSize][wide](handle, m, n, a, m, &mut len),
            Lapack::Orgqr => [it.cusolverDnSorgqr_bufferSize, it.cusolverDnDorgqr_bufferSize][wide](handle, m, n, n, a, m, w, &mut len),
            Lapack::Syevd => [it.cusolverDnSsyevd_bufferSize, it.cusolverDnDsyevd_bufferSize][wide](handle, WITH_VECTORS, LOWER, n, a, n, w, &mut len),
            Lapack::Potrf => [it.cusolverDnSpotrf_bufferSize, it.cusolverDnDpotrf_bufferSize][wide](handle, LOWER, n, a, n, &mut len),
            Lapack::Potri => [it.cusolverDnSpotri_bufferSize, it.cusolverDnDpotri_bufferSize][wide](handle, LOWER, n, a, n, &mut len),
        } };
        self.stream.enter(|| check("size its workspace", call()))?;
        Ok(len)
    }

    pub unsafe fn decompose(&self, call: &Decomposition) -> Result<()> {
        let &Decomposition {
            routine,
            dtype,
            sizes: [m, n],
            matrix: a,
            values: w,
            info,
            workspace: (work, len),
        } = call;
        let (it, handle, wide) = (self.library, self.handle, usize::from(dtype == Dtype::F64));
        // SAFETY: the caller vouches for the addresses.
        #[rustfmt::skip]
        let call = || unsafe { match routine {
            Lapack::Geqrf => [it.cusolverDnSgeqrf, it.cusolverDnDgeqrf][wide](handle, m, n, a, m, w, work, len, info),
            Lapack::Orgqr => [it.cusolverDnSorgqr, it.cusolverDnDorgqr][wide](handle, m, n, n, a, m, w, work, len, info),
            Lapack::Syevd => [it.cusolverDnSsyevd, it.cusolverDnDsyevd][wide](handle, WITH_VECTORS, LOWER, n, a, n, w, work, len, info),
            Lapack::Potrf => [it.cusolverDnSpotrf, it.cusolverDnDpotrf][wide](handle, LOWER, n, a, n, work, len, info),
            Lapack::Potri => [it.cusolverDnSpotri, it.cusolverDnDpotri][wide](handle, LOWER, n, a, n, work, len, info),
        } };
        self.stream.enter(|| check("decompose", call()))
    }
}

impl Drop for Solver {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. A failure means that its context is already gone.
        let _ = self.stream.enter(|| Ok(unsafe { (self.library.cusolverDnDestroy)(self.handle) }));
    }
}

fn check(doing: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        ALLOC_FAILED => Err(out_of_memory(&format!("cuSOLVER failed to {doing}"))),
        _ => Err(error!(Device, "cuSOLVER failed to {doing}, with status {status}")),
    }
}
