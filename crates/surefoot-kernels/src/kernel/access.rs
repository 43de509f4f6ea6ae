//! How a sweep's innermost loop reads and writes the elements of its operands.

use fearless_simd::prelude::*;

use super::draws::Keyed;
use super::pair::{Four, Pair};
use crate::codec::{Codec, MAX_PLANES};
use crate::dtype::Dtype;
use crate::fields::Role;
use crate::formula::MAX_OPERANDS;
use crate::isa::{LINE, PREFETCH_BYTES, prefetch};
use crate::lane::{Lane, Lane32, Word};
use crate::noise::salted;
use crate::round::Half::{Bf16, F16};
use crate::vector::{Real, Vector, Words};

/// As many numbers as a codec takes at once.
pub(crate) type Singles<S> = Four<Vector<f32, S>>;

/// Moves the elements of one turn of the loop. They must exist at that place.
pub(super) trait Access<T: Real>: Copy {
    type Lanes<S: Simd>: Lane;

    fn zero<S: Simd>(simd: S) -> Self::Lanes<S>;
    /// Also prefetches as many bytes from `upcoming`, at the same position.
    unsafe fn load<S: Simd>(self, simd: S, at: Place, upcoming: *const u8) -> Self::Lanes<S>;
    unsafe fn store<S: Simd>(
        self,
        simd: S,
        at: Place,
        values: Self::Lanes<S>,
        salt: Self::Lanes<S>,
    );
}

/// An element of an operand.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub operand: usize,
    pub role: Role,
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

/// The bit patterns of elements that are 1, 2 or 4 bytes long, a word for each.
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
        let (low, high) = match bytes {
            1 => first.cast::<S::u8s>().read_unaligned().widen(),
            _ => first.cast::<[S::u16s; 2]>().read_unaligned().into(),
        };
        let ((a, b), (c, d)) = (low.widen(), high.widen());
        Pair(Pair(Words(a), Words(b)), Pair(Words(c), Words(d)))
    }
}

/// The reverse of [`read_words`].
#[inline(always)]
pub(crate) unsafe fn write_words<S: Simd>(first: *mut u8, bytes: usize, words: Four<Words<S>>) {
    if bytes == 4 {
        // SAFETY: the caller vouches for the elements.
        return unsafe { first.cast::<Four<Words<S>>>().write_unaligned(words) };
    }
    let Pair(Pair(a, b), Pair(c, d)) = words;
    let (low, high) = (a.0.relaxed_narrow(b.0), c.0.relaxed_narrow(d.0));
    // SAFETY: as above.
    unsafe {
        match bytes {
            2 => first.cast::<[S::u16s; 2]>().write_unaligned([low, high]),
            _ => first.cast::<S::u8s>().write_unaligned(low.relaxed_narrow(high)),
        }
    }
}

/// The first element of each plane of an array.
pub(crate) type Planes = [*mut u8; MAX_PLANES];

/// Decodes one turn's elements, from a position on. `codec` must be a constant, and a half's.
///
/// # Safety
/// Each of its planes must have those elements, and the CPU must have `S`.
#[inline(always)]
pub(crate) unsafe fn decode<S: Simd>(codec: Codec, planes: Planes, at: usize) -> Singles<S> {
    let [first, second] = codec.planes().map(|dtype| dtype.map_or(0, Dtype::size));
    // SAFETY: as for this function.
    unsafe {
        let mut words = [read_words::<S>(planes[0].add(at * first), first); MAX_PLANES];
        if second > 0 {
            words[1] = read_words(planes[1].add(at * second), second);
        }
        codec.decode(words)
    }
}

/// The reverse of [`decode`], with the same contract.
#[inline(always)]
pub(crate) unsafe fn encode<S: Simd>(
    codec: Codec,
    planes: Planes,
    at: usize,
    values: Singles<S>,
    draws: Four<Words<S>>,
) {
    let [first, second] = codec.planes().map(|dtype| dtype.map_or(0, Dtype::size));
    // SAFETY: as for this function.
    unsafe {
        let words = codec.encode(values, draws, draws.lit(0));
        write_words(planes[0].add(at * first), first, words[0]);
        if second > 0 {
            write_words(planes[1].add(at * second), second, words[1]);
        }
    }
}

