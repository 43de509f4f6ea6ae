//! Counter-based randomness: each element's draw depends on a key and its index, and on nothing else.
//!
//! Threads, devices and shards therefore agree without sharing a generator, and a checkpoint has no
//! generator to save.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use crate::lane::{Lane32, Word};

/// Selects one sequence of draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    /// A key that is unrelated to this one, and to those for other values of `part`.
    pub fn with(self, part: u64) -> Self {
        let mix = |value| SplitMix64::seed_from_u64(value).next_u64();
        Self(mix(mix(self.0) ^ part))
    }

    /// The two words that [`draw`] takes.
    pub fn words(self) -> [u32; 2] {
        [self.0 as u32, (self.0 >> 32) as u32]
    }
}

/// A random word, whose high bits are the good ones. Indices count modulo 2^32.
///
/// The shifts and multipliers are those of Chris Wellons's `lowbias32`, less its last shift, which
/// only improves the low bits. The second word keeps two keys from giving shifted copies.
#[inline(always)]
pub fn draw<W: Word>(index: W, [shift, scramble]: [W; 2]) -> W {
    let x = index + shift;
    let x = (x ^ (x >> 16)) * x.lit(0x7feb_352d);
    (x ^ (x >> 15) ^ scramble) * x.lit(0x846c_a68b)
}

/// A draw as a number that is uniform in (-1, 1), symmetric about zero and never zero.
#[inline(always)]
pub fn signed_uniform<L: Lane32>(draw: L::Word) -> L {
    // An odd multiple of 2^-22 in (2, 4); the subtraction is exact.
    let shifted = L::from_bits((draw >> 9) | draw.lit(0x4000_0001));
    shifted - shifted.lit(3.0)
}
