//! Gathers the library's sources into the text that the example learns from by default.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use walkdir::WalkDir;

fn main() -> Result<(), Box<dyn Error>> {
    let mut text = String::new();
    for directory in ["../../crates/surefoot/src", "../../crates/surefoot-kernels/src"] {
        println!("cargo::rerun-if-changed={directory}");
        for entry in WalkDir::new(directory).sort_by_file_name() {
            let entry = entry?;
            if entry.file_type().is_file() && entry.path().extension() == Some("rs".as_ref()) {
                // The same text, and so the same weights, whatever line ends a checkout has.
                text += &fs::read_to_string(entry.path())?.replace('\r', "");
            }
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("sources.txt"), text)?)
}
