//! How an array of numbers is stored: in which planes, and how an element is loaded and stored.
//!
//! A plane is a tensor with one element for each of the array's, or for each of its blocks. An element
//! of a plane travels as its bit pattern, in the low bits of a word. Formulas never see any of this.

use crate::dtype::Dtype;
use crate::lane::{Lane32, Word};
use crate::minifloat::{Minifloat, round};
use crate::round::Half;

/// The most planes of any codec.
pub const MAX_PLANES: usize = 2;

/// A way to store numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codec {
    /// As `f32`, `f64` or plain bytes, which takes no more than a cast.
    Cast(Dtype),
    /// As halves, rounded to nearest.
    Nearest(Half),
    /// As halves, rounded stochastically.
    Stochastic(Half),
    /// As halves rounded to nearest, and unrounded in an `f32` master copy.
    Master(Half),
    /// As halves rounded to nearest, and a byte of remainder that is rounded stochastically.
    Split(Half),
    /// As bytes that are rounded stochastically, and a scale for each [block](crate::blocks).
    Scaled(Minifloat),
}

impl Codec {
    /// One plane of this dtype, rounded to nearest.
    pub fn nearest(dtype: Dtype) -> Self {
        Self::for_dtype(dtype, Self::Nearest)
    }

    /// The given codec for a half, and otherwise a cast.
    pub fn for_dtype(dtype: Dtype, of_half: fn(Half) -> Self) -> Self {
        match dtype {
            Dtype::Bf16 => of_half(Half::Bf16),
            Dtype::F16 => of_half(Half::F16),
            _ => Self::Cast(dtype),
        }
    }

    /// The dtype of each plane. The first holds what other programs take for the array.
    #[inline(always)]
    pub fn planes(self) -> [Option<Dtype>; MAX_PLANES] {
        let dtype = |half| Some(if half == Half::Bf16 { Dtype::Bf16 } else { Dtype::F16 });
        match self {
            Self::Cast(dtype) => [Some(dtype), None],
            Self::Nearest(half) | Self::Stochastic(half) => [dtype(half), None],
            Self::Master(half) => [dtype(half), Some(Dtype::F32)],
            Self::Split(half) => [dtype(half), Some(Dtype::I8)],
            Self::Scaled(format) => [Some(format.dtype()), Some(Dtype::U8)],
        }
    }

    /// Whether its second plane has an element for each block.
    #[inline(always)]
    pub fn has_blocks(self) -> bool {
        matches!(self, Self::Scaled(_))
    }

    /// Whether [`encode`](Self::encode) uses its random word.
    #[inline(always)]
    pub fn is_random(self) -> bool {
        matches!(self, Self::Stochastic(_) | Self::Split(_) | Self::Scaled(_))
    }

    /// Whether that word can be [salted](crate::noise::salted). Only moments have blocks, and they
    /// need none.
    pub fn takes_salt(self) -> bool {
        self.is_random() && !self.has_blocks()
    }

    /// The simplest codec that decodes as this one does.
    pub fn for_reading(self) -> Self {
        if let Self::Stochastic(half) = self { Self::Nearest(half) } else { self }
    }

    /// An element's value. A device does a [`Cast`](Self::Cast) by itself.
    #[inline(always)]
    pub fn decode<L: Lane32>(self, [first, second]: [L::Word; MAX_PLANES]) -> L {
        match self {
            Self::Cast(_) => unreachable!("a cast has no bit patterns"),
            Self::Nearest(half) | Self::Stochastic(half) => half.widen(first),
            Self::Master(half) => {
                // The copy counts only while it still rounds to the half. So it gives way to a
                // user's change of the weight, and one that starts at zero fills itself.
                let master = L::from_bits(second);
                L::select(half.narrow(master, None).eq(first), master, half.widen(first))
            }
            Self::Split(half) => half.join(first, second),
            Self::Scaled(format) => L::from_bits(format.decode(first, second) << 16),
        }
    }

    /// What each plane holds of a value. A codec that has blocks takes the `scale` of the value's.
    #[inline(always)]
    pub fn encode<L: Lane32>(
        self,
        value: L,
        draw: L::Word,
        scale: L::Word,
    ) -> [L::Word; MAX_PLANES] {
        match self {
            Self::Cast(_) => unreachable!("a cast has no bit patterns"),
            Self::Nearest(half) | Self::Master(half) => [half.narrow(value, None), value.to_bits()],
            Self::Stochastic(half) => [half.narrow(value, Some(draw)), value.to_bits()],
            Self::Split(half) => half.split(value, draw),
            Self::Scaled(format) => [format.encode(round(value, draw) >> 16, scale), scale],
        }
    }
}
