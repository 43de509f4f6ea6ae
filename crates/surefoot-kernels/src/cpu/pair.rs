//! Vectors that go through a formula side by side.
//!
//! A rule is one long chain of dependent operations, a root and a division among them. Given one
//! vector at a time, a core's scheduler fills up with waiting work while its units stand idle.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use crate::isa::Simd;
use crate::lane::{Lane, Limits};
use crate::vector::{Real, Vector};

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
    fn zero_unless(self, mask: Self::Mask) -> Self {
        Pair(self.0.zero_unless(mask.0), self.1.zero_unless(mask.1))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Pair(L::select(mask.0, if_true.0, if_false.0), L::select(mask.1, if_true.1, if_false.1))
    }
}

/// A vector, or a pair of bundles.
pub(super) trait Bundle<T: Real, S: Simd>: Lane {
    /// The number of elements.
    const LEN: usize;

    fn repeat(vector: Vector<T, S>) -> Self;
    /// Visits each vector, with the position of its first element.
    fn for_each(self, visit: impl FnMut(usize, Vector<T, S>));
}

impl<T: Real, S: Simd> Bundle<T, S> for Vector<T, S> {
    const LEN: usize = Self::WIDTH;

    #[inline(always)]
    fn repeat(vector: Self) -> Self {
        vector
    }

    #[inline(always)]
    fn for_each(self, mut visit: impl FnMut(usize, Self)) {
        visit(0, self);
    }
}

#[expect(clippy::redundant_closure, reason = "a call through `&mut` need not be inlined")]
impl<T: Real, S: Simd, B: Bundle<T, S>> Bundle<T, S> for Pair<B> {
    const LEN: usize = 2 * B::LEN;

    #[inline(always)]
    fn repeat(vector: Vector<T, S>) -> Self {
        Pair(B::repeat(vector), B::repeat(vector))
    }

    #[inline(always)]
    fn for_each(self, mut visit: impl FnMut(usize, Vector<T, S>)) {
        self.0.for_each(
            #[inline(always)]
            |position, vector| visit(position, vector),
        );
        self.1.for_each(
            #[inline(always)]
            |position, vector| visit(B::LEN + position, vector),
        );
    }
}
