//! Vectors that go through a formula side by side.
//!
//! A rule is one long chain of dependent operations, a root and a division among them. Given one
//! vector at a time, a core's scheduler fills up with waiting work while its units stand idle.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use crate::lane::{Lane, Lane32, Limits, Word};

/// A lane, or a mask, made of two.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Pair<T>(pub T, pub T);

/// As many vectors as a codec takes at once.
pub(crate) type Four<V> = Pair<Pair<V>>;

macro_rules! each {
    ($($operator:ident $method:ident($($other:ident)?)),*) => {$(
        impl<T: $operator<Output = T>> $operator for Pair<T> {
            type Output = Self;
            #[inline(always)]
            fn $method(self $(, $other: Self)?) -> Self {
                Pair(self.0.$method($($other.0)?), self.1.$method($($other.1)?))
            }
        }
    )*};
    ($($method:ident($($other:ident),*) -> $result:ty;)*) => {$(
        #[inline(always)]
        fn $method(self $(, $other: Self)*) -> $result {
            Pair(self.0.$method($($other.0),*), self.1.$method($($other.1),*))
        }
    )*};
}
each!(Add add(other), Sub sub(other), Mul mul(other), Div div(other), Neg neg());
each!(BitAnd bitand(other), BitOr bitor(other), BitXor bitxor(other), Not not());

macro_rules! shifts {
    ($($operator:ident $method:ident),*) => {$(
        impl<W: Word> $operator<u32> for Pair<W> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, places: u32) -> Self {
                Pair(self.0.$method(places), self.1.$method(places))
            }
        }
    )*};
}
shifts!(Shl shl, Shr shr);

impl<L: Lane> Lane for Pair<L> {
    type Mask = Pair<L::Mask>;

    const LIMITS: Limits = L::LIMITS;

    each! {
        sqrt() -> Self;
        abs() -> Self;
        max(other) -> Self;
        min(other) -> Self;
        mul_add(factor, addend) -> Self;
        lt(other) -> Self::Mask;
        le(other) -> Self::Mask;
        eq(other) -> Self::Mask;
    }

    #[inline(always)]
    fn lit(self, value: f64) -> Self {
        let constant = self.0.lit(value);
        Pair(constant, constant)
    }

    #[inline(always)]
    fn is_all_set(mask: Self::Mask) -> bool {
        L::is_all_set(mask.0 & mask.1)
    }

    #[inline(always)]
    fn rarely<R>(self, code: impl FnOnce() -> R) -> R {
        self.0.rarely(code)
    }

    #[inline(always)]
    fn zero_unless(self, mask: Self::Mask) -> Self {
        Pair(self.0.zero_unless(mask.0), self.1.zero_unless(mask.1))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Pair(L::select(mask.0, if_true.0, if_false.0), L::select(mask.1, if_true.1, if_false.1))
    }
}

impl<L: Lane32> Lane32 for Pair<L> {
    type Word = Pair<L::Word>;

    each! {
        to_bits() -> Self::Word;
    }

    #[inline(always)]
    fn from_bits(bits: Self::Word) -> Self {
        Pair(L::from_bits(bits.0), L::from_bits(bits.1))
    }

    #[inline(always)]
    fn from_f16(halves: Self::Word) -> Option<Self> {
        Some(Pair(L::from_f16(halves.0)?, L::from_f16(halves.1)?))
    }

    #[inline(always)]
    fn to_f16(self) -> Option<Self::Word> {
        Some(Pair(self.0.to_f16()?, self.1.to_f16()?))
    }
}

impl<W: Word> Word for Pair<W> {
    type Mask = Pair<W::Mask>;

    each! {
        eq(other) -> Self::Mask;
        max(other) -> Self;
        min(other) -> Self;
    }

    #[inline(always)]
    fn lit(self, value: u32) -> Self {
        let constant = self.0.lit(value);
        Pair(constant, constant)
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Pair(W::select(mask.0, if_true.0, if_false.0), W::select(mask.1, if_true.1, if_false.1))
    }
}
