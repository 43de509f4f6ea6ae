//! One plain number as a [`Lane`], for sweeps on a CPU without vector instructions.
//!
//! An emulated vector would do, but compiling every formula for one takes longer than for all the
//! real instruction sets together.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::lane::{Lane, Limits};
use crate::vector::Real;

/// `f32` arithmetic goes through `f64`, which is wide enough that rounding twice changes nothing.
#[derive(Clone, Copy)]
pub(super) struct Single<T>(pub T);

macro_rules! operators {
    ($($operator:ident $method:ident($($other:ident)?)),*) => {$(
        impl<T: Real> $operator for Single<T> {
            type Output = Self;
            #[inline(always)]
            fn $method(self $(, $other: Self)?) -> Self {
                self.lit(self.0.to_double().$method($($other.0.to_double())?))
            }
        }
    )*};
}
operators!(Add add(other), Sub sub(other), Mul mul(other), Div div(other), Neg neg());

impl<T: Real> Lane for Single<T> {
    type Mask = bool;

    const LIMITS: Limits = T::LIMITS;

    #[inline(always)]
    fn lit(self, value: f64) -> Self {
        Self(T::from_double(value))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.lit(self.0.to_double().sqrt())
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.lit(self.0.to_double().abs())
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(T::fused(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    fn lt(self, other: Self) -> bool {
        self.0.to_double() < other.0.to_double()
    }

    #[inline(always)]
    fn le(self, other: Self) -> bool {
        self.0.to_double() <= other.0.to_double()
    }

    #[inline(always)]
    fn eq(self, other: Self) -> bool {
        self.0.to_double() == other.0.to_double()
    }

    #[inline(always)]
    fn is_all_set(mask: bool) -> bool {
        mask
    }

    #[inline(always)]
    fn select(mask: bool, if_true: Self, if_false: Self) -> Self {
        if mask { if_true } else { if_false }
    }
}
