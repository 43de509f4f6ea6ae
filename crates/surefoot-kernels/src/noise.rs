//! Counter-based randomness: each element's draw depends on a key and its index, and on nothing else.
//!
//! Threads, devices and shards therefore agree without sharing a generator, and a checkpoint has no
//! generator to save.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use crate::lane::{Lane32, Word};
use crate::layout::Layout;

/// Selects one sequence of draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    /// A key that is unrelated to this one, and to those for other values of `part`.
    pub fn with(self, part: u64) -> Self {
        let mix = |value| SplitMix64::seed_from_u64(value).next_u64();
        Self(mix(mix(self.0) ^ part))
    }

    /// What [`draw`] takes of the key.
    pub fn multiplier(self) -> u32 {
        self.0 as u32 | 1
    }
}

/// An element's number is `first` plus its offset in `layout`. This lets a shard, or a tensor swept
/// in another order, draw the random numbers of the whole tensor in row-major order.
#[derive(Clone, Debug)]
pub struct Numbering {
    /// The number of the first element.
    pub first: usize,
    /// The whole tensor's strides.
    pub layout: Layout,
}

/// Indices are scrambled as rows of this many, which is the stride of a GPU thread.
pub const ROW: usize = crate::order::LANES;

/// The part of an element's draws that all keys share: an odd hash of its index modulo 2^32.
///
/// It is a product so that dense sweeps need no hash per element: they keep the columns' factors,
/// and fold the row's into the key.
#[inline(always)]
pub fn scramble<W: Word>(index: W) -> W {
    column_factor(index) * row_factor(index)
}

/// The factor of [`scramble`] that depends on `index % ROW` alone.
#[inline(always)]
pub fn column_factor<W: Word>(index: W) -> W {
    odd_hash(index | index.lit(!(ROW as u32 - 1)))
}

/// The factor of [`scramble`] that depends on `index / ROW` alone.
#[inline(always)]
pub fn row_factor<W: Word>(index: W) -> W {
    odd_hash(index >> ROW.ilog2())
}

/// The shifts and multipliers are those of Chris Wellons's `lowbias32`.
#[inline(always)]
fn odd_hash<W: Word>(x: W) -> W {
    let x = (x ^ (x >> 16)) * x.lit(0x7feb_352d);
    let x = (x ^ (x >> 15)) * x.lit(0x846c_a68b);
    (x ^ (x >> 16)) | x.lit(1)
}

/// A random word, whose high bits are the good ones.
///
/// Odd words form a group under multiplication, so for any one element a random key gives an
/// exactly uniform draw. Each tensor of a sweep costs just this one operation.
#[inline(always)]
pub fn draw<W: Word>(scrambled: W, multiplier: W) -> W {
    scrambled * multiplier
}

/// A draw that also depends on the element's gradient, or on the direction that was made from it.
///
/// A new optimizer starts its keys again. With the same draws in every round, as of federated
/// averaging, most half-width weights would always be rounded back to where they were.
#[inline(always)]
pub fn salted<L: Lane32>(draw: L::Word, salt: L) -> L::Word {
    // The golden ratio in both halves, so that neighbouring `bf16` salts land far apart too.
    draw + salt.to_bits() * draw.lit(0x9e37_9e37)
}

/// A draw as a number that is uniform in (-1, 1), symmetric about zero and never zero.
#[inline(always)]
pub fn signed_uniform<L: Lane32>(draw: L::Word) -> L {
    // An odd multiple of 2^-22 in (2, 4); the subtraction is exact.
    let shifted = L::from_bits((draw >> 9) | draw.lit(0x4000_0001));
    shifted - shifted.lit(3.0)
}
