//! SIMD vectors of the CPU's native width, as [`Lane`]s.
//!
//! The width differs by instruction set. That is harmless for per-element maths; a reduction must
//! fix its own number of logical lanes, a multiple of [`MAX_WIDTH`].

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Shl, Shr, Sub};

use fearless_simd::SimdFloatElement;
use fearless_simd::prelude::*;

use crate::dtype::Element;
use crate::lane::{Lane, Lane32, Limits, Word};

/// The most elements in any [`Vector`].
pub const MAX_WIDTH: usize = 16;

/// A type that kernels compute in: `f32` or `f64`. Its supertraits may change.
// The methods have names of their own, since those of `num-traits` and candle would clash.
pub trait Real: Element + SimdFloatElement {
    /// The range of the type.
    #[doc(hidden)]
    const LIMITS: Limits;

    /// Rounds to nearest.
    #[doc(hidden)]
    fn from_double(value: f64) -> Self;
    /// Exact.
    #[doc(hidden)]
    fn to_double(self) -> f64;
    /// `value * factor + addend`, rounded once on any CPU.
    #[doc(hidden)]
    fn fused(value: Self, factor: Self, addend: Self) -> Self;
    /// Hands `sink` the elements as `f64` vectors, each with the position of its first element.
    #[doc(hidden)]
    fn widen<S: Simd>(vector: Vector<Self, S>, sink: impl FnMut(usize, Vector<f64, S>));
    /// [`Lane::zero_unless`] in one instruction, which needs the concrete type.
    #[doc(hidden)]
    fn masked<S: Simd>(vector: Vector<Self, S>, mask: Mask<Self, S>) -> Vector<Self, S>;
}

impl Real for f32 {
    const LIMITS: Limits = Limits::SINGLE;

    #[inline(always)]
    fn from_double(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn to_double(self) -> f64 {
        self.into()
    }

    fn fused(value: Self, factor: Self, addend: Self) -> Self {
        libm::fmaf(value, factor, addend)
    }

    #[inline(always)]
    fn widen<S: Simd>(vector: Vector<Self, S>, mut sink: impl FnMut(usize, Vector<f64, S>)) {
        let (low, high) = vector.0.widen();
        sink(0, Vector(low));
        sink(Vector::<f64, S>::WIDTH, Vector(high));
    }

    #[inline(always)]
    fn masked<S: Simd>(vector: Vector<Self, S>, mask: Mask<Self, S>) -> Vector<Self, S> {
        Vector((vector.0.bitcast::<S::u32s>() & mask.to_vector().bitcast::<S::u32s>()).bitcast())
    }
}

impl Real for f64 {
    const LIMITS: Limits = Limits::DOUBLE;

    #[inline(always)]
    fn from_double(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn to_double(self) -> f64 {
        self
    }

    fn fused(value: Self, factor: Self, addend: Self) -> Self {
        libm::fma(value, factor, addend)
    }

    #[inline(always)]
    fn widen<S: Simd>(vector: Vector<Self, S>, mut sink: impl FnMut(usize, Vector<f64, S>)) {
        sink(0, vector);
    }

    #[inline(always)]
    fn masked<S: Simd>(vector: Vector<Self, S>, mask: Mask<Self, S>) -> Vector<Self, S> {
        Vector((vector.0.bitcast::<S::u64s>() & mask.to_vector().bitcast::<S::u64s>()).bitcast())
    }
}

/// One register of `T`. The field is there for shuffles; do arithmetic through [`Lane`], since the
/// inner type's `mul_add`, `min` and `max` vary by platform.
#[derive(Clone, Copy)]
pub struct Vector<T: Real, S: Simd>(pub T::Native<S>);

/// The result of comparing two [`Vector`]s.
pub type Mask<T, S> = <<T as SimdFloatElement>::Native<S> as SimdBase<S>>::Mask;

/// One register of `u32`.
#[derive(Clone, Copy)]
pub struct Words<S: Simd>(pub S::u32s);

/// One register of `u16`.
#[derive(Clone, Copy)]
pub struct Shorts<S: Simd>(pub S::u16s);

impl<T: Real, S: Simd> Vector<T, S> {
    /// The number of elements.
    pub const WIDTH: usize = <T::Native<S>>::LEN;

