//! Compiles each kernel that a test launches: by NVRTC for real GPUs, and by the C++ compiler to run.

use std::path::{Path, PathBuf};
use std::process::Command;

const SHIM: &str = include_str!("shim.h");

/// A shared library that holds the source's kernels and the shim. It is kept between runs.
pub fn library(source: &str) -> PathBuf {
    let text = format!("{SHIM}\n{source}");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
    let library = folder.join(format!("{:032x}.so", xxhash_rust::xxh3::xxh3_128(text.as_bytes())));
    if library.exists() {
        return library;
    }
    std::fs::create_dir_all(&folder).unwrap();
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

    let scratch = tempfile::tempdir_in(&folder).unwrap();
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
    std::fs::rename(scratch.path().join("kernel.so"), &library).unwrap();
    library
}
