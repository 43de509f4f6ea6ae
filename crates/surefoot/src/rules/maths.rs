//! The pieces that many rules are made of.

use surefoot_kernels::fields;
use surefoot_kernels::lane::Lane;

fields! {
    /// Adam's state, which most of the family shares.
    pub(crate) struct Moments { exp_avg, exp_avg_sq }

    /// The coefficients of Adam's two moving averages.
    pub(crate) struct Averaging { rate1, beta2, rate2 }

    /// Weight decay: added to the gradient as `l2 * w`, or decoupled as the factor `keep` on `w`.
    pub(crate) struct Decay { l2, keep }
}

impl Averaging<f64> {
    pub fn new((beta1, beta2): (f64, f64)) -> Self {
        Self { rate1: 1.0 - beta1, beta2, rate2: 1.0 - beta2 }
    }
}

impl<L: Lane> Moments<L> {
    /// Moves the averages towards `grad` and its square.
    #[inline(always)]
    pub fn take_in(&mut self, k: &Averaging<L>, grad: L) {
        self.exp_avg = self.exp_avg.lerp(grad, k.rate1);
        self.exp_avg_sq = add_square(self.exp_avg_sq * k.beta2, k.rate2, grad);
    }
}

impl Decay<f64> {
    pub fn new(lr: f64, weight_decay: f64, decoupled: bool) -> Self {
        match decoupled {
            true => Self { l2: 0.0, keep: 1.0 - lr * weight_decay },
            false => Self { l2: weight_decay, keep: 1.0 },
        }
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

/// `sqrt(square) * unbias + eps`. It is never 0, so a zero gradient is safe even with `eps = 0`.
#[inline(always)]
pub(crate) fn denominator<L: Lane>(square: L, unbias: L, eps: L) -> L {
    square.sqrt().mul_add(unbias, nonzero(eps))
}

/// At least the smallest normal number.
#[inline(always)]
pub(crate) fn nonzero<L: Lane>(x: L) -> L {
    x.max(x.lit(L::LIMITS.min_normal))
}

/// `weight * keep - stride * direction`.
#[inline(always)]
pub(crate) fn descend<L: Lane>(weight: L, keep: L, stride: L, direction: L) -> L {
    direction.mul_add(-stride, weight * keep)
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
