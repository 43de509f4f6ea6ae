//! How a sweep's innermost loop reads and writes the elements of its operands.

use super::draws::{Keyed, salt_each};
use super::pair::{Bundle, Pair};
use super::{LINE, halves};
use crate::formula::MAX_OPERANDS;
use crate::isa::{Simd, prefetch};
use crate::round::Half;
use crate::vector::{Real, Vector};

/// Moves the elements of one turn of the loop. Both methods need them to exist at that place.
pub(super) trait Access<T: Real>: Copy {
    type Lanes<S: Simd>: Bundle<T, S>;

    /// Requests as many bytes from `upcoming`, at the same position.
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
    /// Elements of type `E`, as vectors `V`.
    #[inline(always)]
    unsafe fn read<E, V>(self, upcoming: *const u8) -> V {
        for line in 0..size_of::<V>().div_ceil(LINE) {
            prefetch(upcoming.wrapping_add(self.position * size_of::<E>() + line * LINE));
        }
        // SAFETY: the caller vouches for the elements.
        unsafe { self.first.cast::<E>().add(self.position).cast::<V>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn write<E, V>(self, values: V) {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.first.cast::<E>().add(self.position).cast::<V>().write_unaligned(values) }
    }
}

/// Every operand has the kernel's precision.
#[derive(Clone, Copy)]
pub(super) struct Plain;

impl<T: Real> Access<T> for Plain {
    type Lanes<S: Simd> = Pair<Vector<T, S>>;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, at: Place, upcoming: *const u8) -> Self::Lanes<S> {
        // SAFETY: as for this function.
        unsafe { at.read::<T, _>(upcoming) }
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
        unsafe { at.write::<T, _>(values) }
    }
}

/// Some operands are `bf16`, and the others `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Mixed<'a> {
    /// A bit for each that is `bf16`.
    pub(super) narrow: u32,
    /// The random words that round each of those that is written.
    pub(super) draws: [Keyed<'a>; MAX_OPERANDS],
    /// As in [`SweepJob`](crate::device::SweepJob).
    pub(super) is_salted: bool,
}

impl Mixed<'_> {
    #[inline(always)]
    fn is_narrow(&self, at: Place) -> bool {
        self.narrow & (1 << at.operand) != 0
    }
}

impl Access<f32> for &Mixed<'_> {
    /// The conversions make the chain of operations longer, so more must go side by side.
    type Lanes<S: Simd> = Pair<Pair<Vector<f32, S>>>;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, at: Place, upcoming: *const u8) -> Self::Lanes<S> {
        // SAFETY: as for this function.
        unsafe {
            if !self.is_narrow(at) {
                return at.read::<f32, _>(upcoming);
            }
            let Pair(low, high) = at.read::<u16, _>(upcoming);
            Pair(halves::widen::<S>(Half::Bf16, low), halves::widen::<S>(Half::Bf16, high))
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
            if !self.is_narrow(at) {
                return at.write::<f32, _>(values);
            }
            let mut draws = self.draws[at.operand].at(simd, at.position);
            if let Some(salt) = salt
                && self.is_salted
            {
                draws = salt_each(draws, salt);
            }
            at.write::<u16, _>(halves::narrow(Half::Bf16, values, Some(draws)));
        }
    }
}
