//! Runs a step on PyTorch's own threads.
//!
//! Its OpenMP workers spin for milliseconds after a backward pass. Threads of ours would have to
//! fight them for the cores, whereas they can start at once.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use libloading::Library;
use surefoot_kernels::{pool, settings};

/// `GOMP_parallel`, which LLVM's and Intel's runtimes export as well as GCC's.
type Parallel = unsafe extern "C" fn(extern "C" fn(*const c_void), *const c_void, c_uint, c_uint);

static PARALLEL: OnceLock<(Parallel, Library)> = OnceLock::new();

/// The process that imported Surefoot. In a forked child OpenMP would wait for threads that are gone.
pub static PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);

/// Looks for OpenMP among the libraries that PyTorch's extension module has loaded.
pub fn find(extension: &Path) {
    // SAFETY: the library is loaded already, so nothing runs, and the symbol has that type.
    let found = unsafe {
        Library::new(extension).and_then(|library| Ok((*library.get(c"GOMP_parallel")?, library)))
    };
    if let Ok(found) = found {
        PARALLEL.get_or_init(|| found);
    }
}

/// While this lives, the calling thread's parallel work goes to PyTorch's team if it can.
pub struct SharedThreads(());

impl SharedThreads {
    pub fn new(torch_threads: usize) -> Self {
        let suits = torch_threads == settings::num_threads() && std::process::id() == *PROCESS;
        // SAFETY: `run` has the calling thread do the work too, and passes on a panic.
        unsafe { pool::lend_team((suits && PARALLEL.get().is_some()).then_some(run)) };
        Self(())
    }
}

impl Drop for SharedThreads {
    fn drop(&mut self) {
        // SAFETY: there is no team.
        unsafe { pool::lend_team(None) };
    }
}

type Work<'a> = &'a (dyn Fn() + Sync);

fn run(threads: usize, work: Work<'_>) {
    extern "C" fn enter(each: *const c_void) {
        // SAFETY: `run` passes a `Work`, and waits until every thread has left.
        let each = unsafe { *each.cast::<Work<'_>>() };
        each();
    }

    let (started, panic) = (AtomicUsize::new(0), Mutex::new(None));
    let each: Work<'_> = &|| {
        if started.fetch_add(1, Relaxed) < threads
            && let Err(cause) = catch_unwind(AssertUnwindSafe(work))
        {
            *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
        }
    };
    let (parallel, _) = PARALLEL.get().expect("the team is lent only if OpenMP was found");
    // The whole team is asked for, since GCC's runtime ends the threads that a region leaves out.
    // SAFETY: `enter` gets the pointer that it expects, and does not unwind.
    unsafe { parallel(enter, (&raw const each).cast(), settings::num_threads() as c_uint, 0) };
    if let Some(cause) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(cause);
    }
}
