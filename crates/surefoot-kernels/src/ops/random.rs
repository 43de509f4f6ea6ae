//! A seeded source of random numbers.

use rand_xoshiro::Xoshiro256StarStar;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use crate::{Result, ensure};

/// The xoshiro256** generator of Blackman and Vigna. A seed gives the same draws on every platform.
/// Not for cryptography.
///
/// ```
/// # use surefoot_kernels as surefoot;
/// use surefoot::ops::Generator;
///
/// let mut generator = Generator::new(7);
/// let saved = generator.state();
/// assert_eq!(generator.uniform(), Generator::from_state(saved)?.uniform());
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generator(Xoshiro256StarStar);

impl Generator {
    /// A generator whose state is `seed`, expanded by splitmix64.
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256StarStar::seed_from_u64(seed))
    }

    /// A generator that goes on from a saved [`state`](Self::state).
    pub fn from_state(state: [u8; 32]) -> Result<Self> {
        ensure!(state != [0; 32], InvalidInput, "a generator's state is never all zeros");
        Ok(Self(Xoshiro256StarStar::from_seed(state)))
    }

    /// Everything that decides the draws to come, in a form that is the same on every platform.
    pub fn state(&self) -> [u8; 32] {
        self.0.state()
    }

    /// 64 random bits.
    pub fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// A uniform draw strictly between 0 and 1, so that its logarithm is finite and not zero.
    pub fn uniform(&mut self) -> f64 {
        // The midpoint of one of 2^52 cells. With 53 bits, the last midpoint would round to 1.
        ((self.next_u64() >> 12) as f64 + 0.5) * f64::EPSILON
    }
}
