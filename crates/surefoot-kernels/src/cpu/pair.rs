//! Two vectors that go through a formula side by side.
//!
//! A rule is one long chain of dependent operations, a root and a division among them. Given one
//! vector at a time, a core's scheduler fills up with waiting work while its units stand idle.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use crate::lane::{Lane, Limits};

/// A lane, or a mask, made of two.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Pair<T>(pub T, pub T);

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
each!(BitAnd bitand(other), BitOr bitor(other), Not not());

impl<L: Lane> Lane for Pair<L> {
    type Mask = Pair<L::Mask>;

    const LIMITS: Limits = L::LIMITS;

    each! {
        sqrt() -> Self;
        abs() -> Self;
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
    fn zero_unless(self, mask: Self::Mask) -> Self {
        Pair(self.0.zero_unless(mask.0), self.1.zero_unless(mask.1))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Pair(L::select(mask.0, if_true.0, if_false.0), L::select(mask.1, if_true.1, if_false.1))
    }
}
