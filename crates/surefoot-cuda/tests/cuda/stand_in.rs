//! GPUs of the stand-ins in `../stand_ins`, opened through the crate's own loading code.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libloading::Library;
use surefoot_cuda::{Cuda, add_library_folder};

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let [own, nvidia] = ["SUREFOOT_STAND_INS", "SUREFOOT_NVIDIA"]
        .map(|name| PathBuf::from(std::env::var_os(name).expect("`scripts/test` sets this")));
    add_library_folder(&own);
    add_library_folder(nvidia.join("lib"));
    // SAFETY: loading it runs nothing but the constructors of its statics.
    unsafe { Library::new(own.join("libcuda.so.1")) }.unwrap()
});

/// A GPU that no other test has.
#[derive(Clone, Copy)]
pub struct StandIn(c_int);

/// A new GPU that runs its blocks and threads in ascending order on the default stream, or in
/// descending order on another.
pub fn emulated(backwards: bool) -> (Cuda, StandIn) {
    let gpu = StandIn::new(90, backwards);
    (gpu.open(backwards).unwrap(), gpu)
}

/// # Safety
/// `F` must be the function's type in `driver.cpp`.
unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: as for this function.
    *unsafe { LIBRARY.get(name) }.unwrap()
}

impl StandIn {
    pub fn new(architecture: c_int, backwards: bool) -> Self {
        // SAFETY: that is its type.
        let add = unsafe { function::<extern "C" fn(c_int, bool) -> c_int>("stand_in_add_gpu") };
        Self(add(architecture, backwards))
    }

    pub fn open(self, on_side_stream: bool) -> surefoot::Result<Cuda> {
        // SAFETY: that is its type, and its streams are never destroyed.
        unsafe {
            let add = function::<extern "C" fn(c_int) -> usize>("stand_in_add_stream");
            Cuda::new(self.0 as usize, if on_side_stream { add(self.0) } else { 0 })
        }
    }

    fn counter(self, name: &str) -> &'static AtomicU64 {
        type Find = extern "C" fn(c_int, *const c_char) -> &'static AtomicU64;
        // SAFETY: that is its type, and counters are never freed.
        (unsafe { function::<Find>("stand_in_counter") })(
            self.0,
            CString::new(name).unwrap().as_ptr(),
        )
    }

    pub fn set(self, name: &str, value: u64) {
        self.counter(name).store(value, Relaxed);
    }

    pub fn get(self, name: &str) -> u64 {
        self.counter(name).load(Relaxed)
    }

    /// How much these counters grow during `work`.
    pub fn count<const N: usize>(self, names: [&str; N], work: impl FnOnce()) -> [u64; N] {
        let before = names.map(|name| self.get(name));
        work();
        std::array::from_fn(|index| self.get(names[index]) - before[index])
    }

    /// The file in the kernel cache of what was launched last.
    pub fn last_kernel(self) -> PathBuf {
        type Find = extern "C" fn(c_int) -> *const c_char;
        // SAFETY: that is its type, and the string stands until the next launch.
        let path = unsafe { CStr::from_ptr(function::<Find>("stand_in_last_kernel")(self.0)) };
        Path::new(path.to_str().unwrap()).into()
    }
}
