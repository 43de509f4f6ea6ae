//! Finds NVIDIA's libraries at run time, and binds the few functions that are used.
//!
//! The bindings are our own because a missing library or symbol must be an error and never a
//! panic, and because the libraries in PyTorch's wheels are on no search path.

use std::path::PathBuf;
use std::sync::Mutex;

use libloading::Library;
use surefoot_kernels::pool::lock;
use surefoot_kernels::{Result, error};

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has NVRTC and cuBLAS looked for in this folder, before the system's own search path.
pub fn add_library_folder(folder: impl Into<PathBuf>) {
    let (folder, mut folders) = (folder.into(), lock(&FOLDERS));
    if !folders.contains(&folder) {
        folders.push(folder);
    }
}

/// The first of these files that loads. It is never unloaded.
pub(super) fn open(what: &str, names: &[&str], advice: &str) -> Result<&'static Library> {
    let folders = lock(&FOLDERS).clone();
    let in_folders = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    let mut causes = Vec::new();
    for path in in_folders.filter(|path| path.exists()).chain(names.iter().map(PathBuf::from)) {
        // SAFETY: NVIDIA's libraries are made to be loaded at run time.
        match unsafe { Library::new(&path) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(cause) => {
                causes.push(std::error::Error::source(&cause).unwrap_or(&cause).to_string())
            }
        }
    }
    Err(error!(Device, "cannot load {what}: {advice} ({})", causes.join("; ")))
}

/// Declares a struct of C functions, with `get`, which loads them once. A failure is not
/// remembered, so that adding a folder can still mend it.
macro_rules! bindings {
    (
        struct $name:ident from $open:expr;
        $(fn $function:ident($($argument:ty),* $(,)?) -> $result:ty;)+
    ) => {
        #[allow(non_snake_case)]
        pub(super) struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $name {
            pub fn get() -> surefoot_kernels::Result<&'static Self> {
                static LOADED: std::sync::OnceLock<$name> = std::sync::OnceLock::new();
                if let Some(loaded) = LOADED.get() {
                    return Ok(loaded);
                }
                let library = $open?;
                let too_old = |function| surefoot_kernels::error!(Device, "{} lacks {function}; install CUDA 12 or later", stringify!($name));
                let loaded = Self {
                    // SAFETY: the signatures are those of NVIDIA's headers.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(|_| too_old(stringify!($function)))?,)+
                };
                Ok(LOADED.get_or_init(|| loaded))
            }
        }
    };
}
pub(super) use bindings;

/// Text that a library owns.
///
/// # Safety
/// `text` must be null or a C string.
pub(super) unsafe fn c_text(text: *const std::ffi::c_char) -> String {
    if text.is_null() {
        "unknown error".into()
    } else {
        // SAFETY: as for this function.
        unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into()
    }
}