    /// `value` in every element.
    #[inline(always)]
    pub fn splat(simd: S, value: T) -> Self {
        Self(SimdBase::splat(simd, value))
    }

    /// The first [`WIDTH`](Self::WIDTH) elements of `source`.
    #[inline(always)]
    pub fn load(simd: S, source: &[T]) -> Self {
        Self(SimdBase::from_slice(simd, &source[..Self::WIDTH]))
    }

    /// Overwrites the first [`WIDTH`](Self::WIDTH) elements of `target`.
    #[inline(always)]
    pub fn store(self, target: &mut [T]) {
        self.0.store_slice(&mut target[..Self::WIDTH]);
    }

    /// The elements.
    #[inline(always)]
    pub fn as_slice(&self) -> &[T] {
        self.0.as_slice()
    }

    /// Out of line, since a copy of its many operations at every use would dominate the build time.
    #[inline(never)]
    fn mul_add_in_software(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add_precise(factor.0, addend.0))
    }

    /// The larger, in one instruction. Portable only without NaNs and negative zeros.
    #[inline(always)]
    pub fn max_of_magnitudes(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    /// The largest element. Portable only without NaNs and negative zeros.
    #[inline(always)]
    pub fn largest_magnitude(self) -> T {
        self.0.reduce_max()
    }
}

macro_rules! forward_operators {
    ($generics:tt $wrapper:ty: $($operator:ident $method:ident),*) => {
        $(forward_operators!(@one $generics $wrapper, $operator $method);)*
    };
    (@one [$($generics:tt)*] $wrapper:ty, $operator:ident $method:ident) => {
        impl<$($generics)*> $operator for $wrapper {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    };
}
forward_operators!([T: Real, S: Simd] Vector<T, S>: Add add, Sub sub, Mul mul, Div div);

impl<T: Real, S: Simd> Neg for Vector<T, S> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        Self(-self.0)
    }
}

/// [`Lane::max`] and [`Lane::min`] in one instruction. Those of x86 give their second operand on a
/// tie or a NaN, which the portable library does not promise.
#[cfg(target_arch = "x86_64")]
macro_rules! x86_extremum {
    ($method:ident by $beats:ident: $($bytes:pat => $instruction:ident),*) => {
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            use std::mem::transmute_copy as cast;
            match (size_of::<Self>(), size_of::<T>()) {
                // SAFETY: a vector of that size is that register, and proves that the CPU has it.
                $($bytes => unsafe { cast(&std::arch::x86_64::$instruction(cast(&other), cast(&self))) },)*
                _ => Self::select(other.$beats(self), other, self),
            }
        }
    };
}

impl<T: Real, S: Simd> Lane for Vector<T, S> {
    type Mask = Mask<T, S>;

    const LIMITS: Limits = T::LIMITS;

    #[cfg(target_arch = "x86_64")]
    x86_extremum!(max by gt: (32, 4) => _mm256_max_ps, (32, 8) => _mm256_max_pd,
                             (64, 4) => _mm512_max_ps, (64, 8) => _mm512_max_pd);
    #[cfg(target_arch = "x86_64")]
    x86_extremum!(min by lt: (32, 4) => _mm256_min_ps, (32, 8) => _mm256_min_pd,
                             (64, 4) => _mm512_min_ps, (64, 8) => _mm512_min_pd);

    #[inline(always)]
    fn lit(self, value: f64) -> Self {
        Self::splat(self.0.token(), T::from_double(value))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.sqrt())
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(self.0.abs())
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        if self.0.token().level().is_fallback() {
            return self.mul_add_in_software(factor, addend);
        }
        Self(self.0.mul_add_precise(factor.0, addend.0))
    }

    #[inline(always)]
    fn lt(self, other: Self) -> Self::Mask {
        self.0.simd_lt(other.0)
    }

    #[inline(always)]
    fn le(self, other: Self) -> Self::Mask {
        self.0.simd_le(other.0)
    }

    #[inline(always)]
    fn eq(self, other: Self) -> Self::Mask {
        self.0.simd_eq(other.0)
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Self(mask.select(if_true.0, if_false.0))
    }

    #[inline(always)]
    fn is_all_set(mask: Self::Mask) -> bool {
        mask.all_true()
    }

    #[inline(always)]
    fn rarely<R>(self, code: impl FnOnce() -> R) -> R {
        #[cold]
        #[inline(never)]
        fn out_of_line<S: Simd, R>(simd: S, code: impl FnOnce() -> R) -> R {
            simd.vectorize(code)
        }
        out_of_line(self.0.token(), code)
    }

    #[inline(always)]
    fn zero_unless(self, mask: Self::Mask) -> Self {
        T::masked(self, mask)
    }
}

