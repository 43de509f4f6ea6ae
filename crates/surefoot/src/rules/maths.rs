//! The pieces that many rules are made of.

use surefoot_kernels::fields;
use surefoot_kernels::lane::Lane;

use crate::method::Clock;

fields! {
    /// Adam's state, which most of the family shares.
    pub(crate) struct Moments { exp_avg, exp_avg_sq }

    /// The coefficients of Adam's two moving averages, and of `gain * m / (unbias * sqrt(v) + eps)`.
    #[derive(Clone, Copy)]
    pub(crate) struct AdamCoefficients { rate1, beta2, rate2, gain, unbias, eps }
}

impl AdamCoefficients<f64> {
    /// With both bias corrections.
    pub fn new((beta1, beta2): (f64, f64), eps: f64, clock: &Clock) -> Self {
        let gain = 1.0 / clock.bias_correction(beta1);
        let unbias = 1.0 / clock.bias_correction(beta2).sqrt();
        Self { rate1: 1.0 - beta1, beta2, rate2: 1.0 - beta2, gain, unbias, eps }
    }
}

impl<L: Lane> AdamCoefficients<L> {
    /// `numerator / (unbias * sqrt(square) + eps)`. A zero gradient is safe even with `eps = 0`.
    #[inline(always)]
    pub fn divide(&self, numerator: L, square: L) -> L {
        numerator / square.sqrt().mul_add(self.unbias, nonzero(self.eps))
    }
}

impl<L: Lane> Moments<L> {
    /// Moves the averages towards `grad` and its square.
    #[inline(always)]
    pub fn take_in(&mut self, k: &AdamCoefficients<L>, grad: L) {
        self.exp_avg = self.exp_avg.lerp(grad, k.rate1);
        self.exp_avg_sq = add_square(self.exp_avg_sq * k.beta2, k.rate2, grad);
    }

    /// Adam's direction.
    #[inline(always)]
    pub fn direction(&self, k: &AdamCoefficients<L>) -> L {
        k.divide(self.exp_avg * k.gain, self.exp_avg_sq)
    }
}

/// `sum + rate * x^2`. It stops at the largest finite number, from which an average can decay again.
#[inline(always)]
pub(crate) fn add_square<L: Lane>(sum: L, rate: L, x: L) -> L {
    saturate((x * rate).mul_add(x, sum))
}

/// The largest finite number in place of infinity.
#[inline(always)]
pub(crate) fn saturate<L: Lane>(x: L) -> L {
    x.min(x.lit(L::LIMITS.max))
}

/// At least the smallest normal number.
#[inline(always)]
pub(crate) fn nonzero<L: Lane>(x: L) -> L {
    x.max(x.lit(L::LIMITS.min_normal))
}

/// Zero in place of an infinity or a NaN.
#[inline(always)]
pub(crate) fn finite_or_zero<L: Lane>(x: L) -> L {
    x.zero_unless(x.abs().le(x.lit(L::LIMITS.max)))
}

/// A flag as a coefficient, for [`Lane::is_set`].
pub(crate) fn flag(on: bool) -> f64 {
    f64::from(u8::from(on))
}
