//! Makes a test of each page's Rust blocks. As doctests they would need lines for `main`,
//! which only rustdoc hides.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

/// The pages that have any.
const PAGES: &[&str] = &["README", "docs/checkpoints"];

fn main() -> Result<(), Box<dyn Error>> {
    let mut tests = String::new();
    for page in PAGES {
        let path = format!("../../{page}.md");
        println!("cargo::rerun-if-changed={path}");
        let text = fs::read_to_string(&path)?;
        let blocks = text.split("```rust").skip(1).filter_map(|rest| rest.split("```").next());
        // Each block is in the scope of the one before, so it can go on from there.
        let body = blocks.collect::<Vec<_>>().into_iter().rev().fold(None, |inner, block| {
            Some(format!("{{ {block} {} }}", inner.unwrap_or_default()))
        });
        let body: String = body.ok_or(format!("{page} has no Rust block"))?;
        let name = page.to_lowercase().replace(['/', '-'], "_");
        writeln!(tests, "#[test] fn {name}() -> Outcome {{ start()?; {body} Ok(()) }}")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), tests)?)
}
