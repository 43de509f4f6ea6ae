//! What the tests of every crate share: seeded data, and runs on each path through the kernels.

use std::fmt::Debug;
use std::sync::Mutex;

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use crate::dtype::Element;
use crate::isa::Isa;
use crate::settings::{isa, num_threads, set_isa, set_num_threads};
use crate::vector::Real;

/// Seeded numbers in [-1, 1), the same on every platform.
pub fn uniform<T: Real>(seed: u64, len: usize) -> Vec<T> {
    let mut generator = SplitMix64::seed_from_u64(seed);
    let mut draw = || (generator.next_u64() >> 11) as f64 / (1u64 << 52) as f64 - 1.0;
    (0..len).map(|_| T::from_double(draw())).collect()
}

/// A hash (FNV-1a) of the exact bits, short enough to commit as a golden value.
pub fn fingerprint<T: Element>(values: &[T]) -> u64 {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// Runs `compute` on every instruction set of this CPU and on 1, 2, 3 and 7 threads, asserts that
/// the results are equal, and returns one.
pub fn same_on_every_path<R: PartialEq + Debug>(what: &str, compute: impl Fn() -> R) -> R {
    // The settings are global. Other tests may run under them, but may not change them.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = crate::pool::lock(&TURN);

    let usual = (isa(), num_threads());
    let choose = |(isa, threads): (Isa, usize)| {
        set_isa(isa.name()).and(set_num_threads(threads)).expect("an available path");
    };
    let paths = Isa::available().map(|isa| (isa, 2)).chain([1, 3, 7].map(|count| (usual.0, count)));
    let mut results: Vec<_> =
        paths.inspect(|&path| choose(path)).map(|path| (path, compute())).collect();
    choose(usual);

    let (_, expected) = results.remove(0);
    for ((isa, threads), result) in results {
        let isa = isa.name();
        assert_eq!(result, expected, "{what}: {isa} on {threads} threads differs from scalar");
    }
    expected
}
