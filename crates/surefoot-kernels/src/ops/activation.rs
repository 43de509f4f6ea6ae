//! Functions of one element. Each keeps NaN as NaN, and has the right limit at either infinity.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use super::elementary::{self, exp_of_negative, expm1_of_negative, ln1p_of_fraction};
use super::loops::{split_rows, update};
use crate::lane::{Lane, Lane32};
use crate::settings::isa;
use crate::{Result, dispatch, ensure};

/// Writes a function of each element of `x` to `out`. A macro, since a closure cannot be generic
/// over the instruction set.
macro_rules! map {
    ($op:literal, $x:expr, $out:expr, |$element:ident| $result:expr) => {
        split_rows($op, $x, 1, $out, &|x, out| {
            dispatch!(isa(), simd => update(simd, out, [x], #[inline(always)] |_, [$element]| $result))
        })
    };
}

/// eˣ of each element, with a relative error of at most 2 *u*.
pub fn exp(out: &mut [f32], x: &[f32]) -> Result<()> {
    map!("exp", x, out, |x| elementary::exp(x))
}

/// GELU in its tanh form: x (1 + tanh z) / 2, where z = √(2/π) (x + 0.044715 x³).
///
/// The relative error is at most 4 *u* for x ≥ 0. In the negative tail, where the result shrinks as
/// e²ᶻ, it is at most (4 + 8 |z|) *u*, and results above -2e-37 may become zero.
pub fn gelu(out: &mut [f32], x: &[f32]) -> Result<()> {
    map!("gelu", x, out, |x| gelu_of(x))
}

/// ELU: x where it is positive, else eˣ - 1, with a relative error of at most 2 *u*, near 0 too.
pub fn elu(out: &mut [f32], x: &[f32]) -> Result<()> {
    map!("elu", x, out, |x| Lane::select(x.lt(x.lit(0.0)), expm1_of_negative(x), x))
}

/// ln(1 + eˣ), with a relative error of at most 5 *u*.
pub fn softplus(out: &mut [f32], x: &[f32]) -> Result<()> {
    map!("softplus", x, out, |x| x.max(x.lit(0.0)) + ln1p_of_fraction(exp_of_negative(-x.abs())))
}

/// `cap` tanh(x / `cap`), which is nearly x when that is small and never passes ±`cap`.
///
/// The relative error is at most 6 *u*. `cap` must be positive and finite.
pub fn softcap(out: &mut [f32], x: &[f32], cap: f32) -> Result<()> {
    ensure!(
        cap > 0.0 && cap.is_finite(),
        InvalidOption,
        "softcap: cap must be positive and finite, got {cap}"
    );
    map!("softcap", x, out, |x| softcap_of(x, x.lit(cap.into())))
}

/// x times the logistic function of 2z, which unlike 1 + tanh z does not cancel for negative x.
#[inline(always)]
fn gelu_of<L: Lane32>(x: L) -> L {
    const SLOPE: f64 = -SQRT_2 * FRAC_2_SQRT_PI;
    // The result is zero long before -20, and an infinite x would turn that into NaN.
    let x = x.max(x.lit(-20.0));
    let decay = exp_of_negative(x.abs() * (x * x).mul_add(x.lit(SLOPE * 0.044715), x.lit(SLOPE)));
    L::select(x.lt(x.lit(0.0)), x * decay, x) / (decay + x.lit(1.0))
}

/// From tanh y = -m / (2 + m), where m = e^(-2y) - 1 and y >= 0.
#[inline(always)]
fn softcap_of<L: Lane32>(x: L, cap: L) -> L {
    let y = x.abs() / cap;
    let m = expm1_of_negative(y * x.lit(-2.0));
    let capped = m / (m + x.lit(2.0)) * L::select(x.lt(x.lit(0.0)), cap, -cap);
    // Here tanh y rounds to y, which may have underflowed.
    L::select(y.lt(x.lit(1e-4)), x, capped)
}