/// Evaluates an expression with `$codec` as a constant, so that each of the listed ones gets code of
/// its own. Each is a function that is simplified before it is inlined. Inlining it first, with the
/// branches for all codecs, would take the compiler gigabytes for each rule.
macro_rules! specialise {
    ($simd:ident, $codec:ident in [$($kind:ident($($format:path),+)),+] => $body:expr) => {
        match $codec {
            $($(Codec::$kind($format) => $simd.vectorize(#[inline(always)] move || {
                let $codec = Codec::$kind($format);
                $body
            }),)+)+
            _ => unreachable!(),
        }
    };
}
pub(crate) use specialise;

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
    unsafe fn load<S: Simd>(self, _: S, at: Place, upcoming: *const u8) -> Self::Lanes<S> {
        at.prefetch::<T, Self::Lanes<S>>(upcoming);
        // SAFETY: as for this function.
        unsafe { at.element::<T>().cast::<Self::Lanes<S>>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(self, _: S, at: Place, values: Self::Lanes<S>, _: Self::Lanes<S>) {
        // SAFETY: as for this function.
        unsafe { at.element::<T>().cast::<Self::Lanes<S>>().write_unaligned(values) }
    }
}

/// Some operands have a codec that is [fused](Self::fuses) into the loop, and the others are `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Mixed<'a> {
    /// Those of the operands that have one.
    pub codecs: [Option<Codec>; MAX_OPERANDS],
    /// Their second planes, like the piece's own pointers.
    pub seconds: [*mut u8; MAX_OPERANDS],
    /// The random words that round each of those that is written.
    pub draws: [Keyed<'a>; MAX_OPERANDS],
    /// As in [`SweepJob`](crate::device::SweepJob).
    pub is_salted: bool,
}

/// Evaluates an expression with an operand's codec as a constant. Each codec lengthens the loop of
/// every rule, so a role has only those that it often meets.
macro_rules! with_fused {
    ($simd:ident, $codec:ident of $role:expr => $body:expr) => {
        match $role {
            Role::Update => specialise!($simd, $codec in [Stochastic(Bf16, F16), Master(Bf16, F16)] => $body),
            Role::Gradient | Role::Read => specialise!($simd, $codec in [Nearest(Bf16, F16)] => $body),
            Role::Moment => specialise!($simd, $codec in [Stochastic(Bf16)] => $body),
            _ => unreachable!(),
        }
    };
}

impl Mixed<'_> {
    /// Whether the loop can take an operand in this role with this codec.
    pub fn fuses(role: Role, codec: Codec) -> bool {
        matches!(
            (role, codec),
            (Role::Update, Codec::Stochastic(_) | Codec::Master(_))
                | (Role::Gradient | Role::Read, Codec::Nearest(_))
                | (Role::Moment, Codec::Stochastic(Bf16))
        )
    }
}

impl Access<f32> for &Mixed<'_> {
    /// A codec makes the chain of operations longer, so more must go side by side.
    type Lanes<S: Simd> = Singles<S>;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> Singles<S> {
        Pair(Plain::zero(simd), Plain::zero(simd))
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, at: Place, upcoming: *const u8) -> Singles<S> {
        let Some(codec) = self.codecs[at.operand] else {
            at.prefetch::<f32, Singles<S>>(upcoming);
            // SAFETY: as for this function.
            return unsafe { at.element::<f32>().cast::<Singles<S>>().read_unaligned() };
        };
        let second = self.seconds[at.operand];
        at.prefetch::<u16, Pair<S::u16s>>(upcoming);
        with_fused!(simd, codec of at.role => {
            if let Codec::Master(_) = codec {
                at.prefetch::<f32, Singles<S>>(second.wrapping_add(PREFETCH_BYTES));
            }
            // SAFETY: as for this function.
            unsafe { decode(codec, [at.first, second], at.position) }
        })
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(self, simd: S, at: Place, values: Singles<S>, salt: Singles<S>) {
        let Some(codec) = self.codecs[at.operand] else {
            // SAFETY: as for this function.
            return unsafe { at.element::<f32>().cast::<Singles<S>>().write_unaligned(values) };
        };
        let mut draws = values.to_bits();
        if codec.is_random() {
            draws = self.draws[at.operand].at(simd, at.position);
            if at.role.is_salted() && self.is_salted {
                draws = salted(draws, salt);
            }
        }
        let planes = [at.first, self.seconds[at.operand]];
        // SAFETY: as for this function.
        with_fused!(simd, codec of at.role => unsafe { encode(codec, planes, at.position, values, draws) })
    }
}
