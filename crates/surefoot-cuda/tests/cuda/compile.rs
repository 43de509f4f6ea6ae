//! Compiles each kernel that a test launches: by NVRTC for real GPUs, and by the C++ compiler to run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

const SHIM: &str = include_str!("shim.h");

/// A shared library that holds the source's kernels and the shim. It is kept between runs.
pub fn library(source: &str) -> PathBuf {
    let text = format!("{SHIM}\n{source}");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
    let library = folder.join(format!("{:032x}.so", xxhash_rust::xxh3::xxh3_128(text.as_bytes())));
    // Tests that need the same kernel wait for the first of them.
    static BUILT: Mutex<BTreeMap<PathBuf, Arc<OnceLock<()>>>> = Mutex::new(BTreeMap::new());
    let once = Arc::clone(BUILT.lock().unwrap().entry(library.clone()).or_default());
    once.get_or_init(|| {
        std::fs::create_dir_all(&folder).unwrap();
        check_with_nvrtc(source, &library);
        if !library.exists() {
            build(text, &folder, &library);
        }
    });
    library
}

/// This is done in every run, since NVRTC and its options can change while the source does not.
fn check_with_nvrtc(source: &str, library: &Path) {
    // Kept under its own name, since NVRTC's messages give line numbers.
    std::fs::write(library.with_extension("cu"), source).unwrap();
    for architecture in [80, 90] {
        let log = surefoot_cuda::compile(source, architecture)
            .unwrap_or_else(|error| panic!("{library:?}: {error}"))
            .log;
        let reports: Vec<_> = log.lines().filter(|line| line.contains("spill")).collect();
        let clean = |line: &&str| {
            line.trim_start_matches(|c: char| !c.is_ascii_digit())
                == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
        };
        assert!(
            !reports.is_empty() && reports.iter().all(clean),
            "{library:?} spills on sm_{architecture}:\n{log}"
        );
    }
}

fn build(text: String, folder: &Path, library: &Path) {
    let scratch = tempfile::tempdir_in(folder).unwrap();
    std::fs::write(scratch.path().join("kernel.cpp"), text).unwrap();
    let output = Command::new("c++")
        .args(["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE"])
        // A GPU faults on a misaligned access, so the emulation must too.
        .args(["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"])
        .args(["kernel.cpp", "-o", "kernel.so"])
        .current_dir(scratch.path())
        .output()
        .expect("a C++ compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    std::fs::rename(scratch.path().join("kernel.so"), library).unwrap();
}
