//! NVRTC, which compiles CUDA C at run time and needs no GPU to do so.

use std::ffi::{CString, c_char, c_int};

use surefoot_kernels::{Result, ensure, error};

use super::library::{bindings, c_text, open};

type Program = usize;

const FILES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12"]
};

bindings! {
    struct Nvrtc from open("NVRTC", FILES, "install a CUDA build of PyTorch, the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, and put its folder on the library path");
    fn nvrtcGetErrorString(c_int) -> *const c_char;
    fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    fn nvrtcCompileProgram(Program, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    fn nvrtcDestroyProgram(*mut Program) -> c_int;
}

/// Machine code, and the assembler's account of its registers and spills.
pub struct Compiled {
    /// The code.
    pub cubin: Vec<u8>,
    /// The account.
    pub log: String,
}

/// Compiles for `sm_{architecture}`, with every option that could change a bit pinned.
pub fn compile(source: &str, architecture: u32) -> Result<Compiled> {
    let nvrtc = Nvrtc::get()?;
    let c_string = |text: &str| CString::new(text).map_err(|cause| error!(Device, "{cause}"));
    let (source, target) =
        (c_string(source)?, c_string(&format!("--gpu-architecture=sm_{architecture}"))?);
    let options = [
        &*target,
        c"--std=c++17",
        c"--diag-suppress=177",
        c"--fmad=false",
        c"--ftz=false",
        c"--prec-div=true",
        c"--prec-sqrt=true",
        c"--ptxas-options=-v",
    ];
    let options = options.map(|option| option.as_ptr());

    let (mut program, null) = (0, std::ptr::null());
    // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC asked for.
    unsafe {
        let status = (nvrtc.nvrtcCreateProgram)(
            &mut program,
            source.as_ptr(),
            c"surefoot.cu".as_ptr(),
            0,
            null,
            null,
        );
        ensure!(
            status == 0,
            Device,
            "NVRTC failed to start: {}",
            c_text((nvrtc.nvrtcGetErrorString)(status))
        );
        let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
        let fetch = |size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
                     get: unsafe extern "C" fn(Program, *mut u8) -> c_int| {
            let mut len = 0;
            size(program, &mut len);
            let mut bytes = vec![0; len];
            if len > 0 {
                get(program, bytes.as_mut_ptr());
            }
            bytes
        };
        let log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog);
        let cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
        (nvrtc.nvrtcDestroyProgram)(&mut program);

        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        ensure!(
            status == 0 && !cubin.is_empty(),
            Device,
            "NVRTC failed to compile for sm_{architecture} ({}); it may be older or newer than this GPU\n{log}",
            c_text((nvrtc.nvrtcGetErrorString)(status))
        );
        Ok(Compiled { cubin, log })
    }
}
