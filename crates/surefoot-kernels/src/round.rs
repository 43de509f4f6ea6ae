//! Conversions between `f32` and the two 16-bit types, for every device.
//!
//! A half travels as its bit pattern in the low 16 bits of a word. Rounding is to nearest, ties to
//! even, or stochastic: to either neighbour, with probability in proportion to nearness. Unlike
//! IEEE conversion, a finite value never becomes infinite; it stops at the largest finite half.

use crate::isa::rarely;
use crate::lane::{Lane32, Word};

/// A 16-bit floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    /// 8 exponent bits and 7 fraction bits.
    Bf16,
    /// 5 exponent bits and 10 fraction bits.
    F16,
}

const BF16_MAX: f64 = f32::from_bits(0x7f7f_0000) as f64;
const F16_MAX: f64 = 65504.0;
const F16_MIN_NORMAL: f64 = 1.0 / 16384.0;
/// The difference between the exponent biases of `f32` and `f16`.
const F16_REBIAS: u32 = 127 - 15;

impl Half {
    /// The half's value, exactly.
    #[inline(always)]
    pub fn widen<L: Lane32>(self, half: L::Word) -> L {
        match self {
            Half::Bf16 => L::from_bits(half << 16),
            Half::F16 => widen_f16(half),
        }
    }

    /// Rounds stochastically given a random word, else to nearest.
    #[inline(always)]
    pub fn narrow<L: Lane32>(self, value: L, draw: Option<L::Word>) -> L::Word {
        let (bits, largest) = (value.to_bits(), value.lit(self.max()));
        if L::is_all_set(value.abs().le(largest)) {
            return self.narrow_in_range(value, draw);
        }
        rarely();
        let rounded = self.narrow_in_range(value.min(largest).max(-largest), draw);
        // One step past the largest half is infinity, and all ones is a NaN in both formats.
        let special = Word::select(value.eq(value), rounded + bits.lit(1), bits.lit(0x7fff));
        Word::select(value.abs().le(value.lit(L::LIMITS.max)), rounded, special)
    }

    #[inline(always)]
    fn max(self) -> f64 {
        match self {
            Half::Bf16 => BF16_MAX,
            Half::F16 => F16_MAX,
        }
    }

    /// For a value that is neither too large nor NaN.
    #[inline(always)]
    fn narrow_in_range<L: Lane32>(self, value: L, draw: Option<L::Word>) -> L::Word {
        let bits = value.to_bits();
        match self {
            Half::Bf16 => (bits + increment(bits, 16, draw)) >> 16,
            Half::F16 => narrow_f16(value.abs(), draw) | ((bits >> 16) & bits.lit(0x8000)),
        }
    }
}

/// What to add to a bit pattern so that dropping its `dropped` low bits rounds it.
#[inline(always)]
fn increment<W: Word>(bits: W, dropped: u32, draw: Option<W>) -> W {
    match draw {
        Some(draw) => draw >> (32 - dropped),
        None => bits.lit((1 << (dropped - 1)) - 1) + ((bits >> dropped) & bits.lit(1)),
    }
}

#[inline(always)]
fn narrow_f16<L: Lane32>(magnitude: L, draw: Option<L::Word>) -> L::Word {
    let bits = magnitude.to_bits();
    let subnormal = match draw {
        // Subnormals are spaced like the smallest normal numbers, so round there and step back.
        Some(_) => {
            narrow_normal_f16(magnitude + magnitude.lit(F16_MIN_NORMAL), draw) - bits.lit(0x400)
        }
        // That would round twice. Near 0.5 an f32 has the spacing itself, so adding rounds once.
        None => (magnitude + magnitude.lit(0.5)).to_bits() - bits.lit(0.5_f32.to_bits()),
    };
    let is_subnormal = magnitude.lt(magnitude.lit(F16_MIN_NORMAL));
    Word::select(is_subnormal, subnormal, narrow_normal_f16(magnitude, draw))
}

#[inline(always)]
fn narrow_normal_f16<L: Lane32>(magnitude: L, draw: Option<L::Word>) -> L::Word {
    let bits = magnitude.to_bits();
    ((bits + increment(bits, 13, draw)) >> 13) - bits.lit(F16_REBIAS << 10)
}

#[inline(always)]
fn widen_f16<L: Lane32>(half: L::Word) -> L {
    let exponent = half & half.lit(0x7c00);
    let normal = ((half & half.lit(0x7fff)) << 13) + half.lit(F16_REBIAS << 23);
    // Give a subnormal the leading 1 that it lacks, then subtract what that 1 is worth.
    let lifted = L::from_bits(normal + half.lit(1 << 23));
    let subnormal = (lifted - lifted.lit(F16_MIN_NORMAL)).to_bits();
    let special = normal | half.lit(0x7f80_0000);
    let unsigned = Word::select(exponent.eq(half.lit(0x7c00)), special, normal);
    let unsigned = Word::select(exponent.eq(half.lit(0)), subnormal, unsigned);
    L::from_bits(unsigned | ((half & half.lit(0x8000)) << 16))
}
