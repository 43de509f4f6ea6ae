//! Operations that scale each row by a statistic of the whole row.

use std::cell::Cell;
use std::ops::{Add, Range};

use super::elementary::exp_of_negative;
use super::loops::{Doubles, Floats, check_len, maximum, split_rows, sum, sum_ahead_of, update};
use crate::isa::{Simd, prefetch};
use crate::lane::Lane;
use crate::settings::isa;
use crate::{Result, dispatch, ensure};

/// A row whose scale is outside this range is written in `f64`, since the scale, or an element's
/// distance from the mean, could overflow an `f32`.
const ORDINARY_SCALES: Range<f64> = 1e-30..1e30;

/// γ x / √(mean(x²) + `eps`) for each row of `x`. Rows are as long as `gamma`.
///
/// The relative error is at most 3 *u*. Squares are summed in `f64`, so no finite row overflows.
pub fn rms_norm(out: &mut [f32], x: &[f32], gamma: &[f32], eps: f32) -> Result<()> {
    check_eps("rms_norm", eps)?;
    let width = gamma.len();
    split_rows("rms_norm", x, width, out, &|x, out| {
        dispatch!(isa(), simd => for (x, out) in x.chunks(width).zip(out.chunks_mut(width)) {
            rms_norm_row(simd, x, gamma, eps, out);
        })
    })
}

/// γ (x - mean) / √(variance + `eps`) + β for each row of `x`. Rows are as long as `gamma`.
///
/// The error is at most 4 *u* (|γ| (1 + |x̂|) + |β|), where x̂ is the normalised element. Sums are in
/// `f64` and the variance comes from a second pass, so a large mean costs no accuracy.
pub fn layer_norm(out: &mut [f32], x: &[f32], gamma: &[f32], beta: &[f32], eps: f32) -> Result<()> {
    check_eps("layer_norm", eps)?;
    let width = gamma.len();
    check_len("layer_norm", "beta", beta.len(), width)?;
    split_rows("layer_norm", x, width, out, &|x, out| {
        dispatch!(isa(), simd => for (x, out) in x.chunks(width).zip(out.chunks_mut(width)) {
            layer_norm_row(simd, x, gamma, beta, eps, out);
        })
    })
}

/// eˣ / Σ eˣ for each row of `width` elements.
///
/// Minus infinity masks an element: its result is zero, even if the whole row is masked. A row that
/// holds NaN or plus infinity becomes NaN. The relative error is at most (6 + max - x + ln `width`) *u*.
pub fn softmax(out: &mut [f32], x: &[f32], width: usize) -> Result<()> {
    split_rows("softmax", x, width, out, &|x, out| {
        dispatch!(isa(), simd => for (x, out) in x.chunks(width).zip(out.chunks_mut(width)) {
            softmax_row(simd, x, out);
        })
    })
}

fn check_eps(op: &str, eps: f32) -> Result<()> {
    ensure!(
        eps >= 0.0 && eps.is_finite(),
        InvalidOption,
        "{op}: eps must be finite and not negative, got {eps}"
    );
    Ok(())
}

#[inline(always)]
fn rms_norm_row<S: Simd>(simd: S, x: &[f32], gamma: &[f32], eps: f32, out: &mut [f32]) {
    let scale = inverse_deviation(simd, x, 0.0, eps, [out.as_ptr()]);
    if !ORDINARY_SCALES.contains(&scale) {
        return write_extreme_row(x, 0.0, scale, gamma, None, out);
    }
    let scale = Floats::splat(simd, scale as f32);
    update(
        simd,
        out,
        [x, gamma],
        #[inline(always)]
        |_, [x, gamma]| x * scale * gamma,
    );
}

#[inline(always)]
fn layer_norm_row<S: Simd>(
    simd: S,
    x: &[f32],
    gamma: &[f32],
    beta: &[f32],
    eps: f32,
    out: &mut [f32],
) {
    // The sums wait for arithmetic, so they fetch the output and the next row.
    let mean = sum_ahead_of(simd, x, [out.as_ptr()], Doubles::add) / x.len() as f64;
    let scale = inverse_deviation(simd, x, mean, eps, [x.as_ptr_range().end]);
    if !ORDINARY_SCALES.contains(&scale) {
        return write_extreme_row(x, mean, scale, gamma, Some(beta), out);
    }
    // What rounding takes from a large mean may be as much as the deviation, so it is added back.
    let remainder = Floats::splat(simd, ((f64::from(mean as f32) - mean) * scale) as f32);
    let (mean, scale) = (Floats::splat(simd, mean as f32), Floats::splat(simd, scale as f32));
    update(
        simd,
        out,
        [x, gamma, beta],
        #[inline(always)]
        |_, [x, gamma, beta]| (x - mean).mul_add(scale, remainder).mul_add(gamma, beta),
    );
}

/// 1 / sqrt(mean((x - centre)^2) + eps).
#[inline(always)]
fn inverse_deviation<S: Simd>(
    simd: S,
    x: &[f32],
    centre: f64,
    eps: f32,
    upcoming: [*const f32; 1],
) -> f64 {
    let centre = Doubles::splat(simd, centre);
    let squares = sum_ahead_of(
        simd,
        x,
        upcoming,
        #[inline(always)]
        |sum, x| (x - centre).mul_add(x - centre, sum),
    );
    1.0 / (squares / x.len() as f64 + f64::from(eps)).sqrt()
}

#[cold]
fn write_extreme_row(
    x: &[f32],
    centre: f64,
    scale: f64,
    gamma: &[f32],
    beta: Option<&[f32]>,
    out: &mut [f32],
) {
    for (i, out) in out.iter_mut().enumerate() {
        let scaled = (f64::from(x[i]) - centre) * scale * f64::from(gamma[i]);
        *out = beta.map_or(scaled, |beta| scaled + f64::from(beta[i])) as f32;
    }
}

#[inline(always)]
fn softmax_row<S: Simd>(simd: S, x: &[f32], out: &mut [f32]) {
    // Finite, so that a row of masked elements does not subtract infinity from itself.
    let largest = Floats::splat(simd, maximum(simd, x).max(f32::MIN));
    // This pass has the most arithmetic, so the next row's way from memory is hidden behind it.
    let next_row = Cell::new(x.as_ptr_range().end);
    update(
        simd,
        out,
        [x],
        #[inline(always)]
        |_, [x]| {
            prefetch(next_row.replace(next_row.get().wrapping_add(Floats::<S>::WIDTH)));
            exp_of_negative(x - largest)
        },
    );
    let total = sum(simd, out, Doubles::add);
    let scale = Floats::splat(simd, if total == 0.0 { 0.0 } else { (1.0 / total) as f32 });
    update(
        simd,
        out,
        [],
        #[inline(always)]
        |exponential, []| exponential * scale,
    );
}
