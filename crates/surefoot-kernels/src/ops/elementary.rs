//! Exponentials and a logarithm of lanes, from correctly rounded operations alone.
//!
//! The exponentials write x = n ln 2 + r with |r| <= ln 2 / 2, so that e^x = 2^n (1 + q) where
//! q = e^r - 1 is a polynomial in r. Keeping q apart from the 1 is what makes e^x - 1 accurate near 0.
//! Every function here turns NaN into NaN.

use std::f64::consts::{LN_2, LOG2_E};

use crate::lane::{Lane, Lane32};

/// (e^r - 1 - r) / r^2, lowest power first: a minimax fit for the relative error of e^r - 1 on
/// |r| <= ln 2 / 2, which is 0.23 u.
const EXP_SERIES: [f64; 5] = [0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518];

/// (atanh s - s) / s^3 in powers of s^2: a minimax fit for the relative error of atanh s on
/// [0, 1/3], which is 0.08 u.
const ATANH_SERIES: [f64; 4] = [0.3333321, 0.20010763, 0.14000903, 0.1400599];

/// Adding 1.5 * 2^23 rounds a small number to an integer and leaves that in the lowest bits. With
/// the exponent's bias added too, those bits are the exponent field of 2^n.
const ROUNDER: f64 = 12_582_912.0 + 127.0;

/// ln 2 as the sum of two `f32`s, since n ln 2 nearly cancels x.
const LN_2_HIGH: f64 = LN_2 as f32 as f64;
const LN_2_LOW: f64 = LN_2 - LN_2_HIGH;

/// ln 2^-126, rounded towards zero: below it e^x is subnormal.
const LN_MIN_NORMAL: f64 = -87.336_54;

#[inline(always)]
fn polynomial<L: Lane, const N: usize>(x: L, coefficients: [f64; N]) -> L {
    let mut sum = x.lit(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.lit(coefficients[power]));
    }
    sum
}

/// n + `ROUNDER` and q, such that e^x = 2^n (1 + q).
#[inline(always)]
fn reduce<L: Lane>(x: L) -> (L, L) {
    let rounded = x.mul_add(x.lit(LOG2_E), x.lit(ROUNDER));
    let n = rounded - x.lit(ROUNDER);
    let r = n.mul_add(x.lit(-LN_2_LOW), n.mul_add(x.lit(-LN_2_HIGH), x));
    (rounded, (r * r).mul_add(polynomial(r, EXP_SERIES), r))
}

/// 2^n from n + `ROUNDER`, for n from -126 to 127.
#[inline(always)]
fn power_of_two<L: Lane32>(rounded: L) -> L {
    L::from_bits(rounded.to_bits() << 23)
}

/// e^x for any x.
#[inline(always)]
pub fn exp<L: Lane32>(x: L) -> L {
    // Past these, the result is 0 or infinite. Near them 2^n is out of range, but its root is not.
    let (rounded, q) = reduce(x.max(x.lit(-105.0)).min(x.lit(89.0)));
    let rounder = x.lit(ROUNDER);
    let half = (rounded - rounder).mul_add(x.lit(0.5), rounder);
    let rest = rounded - (half - rounder);
    (q + x.lit(1.0)) * power_of_two(half) * power_of_two(rest)
}

/// e^x for x <= 0, with 0 in place of a subnormal.
#[inline(always)]
pub fn exp_of_negative<L: Lane32>(x: L) -> L {
    let (rounded, q) = reduce(x);
    let scale = power_of_two(rounded);
    L::select(x.lt(x.lit(LN_MIN_NORMAL)), x.lit(0.0), q.mul_add(scale, scale))
}

/// e^x - 1 for x <= 0.
#[inline(always)]
pub fn expm1_of_negative<L: Lane32>(x: L) -> L {
    // By -20 the result has rounded to -1.
    let (rounded, q) = reduce(x.max(x.lit(-20.0)));
    let scale = power_of_two(rounded);
    q.mul_add(scale, scale - x.lit(1.0))
}

/// ln(1 + x) for x in [0, 1], as 2 atanh s with s = x / (2 + x).
#[inline(always)]
pub fn ln1p_of_fraction<L: Lane>(x: L) -> L {
    let twice_s = x / x.mul_add(x.lit(0.5), x.lit(1.0));
    let s_squared = twice_s * twice_s * x.lit(0.25);
    (twice_s * s_squared).mul_add(polynomial(s_squared, ATANH_SERIES), twice_s)
}
