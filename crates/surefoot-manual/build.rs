//! Makes a test of each page's Rust blocks. As doctests they would need lines for `main` and for
//! their inputs, which only rustdoc hides.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

/// Each page, with the code that defines what its blocks take for granted.
const PAGES: &[(&str, &str)] = &[
    ("README", ""),
    ("docs/checkpoints", ""),
    ("docs/guard", ""),
    ("docs/linalg", "let samples: Vec<f32> = (0..64_000).map(|i| (i % 101) as f32).collect();"),
    (
        "docs/minimisation",
        "let (start, lower, upper, mut gradient) = ([3.0], [1.0], [4.0], [0.0]);
         let objective = |x: &[f64], gradient: &mut [f64]| { gradient[0] = 2.0 * x[0]; x[0] * x[0] };",
    ),
    ("docs/ops", ""),
    ("docs/optimizers", ""),
];

fn main() -> Result<(), Box<dyn Error>> {
    let mut tests = String::new();
    for (page, context) in PAGES {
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
        writeln!(tests, "#[test] fn {name}() -> Outcome {{ start()?; {context} {body} Ok(()) }}")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), tests)?)
}
