//! Registers of halves, to and from twice as many of `f32`.

use fearless_simd::prelude::*;

use super::pair::{Bundle, Pair};
use crate::isa::rarely;
use crate::lane::{Lane, Lane32};
use crate::round::Half;
use crate::vector::{Vector, Words};

/// As many as are rounded at once.
pub(super) type Four<V> = Pair<Pair<V>>;

/// The bit patterns, a word for each.
#[inline(always)]
pub(super) fn unpack<S: Simd>(halves: S::u16s) -> Pair<Words<S>> {
    let (low, high) = halves.widen();
    Pair(Words(low), Words(high))
}

#[inline(always)]
pub(super) fn widen<S: Simd>(half: Half, halves: S::u16s) -> Pair<Vector<f32, S>> {
    let Pair(low, high) = unpack::<S>(halves);
    Pair(half.widen(low), half.widen(high))
}

/// Rounds stochastically given random words, else to nearest.
#[inline(always)]
pub(super) fn narrow<S: Simd>(
    half: Half,
    values: Four<Vector<f32, S>>,
    draws: Option<Four<Words<S>>>,
) -> Pair<S::u16s> {
    // As integers, so that a NaN counts as the largest.
    let mut largest = values.0.0.lit(0.0).to_bits().0;
    Lane::abs(values).for_each(
        #[inline(always)]
        |_, magnitude| largest = largest.max(magnitude.to_bits().0),
    );
    let limit = values.0.0.lit(half.max()).to_bits().0;
    if largest.cast_signed().simd_gt(limit.cast_signed()).any_true() {
        rarely();
        return narrow_as::<S, false>(half, values, draws);
    }
    narrow_as::<S, true>(half, values, draws)
}

#[inline(always)]
fn narrow_as<S: Simd, const IN_RANGE: bool>(
    half: Half,
    values: Four<Vector<f32, S>>,
    draws: Option<Four<Words<S>>>,
) -> Pair<S::u16s> {
    macro_rules! round {
        ($pair:tt $vector:tt) => {{
            let draw = match draws {
                Some(draws) => Some(draws.$pair.$vector),
                None => None,
            };
            let value = values.$pair.$vector;
            if IN_RANGE { half.narrow_in_range(value, draw) } else { half.narrow(value, draw) }.0
        }};
    }
    Pair(round!(0 0).relaxed_narrow(round!(0 1)), round!(1 0).relaxed_narrow(round!(1 1)))
}
