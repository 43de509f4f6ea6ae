//! How an array of numbers is stored: in which planes, and how an element is loaded and stored.
//!
//! A plane is a tensor with one element for each of the array's. An element of a plane travels as
//! its bit pattern, in the low bits of a word. Formulas never see any of this.

use crate::dtype::Dtype;
use crate::lane::{Lane32, Word};
use crate::round::Half;

/// The most planes of any codec.
pub const MAX_PLANES: usize = 2;

/// What an optimizer's state calls the second plane of each codec that has one.
pub const SECOND_PLANES: [&str; 1] = ["master"];

/// A way to store numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codec {
    /// As `f32` or `f64`, which takes no more than a cast.
    Cast(Dtype),
    /// As halves, rounded to nearest.
    Nearest(Half),
    /// As halves, rounded stochastically.
    Stochastic(Half),
    /// As halves rounded to nearest, and unrounded in an `f32` master copy.
    Master(Half),
}

impl Codec {
    /// One plane of this dtype, rounded to nearest.
    pub fn nearest(dtype: Dtype) -> Self {
        Self::for_dtype(dtype, Self::Nearest)
    }

    /// A cast for `f32` and `f64`, and the given codec for a half.
    pub fn for_dtype(dtype: Dtype, of_half: fn(Half) -> Self) -> Self {
        match dtype {
            Dtype::Bf16 => of_half(Half::Bf16),
            Dtype::F16 => of_half(Half::F16),
            Dtype::F32 | Dtype::F64 => Self::Cast(dtype),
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
        }
    }

    /// The name and the dtype of the second plane.
    pub fn second_plane(self) -> Option<(&'static str, Dtype)> {
        Some(SECOND_PLANES[0]).zip(self.planes()[1])
    }

    /// Whether [`encode`](Self::encode) uses its random word.
    #[inline(always)]
    pub fn is_random(self) -> bool {
        matches!(self, Self::Stochastic(_))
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
        }
    }

    /// What each plane holds of a value.
    #[inline(always)]
    pub fn encode<L: Lane32>(self, value: L, draw: L::Word) -> [L::Word; MAX_PLANES] {
        match self {
            Self::Cast(_) => unreachable!("a cast has no bit patterns"),
            Self::Nearest(half) | Self::Master(half) => [half.narrow(value, None), value.to_bits()],
            Self::Stochastic(half) => [half.narrow(value, Some(draw)), value.to_bits()],
        }
    }
}
