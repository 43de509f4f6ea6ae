//! The stopwatch that every Rust suite shares.
//!
//! Contenders take turns within one run, so that a machine whose speed drifts treats them alike.

use std::time::Instant;

/// The median seconds per call of each contender, over `rounds` turns after one to warm up.
pub fn medians<const N: usize>(rounds: usize, mut contenders: [&mut dyn FnMut(); N]) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..=rounds {
        for (contender, samples) in contenders.iter_mut().zip(&mut samples) {
            let start = Instant::now();
            contender();
            samples.push(start.elapsed().as_secs_f64());
        }
    }
    samples.map(|mut samples| {
        samples[1..].sort_by(f64::total_cmp);
        samples[1 + rounds / 2]
    })
}

/// Prints the head of a Markdown table of comparisons.
pub fn heading(title: &str) {
    let isa = surefoot_kernels::settings::isa().name();
    let threads = surefoot_kernels::settings::num_threads();
    println!("\n## {title} ({isa}, {threads} threads)\n");
    println!(
        "| Work | Surefoot | Peer | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|"
    );
}

/// Prints one comparison. The ratio is the peer's time over ours, so more is better.
pub fn row(work: &str, ours: f64, peer: &str, theirs: f64, target: Option<f64>) {
    let ratio = theirs / ours;
    let target = match target {
        Some(target) if ratio < target => format!("{target}x, missed"),
        Some(target) => format!("{target}x"),
        None => String::new(),
    };
    let (ours, theirs) = (milliseconds(ours), milliseconds(theirs));
    println!("| {work} | {ours} | {peer} | {theirs} | {ratio:.2}x | {target} |");
}

/// A time to three significant digits.
pub fn milliseconds(seconds: f64) -> String {
    let value = seconds * 1e3;
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$} ms")
}
