//! Decodes and encodes the blocks of an 8-bit array.
//!
//! A short block is treated as whole, since fixed lengths are quicker. The next one overwrites what
//! was too much.

use fearless_simd::prelude::*;

use crate::blocks::BLOCK;
use crate::isa::Fallback;
use crate::kernel::access::Singles;
use crate::kernel::draws::Keyed;
use crate::kernel::pair::Pair;
use crate::lane::Word;
use crate::minifloat::{Minifloat, magnitude, round};
use crate::vector::{Shorts, Words};

/// From position `BLOCK - len` on, this is set for `len` elements.
static LEADING: [[u16; BLOCK]; 2] = [[u16::MAX; BLOCK], [0; BLOCK]];

/// # Safety
/// There must be [`BLOCK`] codes, and room for as many values.
#[inline(always)]
pub(super) unsafe fn decode<S: Simd>(
    simd: S,
    format: Minifloat,
    values: *mut f32,
    (codes, scale): (*const u8, u8),
) {
    let (zero, scale) = (S::u16s::splat(simd, 0), Shorts::<S>(S::u16s::splat(simd, scale.into())));
    for turn in 0..BLOCK / S::u8s::LEN {
        let at = turn * S::u8s::LEN;
        // SAFETY: as for this function.
        unsafe {
            let (low, high) = codes.add(at).cast::<S::u8s>().read_unaligned().widen();
            let Pair(low, high) =
                format.decode(Pair(Shorts(low), Shorts(high)), Pair(scale, scale));
            let halves = [
                zero.zip_low(low.0),
                zero.zip_high(low.0),
                zero.zip_low(high.0),
                zero.zip_high(high.0),
            ];
            values.add(at).cast::<[S::u16s; 4]>().write_unaligned(halves);
        }
    }
}

/// Encodes the block of `len` values that starts at `start` in a tile, and returns its scale.
///
/// # Safety
/// The tile must have [`BLOCK`] values from there on, and there must be room for as many codes.
#[inline(always)]
pub(super) unsafe fn encode<S: Simd>(
    simd: S,
    format: Minifloat,
    codes: *mut u8,
    (tile, draws): (*const f32, Keyed<'_>),
    (start, len): (usize, usize),
) -> u8 {
    let (width, zero) = (S::u8s::LEN, Shorts::<S>(S::u16s::splat(simd, 0)));
    // The narrowest vectors have 16 bytes.
    let (mut uppers, mut largest) = ([Pair(zero, zero); BLOCK / 16], Pair(zero, zero));
    for (turn, upper) in uppers[..BLOCK / width].iter_mut().enumerate() {
        let at = start + turn * width;
        // SAFETY: as for this function.
        let values = unsafe { tile.add(at).cast::<Singles<S>>().read_unaligned() };
        let Pair(low, high) = round(values, draws.at(simd, at));
        *upper = Pair(upper_halves(low), upper_halves(high));
        if len < BLOCK {
            let mask = &LEADING.as_flattened()[BLOCK - len + turn * width..][..width];
            // SAFETY: that is two vectors.
            *upper = *upper & unsafe { mask.as_ptr().cast::<Pair<Shorts<S>>>().read_unaligned() };
        }
        largest = largest.max(magnitude(*upper));
    }
    let largest =
        largest.0.max(largest.1).0.as_slice().iter().fold(0, |most, &it| Ord::max(most, it));
    let scale = format.scale(Shorts::<Fallback>(SimdBase::splat(Fallback::new(), largest))).0[0];
    for (turn, &upper) in uppers[..BLOCK / width].iter().enumerate() {
        let Pair(low, high) = format.encode(upper, upper.lit(scale.into()));
        // SAFETY: as for this function.
        unsafe {
            codes.add(turn * width).cast::<S::u8s>().write_unaligned(low.0.relaxed_narrow(high.0))
        };
    }
    scale as u8
}

#[inline(always)]
fn upper_halves<S: Simd>(Pair(first, second): Pair<Words<S>>) -> Shorts<S> {
    Shorts(first.0.bitcast::<S::u16s>().unzip_high(second.0.bitcast::<S::u16s>()))
}