impl<S: Simd> Lane32 for Vector<f32, S> {
    type Word = Words<S>;

    #[inline(always)]
    fn to_bits(self) -> Words<S> {
        Words(self.0.bitcast())
    }

    #[inline(always)]
    fn from_bits(bits: Words<S>) -> Self {
        Self(bits.0.bitcast())
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn from_f16(halves: Words<S>) -> Option<Self> {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy as cast;
        // SAFETY: a vector of that size is that register, and proves that the CPU has it and F16C.
        unsafe {
            match size_of::<Self>() {
                32 => {
                    let [low, high]: [__m128i; 2] = cast(&halves);
                    Some(cast(&_mm256_cvtph_ps(_mm_packus_epi32(low, high))))
                }
                64 => Some(cast(&_mm512_cvtph_ps(_mm512_cvtepi32_epi16(cast(&halves))))),
                _ => None,
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn to_f16(self) -> Option<Words<S>> {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy as cast;
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // SAFETY: as in `from_f16`.
        unsafe {
            match size_of::<Self>() {
                32 => Some(cast(&_mm256_cvtepu16_epi32(_mm256_cvtps_ph::<NEAREST>(cast(&self))))),
                64 => Some(cast(&_mm512_cvtepu16_epi32(_mm512_cvtps_ph::<NEAREST>(cast(&self))))),
                _ => None,
            }
        }
    }
}

macro_rules! words {
    ($($wrapper:ident: $mask:ident),*) => {$(
        forward_operators!([S: Simd] $wrapper<S>: Add add, Sub sub, Mul mul, BitAnd bitand, BitOr bitor, BitXor bitxor);

        impl<S: Simd> Shl<u32> for $wrapper<S> {
            type Output = Self;
            #[inline(always)]
            fn shl(self, places: u32) -> Self {
                Self(self.0 << places)
            }
        }

        impl<S: Simd> Shr<u32> for $wrapper<S> {
            type Output = Self;
            #[inline(always)]
            fn shr(self, places: u32) -> Self {
                Self(self.0 >> places)
            }
        }

        impl<S: Simd> Word for $wrapper<S> {
            type Mask = S::$mask;

            #[inline(always)]
            fn lit(self, value: u32) -> Self {
                Self(SimdBase::splat(self.0.token(), value as _))
            }

            #[inline(always)]
            fn eq(self, other: Self) -> Self::Mask {
                self.0.simd_eq(other.0)
            }

            #[inline(always)]
            fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
                Self(mask.select(if_true.0, if_false.0))
            }

            #[inline(always)]
            fn max(self, other: Self) -> Self {
                Self(self.0.max(other.0))
            }

            #[inline(always)]
            fn min(self, other: Self) -> Self {
                Self(self.0.min(other.0))
            }
        }
    )*};
}
words!(Words: mask32s, Shorts: mask16s);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch;
    use crate::isa::Isa;

    fn check_extrema<T: Real>() {
        let numbers = [0.0, -0.0, 1.0, -2.0, f64::INFINITY, f64::NAN];
        for (a, b) in numbers.into_iter().flat_map(|a| numbers.map(|b| (a, b))) {
            let expected = [if b > a { b } else { a }, if b < a { b } else { a }];
            for isa in Isa::available() {
                let found = dispatch!(isa, simd => {
                    let a = Vector::splat(simd, T::from_double(a));
                    [a.max(a.lit(b)), a.min(a.lit(b))].map(|vector| vector.as_slice()[0].to_double())
                });
                assert_eq!(
                    found.map(f64::to_bits),
                    expected.map(f64::to_bits),
                    "{a}, {b}, {isa:?}"
                );
            }
        }
    }

    #[test]
    fn a_tie_or_a_nan_gives_the_first_on_every_path() {
        check_extrema::<f32>();
        check_extrema::<f64>();
    }
}
