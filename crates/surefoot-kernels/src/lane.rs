//! "A number": what per-element maths is written against.
//!
//! A SIMD vector is a [`Lane`], and so is the recorder that prints CUDA C. Every operation here is
//! exact or correctly rounded, so a function of lanes has the same bits wherever it runs. There is
//! no way for a result to branch on a lane's value; use [`Lane::select`].

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

/// The range of a floating-point type.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The smallest positive normal number.
    pub min_normal: f64,
    /// The largest finite number.
    pub max: f64,
    /// The distance from 1 to the next number.
    pub epsilon: f64,
}

impl Limits {
    /// Of `f32`.
    pub const SINGLE: Self = Self {
        min_normal: f32::MIN_POSITIVE as f64,
        max: f32::MAX as f64,
        epsilon: f32::EPSILON as f64,
    };
    /// Of `f64`.
    pub const DOUBLE: Self =
        Self { min_normal: f64::MIN_POSITIVE, max: f64::MAX, epsilon: f64::EPSILON };

    /// A magnitude whose square, even when doubled, is still finite.
    #[inline(always)]
    pub fn max_to_square(self) -> f64 {
        0.5 * self.max.sqrt()
    }
}

/// One or more floating-point numbers, treated alike.
pub trait Lane:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The result of a comparison.
    type Mask: Copy
        + BitAnd<Output = Self::Mask>
        + BitOr<Output = Self::Mask>
        + Not<Output = Self::Mask>;

    /// The range of the numbers.
    const LIMITS: Limits;

    /// A constant, rounded to the lane's type. `self` only lends its kind.
    fn lit(self, value: f64) -> Self;
    /// The square root.
    fn sqrt(self) -> Self;
    /// The magnitude.
    fn abs(self) -> Self;
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self < other`; false if either is NaN.
    fn lt(self, other: Self) -> Self::Mask;
    /// `self <= other`; false if either is NaN.
    fn le(self, other: Self) -> Self::Mask;
    /// `self == other`; false if either is NaN.
    fn eq(self, other: Self) -> Self::Mask;
    /// `if_true` where the mask is set, else `if_false`.
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    /// Whether the mask is known to be set throughout, which a recorder never knows. It may only
    /// skip work that would change nothing.
    #[inline(always)]
    fn is_all_set(_mask: Self::Mask) -> bool {
        false
    }

    /// Runs code that is seldom needed, out of the way of the rest. `self` only lends its kind.
    #[inline(always)]
    fn rarely<R>(self, code: impl FnOnce() -> R) -> R {
        code()
    }

    /// `self > other`; false if either is NaN.
    #[inline(always)]
    fn gt(self, other: Self) -> Self::Mask {
        other.lt(self)
    }

    /// `self` where the mask is set, else +0.
    #[inline(always)]
    fn zero_unless(self, mask: Self::Mask) -> Self {
        Self::select(mask, self, self.lit(0.0))
    }

    /// Whether a coefficient that stands for a flag is on.
    #[inline(always)]
    fn is_set(self) -> Self::Mask {
        self.gt(self.lit(0.0))
    }

    /// The larger. A tie or a NaN gives `self`, where hardware maxima differ by platform.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::select(other.gt(self), other, self)
    }

    /// The smaller. A tie or a NaN gives `self`.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::select(other.lt(self), other, self)
    }

    /// The point that is `fraction` of the way to `target`.
    #[inline(always)]
    fn lerp(self, target: Self, fraction: Self) -> Self {
        (target - self).mul_add(fraction, self)
    }

    /// 1 or -1 by sign. Zero and NaN stay as they are.
    #[inline(always)]
    fn sign(self) -> Self {
        let (zero, one) = (self.lit(0.0), self.lit(1.0));
        Self::select(self.gt(zero), one, Self::select(self.lt(zero), -one, self))
    }

    /// Zero in place of a subnormal, on which many CPUs compute a hundred times slower.
    #[inline(always)]
    fn flush_subnormal(self) -> Self {
        self.zero_unless(!self.abs().lt(self.lit(Self::LIMITS.min_normal)))
    }
}

/// A lane of `f32` whose bits can be worked on.
pub trait Lane32: Lane {
    /// As many unsigned 32-bit integers.
    type Word: Word<Mask = Self::Mask>;

    /// The bit pattern.
    fn to_bits(self) -> Self::Word;
    /// The number with this bit pattern.
    fn from_bits(bits: Self::Word) -> Self;

    /// The value of the `f16` in each word, if there is an instruction for that.
    #[inline(always)]
    fn from_f16(_halves: Self::Word) -> Option<Self> {
        None
    }

    /// The nearest `f16`, if there is an instruction for that.
    #[inline(always)]
    fn to_f16(self) -> Option<Self::Word> {
        None
    }
}

/// One or more unsigned integers, which have 32 bits unless stated. Arithmetic wraps.
pub trait Word:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
    /// The result of a comparison.
    type Mask: Copy;

    /// A constant. `self` only lends its kind.
    fn lit(self, value: u32) -> Self;
    /// `self == other`.
    fn eq(self, other: Self) -> Self::Mask;
    /// `if_true` where the mask is set, else `if_false`.
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;
    /// The larger.
    fn max(self, other: Self) -> Self;
    /// The smaller.
    fn min(self, other: Self) -> Self;
}
