//! Floating-point numbers of one byte, for moments, under a scale that a [block](crate::blocks) shares.
//!
//! A code has 3 fraction bits, and above them an exponent, which counts from the block's scale. That
//! is an `f32`'s exponent field. So a code is decoded by a shift and an addition, and scaling is exact.
//! Code 0 is zero, and there are no subnormals. Rounding is stochastic.
//!
//! What is too small for its block goes in the direction that shortens a step: a signed number to
//! zero, and an unsigned one up to the smallest code. So however large one gradient is, no stored
//! numerator is over 9/8 of its value, and no denominator under 8/9.
//!
//! After rounding, only the upper half of an `f32` matters. So the CPU does the rest in words of 16
//! bits, twice as many at a time.

use crate::dtype::Dtype;
use crate::lane::{Lane32, Word};

/// A format of one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Minifloat {
    /// A sign, 4 exponent bits and 3 fraction bits.
    Signed,
    /// 5 exponent bits and 3 fraction bits, since squares need twice the range. A normal number
    /// never becomes zero.
    Unsigned,
}

/// An `f32`'s bits after stochastic rounding to 3 fraction bits, with leftovers below those.
#[inline(always)]
pub fn round<L: Lane32>(value: L, draw: L::Word) -> L::Word {
    value.to_bits() + (draw >> 12)
}

/// The exponent and the 3 fraction bits of an upper half.
#[inline(always)]
pub fn magnitude<W: Word>(upper: W) -> W {
    (upper & upper.lit(0x7fff)) >> 4
}

impl Minifloat {
    /// The dtype of the codes.
    #[inline(always)]
    pub fn dtype(self) -> Dtype {
        if self == Self::Signed { Dtype::I8 } else { Dtype::U8 }
    }

    /// The largest code without its sign.
    #[inline(always)]
    fn largest(self) -> u32 {
        if self == Self::Signed { 0x7f } else { 0xff }
    }

    /// The scale of a block, from the largest [`magnitude`] in it. Every code is then a normal number.
    #[inline(always)]
    pub fn scale<W: Word>(self, largest: W) -> W {
        let top = self.largest() >> 3;
        (largest >> 3).min(largest.lit(254)).max(largest.lit(top + 1)) - largest.lit(top)
    }

    /// The upper half of a code's value. The lower is zero.
    #[inline(always)]
    pub fn decode<W: Word>(self, code: W, scale: W) -> W {
        let (zero, unsigned) = (code.lit(0), code & code.lit(self.largest()));
        let upper = W::select(unsigned.eq(zero), zero, (unsigned << 4) + (scale << 7));
        if self == Self::Signed { upper | ((code << 8) & code.lit(0x8000)) } else { upper }
    }

    /// The code for the upper half of a [`round`]ed value, under the scale of its block. An
    /// infinity becomes the largest finite number.
    #[inline(always)]
    pub fn encode<W: Word>(self, upper: W, scale: W) -> W {
        let (magnitude, origin) = (magnitude(upper), scale << 3);
        let code = (magnitude.max(origin) - origin).min(upper.lit(self.largest()));
        match self {
            Self::Signed => code | ((upper >> 8) & upper.lit(0x80)),
            Self::Unsigned => code.max(magnitude.min(upper.lit(1))),
        }
    }
}
