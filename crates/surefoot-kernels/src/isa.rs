//! Instruction sets, and the dispatch from a run-time choice to code compiled for it.

use fearless_simd::Level;
pub use fearless_simd::{Fallback, Simd};

/// An instruction set that this CPU has. Each variant holds the proof.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// No vector instructions, and multiply-add fused in software. Slow, but runs anywhere.
    Scalar(Fallback),
    /// x86-64-v3: AVX2 with FMA.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// AVX-512 as on Ice Lake, Zen 4 and later.
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// 64-bit Arm's vector instructions.
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
}

impl Isa {
    /// The instruction sets of this CPU, slowest first.
    pub fn available() -> impl Iterator<Item = Isa> {
        let level = Level::new();
        [
            Some(Isa::Scalar(Fallback::new())),
            #[cfg(target_arch = "x86_64")]
            level.as_avx2().map(Isa::Avx2),
            #[cfg(target_arch = "x86_64")]
            level.as_avx512().map(Isa::Avx512),
            #[cfg(target_arch = "aarch64")]
            level.as_neon().map(Isa::Neon),
        ]
        .into_iter()
        .flatten()
    }

    /// The spelling that `SUREFOOT_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Isa::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => "neon",
        }
    }
}

/// Evaluates an expression in code compiled for an [`Isa`], with its [`Simd`] token bound to a name.
///
/// Only what is inlined into the expression gets the instruction set. A function or closure on the
/// way that lacks `#[inline(always)]` gives the same bits many times slower, so no test notices.
/// For the same reason, dispatch inside each parallel task and never around them.
///
/// An `else` gives the scalar path an expression of its own.
#[macro_export]
macro_rules! dispatch {
    (@with $simd:ident, $body:expr) => {
        $crate::isa::Simd::vectorize($simd, #[inline(always)] || $body)
    };
    ($isa:expr, $simd:ident => $body:expr) => {
        $crate::dispatch!($isa, $simd => $body, else $crate::dispatch!(@with $simd, $body))
    };
    ($isa:expr, $simd:ident => $body:expr, else $scalar:expr) => {
        match $isa {
            #[allow(unused_variables)]
            $crate::isa::Isa::Scalar($simd) => $scalar,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Isa::Avx2($simd) => $crate::dispatch!(@with $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Isa::Avx512($simd) => $crate::dispatch!(@with $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Isa::Neon($simd) => $crate::dispatch!(@with $simd, $body),
        }
    };
}

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;
/// How far ahead each stream is requested, in bytes. Hardware prefetchers stop at page ends.
pub(crate) const PREFETCH_BYTES: usize = 2048;
/// How many scattered rows are requested from memory before they are needed.
pub(crate) const ROWS_AHEAD: usize = 16;

/// Aligned to a cache line, so that no vector straddles two.
#[repr(align(64))]
#[derive(Clone, Copy)]
pub(crate) struct Aligned<T>(pub T);

/// Marks the branch that calls it as one that is seldom taken.
#[cold]
#[inline]
pub(crate) fn rarely() {}

/// Asks for the cache line at `address` ahead of its use. Any address is harmless.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
