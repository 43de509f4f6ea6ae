//! Room for the allocations that cannot fail gracefully.
//!
//! State, scratch and workspaces are allocated in a way that returns an error. Short lists, the
//! stacks of new threads and each thread's buffer for packing matrices are not: if one of those does
//! not fit, the process ends. So a step that multiplies matrices first makes sure that they fit.

use surefoot_kernels::settings::num_threads;
use surefoot_kernels::{Result, error};

/// Above glibc's largest threshold for `mmap`, so that freeing the block does not raise that threshold.
const BASE_BYTES: usize = 33 << 20;
/// A stack and a packing buffer, both in our pool and in a framework's.
const THREAD_BYTES: usize = 12 << 20;

/// The memory is never touched, so this takes microseconds.
pub(super) fn check() -> Result<()> {
    let (bytes, mut block) = (BASE_BYTES + THREAD_BYTES * num_threads(), Vec::<u8>::new());
    let reserved = block.try_reserve_exact(bytes);
    // Otherwise the compiler may leave out an allocation that nothing uses.
    std::hint::black_box(&block);
    reserved.map_err(|_| error!(OutOfMemory, "a step needs {bytes} bytes to spare, and has fewer"))
}
