//! Finds NVIDIA's libraries at run time, and binds the few functions that are used.
//!
//! The bindings are our own because a missing library or symbol must be an error and never a
//! panic, and because the libraries in PyTorch's wheels are on no search path.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use libloading::Library;
use surefoot_kernels::pool::lock;
use surefoot_kernels::{Result, error};

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
static PREFERRED: AtomicU32 = AtomicU32::new(13);

/// Has NVIDIA's libraries looked for in this folder, before the system's own search path.
pub fn add_library_folder(folder: impl Into<PathBuf>) {
    let (folder, mut folders) = (folder.into(), lock(&FOLDERS));
    if !folders.contains(&folder) {
        folders.push(folder);
    }
}

/// Where the libraries of both CUDA 12 and CUDA 13 are found, chooses those of this major version.
/// The default is 13. Choose that of your framework, since the driver may be too old for the other.
pub fn prefer_cuda_version(major: u32) {
    PREFERRED.store(major, Relaxed);
}

/// A library's files for CUDA 12 and for CUDA 13, with the preferred one first.
pub(super) fn by_preference([twelve, thirteen]: [&'static str; 2]) -> [&'static str; 2] {
    if PREFERRED.load(Relaxed) == 12 { [twelve, thirteen] } else { [thirteen, twelve] }
}

/// The first of these files that loads from anywhere. It is never unloaded.
pub(super) fn open(what: &str, names: &[&str], advice: &str) -> Result<&'static Library> {
    let (folders, mut causes) = (lock(&FOLDERS).clone(), Vec::new());
    for name in names {
        let in_folders = folders.iter().map(|folder| folder.join(name)).filter(|it| it.exists());
        for path in in_folders.chain([name.into()]) {
            match load(&path) {
                Ok(library) => {
                    load_builtins_beside(&path);
                    return Ok(library);
                }
                Err(cause) => causes.push(cause.source().unwrap_or(&cause).to_string()),
            }
        }
    }
    Err(error!(Device, "cannot load {what}: {advice} ({})", causes.join("; ")))
}

fn load(path: &Path) -> Result<&'static Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries are made to be loaded at run time.
    unsafe { Library::new(path) }.map(|library| &*Box::leak(Box::new(library)))
}

/// NVRTC asks for its builtins by name alone, and some releases do not look in their own folder.
fn load_builtins_beside(path: &Path) {
    let is_named =
        |path: &Path, part| path.file_name().is_some_and(|it| it.to_string_lossy().contains(part));
    let folder = path.parent().filter(|_| is_named(path, "nvrtc"));
    for file in folder.into_iter().flat_map(Path::read_dir).flatten().flatten() {
        // If it is needed and does not load, NVRTC says so.
        _ = is_named(&file.path(), "nvrtc-builtins").then(|| load(&file.path()));
    }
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
