//! The element types of tensors.

use std::fmt;

pub use half::{bf16, f16};

use crate::lane::Limits;

/// The element type of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE half precision: 5 exponent bits and 10 fraction bits.
    F16,
    /// The upper half of an `f32`: 8 exponent bits and 7 fraction bits.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// An unsigned byte. Only an optimizer's state has it.
    U8,
    /// A signed byte. Only an optimizer's state has it.
    I8,
}

impl Dtype {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Dtype::U8 | Dtype::I8 => 1,
            Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::F32 => 4,
            Dtype::F64 => 8,
        }
    }

    /// Whether this is one of the two 16-bit types.
    pub const fn is_half(self) -> bool {
        self.size() == 2
    }

    /// The type in which arithmetic on such elements is done.
    #[doc(hidden)]
    pub const fn computed_in(self) -> Dtype {
        if matches!(self, Dtype::F64) { self } else { Dtype::F32 }
    }

    /// The range of that type.
    #[doc(hidden)]
    pub const fn limits(self) -> Limits {
        if matches!(self, Dtype::F64) { Limits::DOUBLE } else { Limits::SINGLE }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Dtype::F16 => "f16",
            Dtype::Bf16 => "bf16",
            Dtype::F32 => "f32",
            Dtype::F64 => "f64",
            Dtype::U8 => "u8",
            Dtype::I8 => "i8",
        })
    }
}

/// A Rust type that tensors can hold: `f32`, `f64`, [`bf16`] or [`f16`](struct@f16).
///
/// It is sealed, and its supertraits may change.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The run-time name of the type.
    const DTYPE: Dtype;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
