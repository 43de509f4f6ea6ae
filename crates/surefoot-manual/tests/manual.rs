//! The Rust code in the README and the manual, which `build.rs` gathers.

// A block shows how to get a value, and leaves its use to the reader.
#![allow(unused_variables, clippy::useless_vec)]

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Some blocks write files.
fn start() -> Outcome {
    Ok(std::env::set_current_dir(env!("CARGO_TARGET_TMPDIR"))?)
}

include!(concat!(env!("OUT_DIR"), "/pages.rs"));
