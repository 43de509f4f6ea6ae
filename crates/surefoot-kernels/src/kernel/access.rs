//! How a sweep's innermost loop reads and writes the elements of its operands.

use fearless_simd::prelude::*;

use super::draws::Keyed;
use super::pair::{Four, Pair};
use crate::codec::Codec;
use crate::formula::MAX_OPERANDS;
use crate::isa::{LINE, prefetch};
use crate::lane::Lane;
use crate::noise::salted;
use crate::round::Half;
use crate::vector::{Real, Vector, Words};

/// Moves the elements of one turn of the loop. They must exist at that place.
pub(super) trait Access<T: Real>: Copy {
    type Lanes<S: Simd>: Lane;

    fn zero<S: Simd>(simd: S) -> Self::Lanes<S>;
    /// Also prefetches as many bytes from `upcoming`, at the same position.
    unsafe fn load<S: Simd>(self, at: Place, upcoming: *const u8) -> Self::Lanes<S>;
    unsafe fn store<S: Simd>(
        self,
        simd: S,
        at: Place,
        values: Self::Lanes<S>,
        salt: Option<Self::Lanes<S>>,
    );
}

/// An element of an operand.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub operand: usize,
    pub first: *mut u8,
    pub position: usize,
}

impl Place {
    #[inline(always)]
    fn element<E>(self) -> *mut E {
        self.first.cast::<E>().wrapping_add(self.position)
    }

    /// Prefetches the bytes of `V`, in a stream of elements `E`.
    #[inline(always)]
    fn prefetch<E, V>(self, stream: *const u8) {
        for line in 0..size_of::<V>().div_ceil(LINE) {
            prefetch(stream.wrapping_add(self.position * size_of::<E>() + line * LINE));
        }
    }
}

/// The bit patterns of elements that are 2 or 4 bytes long, a word for each.
///
/// # Safety
/// That many elements must be readable, and the CPU must have `S`.
#[inline(always)]
pub(crate) unsafe fn read_words<S: Simd>(first: *const u8, bytes: usize) -> Four<Words<S>> {
    // SAFETY: as for this function.
    unsafe {
        if bytes == 4 {
            return first.cast::<Four<Words<S>>>().read_unaligned();
        }
        let Pair(low, high) = first.cast::<Pair<S::u16s>>().read_unaligned();
        let ((a, b), (c, d)) = (low.widen(), high.widen());
        Pair(Pair(Words(a), Words(b)), Pair(Words(c), Words(d)))
    }
}

/// The reverse of [`read_words`].
#[inline(always)]
pub(crate) unsafe fn write_words<S: Simd>(first: *mut u8, bytes: usize, words: Four<Words<S>>) {
    let Pair(Pair(a, b), Pair(c, d)) = words;
    // SAFETY: the caller vouches for the elements.
    unsafe {
        match bytes {
            4 => first.cast::<Four<Words<S>>>().write_unaligned(words),
            _ => (first.cast::<Pair<S::u16s>>())
                .write_unaligned(Pair(a.0.relaxed_narrow(b.0), c.0.relaxed_narrow(d.0))),
        }
    }
}

/// Every operand has the kernel's precision.
#[derive(Clone, Copy)]
pub(super) struct Plain;

impl<T: Real> Access<T> for Plain {
    type Lanes<S: Simd> = Pair<Vector<T, S>>;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Self::Lanes<S> {
        let zero = Vector::splat(simd, T::default());
        Pair(zero, zero)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, at: Place, upcoming: *const u8) -> Self::Lanes<S> {
        at.prefetch::<T, Self::Lanes<S>>(upcoming);
        // SAFETY: as for this function.
        unsafe { at.element::<T>().cast::<Self::Lanes<S>>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(
        self,
        _: S,
        at: Place,
        values: Self::Lanes<S>,
        _: Option<Self::Lanes<S>>,
    ) {
        // SAFETY: as for this function.
        unsafe { at.element::<T>().cast::<Self::Lanes<S>>().write_unaligned(values) }
    }
}

/// Some operands have the [fused](Self::CODEC) codec, and the others are `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Mixed<'a> {
    /// A bit for each that has the codec.
    pub encoded: u32,
    /// The random words that round each of those that is written.
    pub draws: [Keyed<'a>; MAX_OPERANDS],
    /// As in [`SweepJob`](crate::device::SweepJob).
    pub is_salted: bool,
}

impl Mixed<'_> {
    pub const CODEC: Codec = Codec::Stochastic(Half::Bf16);

    #[inline(always)]
    fn is_encoded(&self, at: Place) -> bool {
        self.encoded & (1 << at.operand) != 0
    }
}

impl Access<f32> for &Mixed<'_> {
    /// The codec makes the chain of operations longer, so more must go side by side.
    type Lanes<S: Simd> = Four<Vector<f32, S>>;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Self::Lanes<S> {
        Pair(Plain::zero(simd), Plain::zero(simd))
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, at: Place, upcoming: *const u8) -> Self::Lanes<S> {
        // SAFETY: as for this function.
        unsafe {
            if !self.is_encoded(at) {
                at.prefetch::<f32, Self::Lanes<S>>(upcoming);
                return at.element::<f32>().cast::<Self::Lanes<S>>().read_unaligned();
            }
            at.prefetch::<u16, Pair<S::u16s>>(upcoming);
            Mixed::CODEC.decode([read_words::<S>(at.element::<u16>().cast(), 2); 2])
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(
        self,
        simd: S,
        at: Place,
        values: Self::Lanes<S>,
        salt: Option<Self::Lanes<S>>,
    ) {
        // SAFETY: as for this function.
        unsafe {
            if !self.is_encoded(at) {
                return at.element::<f32>().cast::<Self::Lanes<S>>().write_unaligned(values);
            }
            let mut draws = self.draws[at.operand].at(simd, at.position);
            if let Some(salt) = salt
                && self.is_salted
            {
                draws = salted(draws, salt);
            }
            write_words(at.element::<u16>().cast(), 2, Mixed::CODEC.encode(values, draws)[0]);
        }
    }
}
