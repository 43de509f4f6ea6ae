//! NVRTC, which compiles CUDA C at run time and needs no GPU to do so.

use std::ffi::{CStr, CString, c_char, c_int};

use surefoot_kernels::{Result, ensure, error};

use super::cache;
use super::library::{bindings, by_preference, c_text, open};

type Program = usize;

const FILES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"]
} else {
    ["libnvrtc.so.12", "libnvrtc.so.13"]
};

/// Every option that could change a bit is pinned.
const OPTIONS: [&CStr; 7] = [
    c"--std=c++17",
    c"--diag-suppress=177",
    c"--fmad=false",
    c"--ftz=false",
    c"--prec-div=true",
    c"--prec-sqrt=true",
    c"--ptxas-options=-v",
];

bindings! {
    struct Nvrtc from open("NVRTC", &by_preference(FILES), "install a CUDA build of PyTorch, the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, and put its folder on the library path");
    fn nvrtcGetErrorString(c_int) -> *const c_char;
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    fn nvrtcCompileProgram(Program, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    fn nvrtcGetPTXSize(Program, *mut usize) -> c_int;
    fn nvrtcGetPTX(Program, *mut u8) -> c_int;
    fn nvrtcDestroyProgram(*mut Program) -> c_int;
}

/// What the driver can load for a GPU of `sm_{architecture}`: machine code, or PTX if NVRTC is
/// older than the GPU.
pub(super) fn image(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get()?;
    let (mut version, mut count) = ([0; 2], 0);
    // SAFETY: each call writes integers, and the last as many as the one before it has said.
    let known = unsafe {
        (nvrtc.nvrtcVersion)(&mut version[0], &mut version[1]);
        (nvrtc.nvrtcGetNumSupportedArchs)(&mut count);
        let mut known = vec![0; count as usize];
        (nvrtc.nvrtcGetSupportedArchs)(known.as_mut_ptr());
        known
    };
    let [major, minor] = version;
    let newest = known.into_iter().map(c_int::cast_unsigned).filter(|&it| it <= architecture).max();
    let newest = newest.ok_or_else(|| {
        error!(
            Device,
            "NVRTC {major}.{minor} is too new for sm_{architecture}; install an older CUDA"
        )
    })?;
    let is_ptx = newest != architecture;
    let target = format!("--gpu-architecture={}_{newest}", if is_ptx { "compute" } else { "sm" });
    let key = format!("NVRTC {major}.{minor} {target} {OPTIONS:?}");
    cache::image(source, &key, || nvrtc.compile(source, &target, is_ptx))
}

impl Nvrtc {
    /// The image, and the assembler's account of its registers and spills.
    fn compile(&self, source: &str, target: &str, is_ptx: bool) -> Result<(Vec<u8>, String)> {
        let c_string = |text: &str| CString::new(text).map_err(|cause| error!(Device, "{cause}"));
        let (source, own) = (c_string(source)?, c_string(target)?);
        let options = Vec::from_iter(OPTIONS.into_iter().chain([&*own]).map(CStr::as_ptr));
        let (mut program, null) = (0, std::ptr::null());
        // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC asked for.
        unsafe {
            let text = |status| c_text((self.nvrtcGetErrorString)(status));
            let status = (self.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                c"surefoot.cu".as_ptr(),
                0,
                null,
                null,
            );
            ensure!(status == 0, Device, "NVRTC failed to start: {}", text(status));
            let status =
                (self.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let fetch =
                |size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
                 get: unsafe extern "C" fn(Program, *mut u8) -> c_int| {
                    let mut len = 0;
                    size(program, &mut len);
                    let mut bytes = vec![0; len];
                    if len > 0 {
                        get(program, bytes.as_mut_ptr());
                    }
                    bytes
                };
            let log = fetch(self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog);
            let image = match is_ptx {
                true => fetch(self.nvrtcGetPTXSize, self.nvrtcGetPTX),
                false => fetch(self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
            };
            (self.nvrtcDestroyProgram)(&mut program);

            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
            ensure!(
                status == 0 && !image.is_empty(),
                Device,
                "NVRTC failed with {target}: {}\n{log}",
                text(status)
            );
            Ok((image, log))
        }
    }
}
