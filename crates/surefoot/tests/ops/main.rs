//! `surefoot::ops` against plain `f64` statements of each operation.

mod activation;
mod normalize;
mod paths;
mod product;
mod sample;

use surefoot::{ErrorKind, Result};

/// The unit of the documented error bounds.
const U: f64 = f32::EPSILON as f64 / 2.0;
const INF: f32 = f32::INFINITY;

/// Around each vector width and block size.
const AWKWARD_LENGTHS: [usize; 14] = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65, 257];

/// What `op` writes to a buffer that starts out as garbage.
fn output(len: usize, op: impl FnOnce(&mut [f32]) -> Result<()>) -> Vec<f32> {
    let mut out = vec![f32::NAN; len];
    op(&mut out).unwrap();
    out
}

/// Asserts that `op` fails with a message holding `cause`, and writes nothing.
#[track_caller]
fn assert_refused(
    len: usize,
    kind: ErrorKind,
    cause: &str,
    op: impl FnOnce(&mut [f32]) -> Result<()>,
) {
    let mut out = vec![7.0; len];
    let error = op(&mut out).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
    assert_eq!(out, vec![7.0; len]);
}

/// Whether the error is at most `bound` times u, plus the smallest normal number.
fn within(actual: f32, exact: f64, bound: f64) -> bool {
    actual == exact as f32
        || (f64::from(actual) - exact).abs() <= bound * U + f64::from(f32::MIN_POSITIVE)
}

fn widen(x: &[f32]) -> Vec<f64> {
    x.iter().map(|&x| x.into()).collect()
}
