//! Conversions between `f32` and the two 16-bit types, for every device.
//!
//! A half travels as its bit pattern in the low 16 bits of a word. Rounding is to nearest, ties to
//! even, or stochastic: to either neighbour, with probability in proportion to nearness. Unlike
//! IEEE conversion, a finite value never becomes infinite; it stops at the largest finite half.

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
/// The further fraction bits that a remainder holds.
const REMAINDER_BITS: u32 = 8;

impl Half {
    /// The half's value, exactly.
    #[inline(always)]
    pub fn widen<L: Lane32>(self, half: L::Word) -> L {
        match (self == Half::F16, L::from_f16(half)) {
            (true, Some(value)) => value,
            _ => self.widen_extended(half, 0),
        }
    }

    /// Rounds stochastically given a random word, else to nearest.
    #[inline(always)]
    pub fn narrow<L: Lane32>(self, value: L, draw: Option<L::Word>) -> L::Word {
        self.narrow_extended(value, draw, 0)
    }

    /// The nearest half and a remainder: a signed byte, in 256ths of the spacing of halves. The
    /// remainder is rounded stochastically.
    #[inline(always)]
    pub fn split<L: Lane32>(self, value: L, draw: L::Word) -> [L::Word; 2] {
        let extended = self.narrow_extended(value, Some(draw), REMAINDER_BITS);
        [(extended + draw.lit(0x80)) >> REMAINDER_BITS, extended & draw.lit(0xff)]
    }

    /// The reverse of [`split`](Self::split). Whatever the remainder, the result splits into this
    /// very half again, so the remainder gives way to a user's change of the weight.
    #[inline(always)]
    pub fn join<L: Lane32>(self, half: L::Word, remainder: L::Word) -> L {
        let offset = (remainder ^ half.lit(0x80)) - half.lit(0x80);
        let joined: L = self.widen_extended((half << REMAINDER_BITS) + offset, REMAINDER_BITS);
        // A remainder that was left beside a zero or an infinity can make nonsense of it. Beside a
        // `bf16` zero it would make a subnormal, which is slow.
        let (alone, slack): (L, _) =
            (self.widen(half), if self == Half::F16 { F16_MIN_NORMAL } else { 0.0 });
        L::select((joined - alone).abs().lt(alone.abs() + alone.lit(slack)), joined, alone)
    }

    /// The value of a half that has `extra` more fraction bits.
    #[inline(always)]
    fn widen_extended<L: Lane32>(self, half: L::Word, extra: u32) -> L {
        match self {
            Half::Bf16 => L::from_bits(half << (16 - extra)),
            Half::F16 => widen_f16(half, extra),
        }
    }

    /// Rounds to such a half. Only one without `extra` bits can be rounded to nearest.
    #[inline(always)]
    fn narrow_extended<L: Lane32>(self, value: L, draw: Option<L::Word>, extra: u32) -> L::Word {
        if L::is_all_set(value.abs().le(value.lit(self.max()))) {
            return self.narrow_in_range(value, draw, extra);
        }
        value.rarely(
            #[inline(always)]
            move || self.narrow_any(value, draw, extra),
        )
    }

    #[inline(always)]
    fn narrow_any<L: Lane32>(self, value: L, draw: Option<L::Word>, extra: u32) -> L::Word {
        let (bits, largest) = (value.to_bits(), value.lit(self.max()));
        let rounded = self.narrow_in_range(value.min(largest).max(-largest), draw, extra);
        // One step past the largest half is infinity, and all ones is a NaN in both formats.
        let (infinity, nan) = (rounded + bits.lit(1 << extra), bits.lit(0x7fff << extra));
        let special = Word::select(value.eq(value), infinity, nan);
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
    fn narrow_in_range<L: Lane32>(self, value: L, draw: Option<L::Word>, extra: u32) -> L::Word {
        let (bits, dropped) = (value.to_bits(), 16 - extra);
        let unsigned = match (self, draw, value.to_f16()) {
            (Half::Bf16, ..) => return (bits + increment(bits, dropped, draw)) >> dropped,
            (Half::F16, None, Some(nearest)) => return nearest,
            (Half::F16, None, None) => nearest_f16(value.abs()),
            (Half::F16, Some(draw), _) => stochastic_f16(value.abs(), draw, extra),
        };
        unsigned | ((bits >> dropped) & bits.lit(0x8000 << extra))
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
fn stochastic_f16<L: Lane32>(magnitude: L, draw: L::Word, extra: u32) -> L::Word {
    // Subnormals are spread evenly over the binade below the normal numbers, and rounded there.
    let lifted = (magnitude + magnitude.lit(F16_MIN_NORMAL)) * magnitude.lit(0.5);
    drop_to_f16(magnitude.max(lifted).to_bits(), Some(draw), extra)
}

#[inline(always)]
fn nearest_f16<L: Lane32>(magnitude: L) -> L::Word {
    let bits = magnitude.to_bits();
    // Near 0.5 an f32 has the spacing of the subnormals, so adding rounds them, and only once.
    let subnormal = (magnitude + magnitude.lit(0.5)).to_bits() - bits.lit(0.5_f32.to_bits());
    let is_subnormal = magnitude.lt(magnitude.lit(F16_MIN_NORMAL));
    Word::select(is_subnormal, subnormal, drop_to_f16(bits, None, 0))
}

#[inline(always)]
fn drop_to_f16<W: Word>(bits: W, draw: Option<W>, extra: u32) -> W {
    (bits + increment(bits, 13 - extra, draw) - bits.lit(F16_REBIAS << 23)) >> (13 - extra)
}

#[inline(always)]
fn widen_f16<L: Lane32>(half: L::Word, extra: u32) -> L {
    let unsigned = (half << (13 - extra)) & half.lit(0x0fff_ffff);
    let normal = L::from_bits(unsigned + half.lit(F16_REBIAS << 23));
    // This undoes the lifting of a subnormal, and is no smaller than any normal number was.
    let finite = normal.min(normal + normal - normal.lit(F16_MIN_NORMAL)).to_bits();
    let is_special = (unsigned & half.lit(0x0f80_0000)).eq(half.lit(0x0f80_0000));
    // A NaN becomes quiet, as it does by the instruction.
    let quiet = (unsigned & half.lit(0x007f_ffff)).min(half.lit(1)) << 22;
    let magnitude = Word::select(is_special, unsigned | quiet | half.lit(0x7f80_0000), finite);
    L::from_bits(magnitude | ((half << (16 - extra)) & half.lit(1 << 31)))
}
