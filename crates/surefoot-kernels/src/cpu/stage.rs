//! Moves tiles between memory of any dtype and layout and the dense `f32` or `f64` that formulas take.
//!
//! Conversions work on whole multiples of [`GRAIN`]. A shorter end is padded by repeating its last
//! element, which can upset neither a maximum nor the speed of the arithmetic.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::draws::{Draws, Keyed};
use super::pointer;
use crate::device::{Narrowing, Numbering};
use crate::dispatch;
use crate::dtype::Dtype;
use crate::isa::Isa;
use crate::lane::{Lane, Lane32};
use crate::noise::{Key, signed_uniform};
use crate::region::Region;
use crate::round::Half;
use crate::vector::{MAX_WIDTH, Real, Vector, Words};

/// Elements per tile: few enough that all operands stay in the first-level cache.
pub(super) const TILE: usize = 512;
/// The halves in the widest register.
pub(super) const GRAIN: usize = 2 * MAX_WIDTH;

/// Cache-line aligned.
#[repr(align(64))]
#[derive(Clone, Copy)]
pub(super) struct Aligned<T>(pub T);

/// The buffers that conversions need, and the elements that they are working on.
pub(super) struct Stage {
    isa: Isa,
    positions: Range<usize>,
    halves: Aligned<[u16; TILE]>,
    draws: Draws,
    singles: Aligned<[f32; TILE]>,
}

/// Evaluates an expression with `$half` as a constant, so that the inlined conversion is specialised.
macro_rules! specialise {
    ($isa:expr, $simd:ident, $half:ident => $body:expr) => {
        match $half {
            Half::Bf16 => dispatch!($isa, $simd => { let $half = Half::Bf16; $body }),
            Half::F16 => dispatch!($isa, $simd => { let $half = Half::F16; $body }),
        }
    };
}

impl Stage {
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            positions: 0..0,
            halves: Aligned([0; TILE]),
            draws: Draws::new(),
            singles: Aligned([0.0; TILE]),
        }
    }

    /// Turns to at most [`TILE`] elements, and returns their padded count.
    pub fn turn_to(&mut self, positions: Range<usize>) -> usize {
        self.positions = positions;
        self.padded()
    }

    fn padded(&self) -> usize {
        self.positions.len().next_multiple_of(GRAIN)
    }

    /// Where the elements are, if they can be used without a copy.
    pub fn in_place<E>(&self, region: &Region) -> Option<*mut E> {
        let usable = self.positions.len().is_multiple_of(GRAIN) && region.layout.strides() == [1];
        usable.then(|| pointer::<E>(region.address).wrapping_add(self.positions.start))
    }

    /// Numbers the elements, for the random draws that follow.
    pub fn number(&mut self, numbering: Option<&Numbering>) {
        self.draws.turn_to(self.isa, numbering, self.positions.clone());
    }

    /// Fills `tile` with random numbers in (-1, 1).
    pub fn noise<T: Real>(&mut self, key: Key, tile: &mut [T]) {
        let (len, padded) = (self.positions.len(), self.padded());
        let (draws, singles) = (&self.draws, &mut self.singles.0);
        dispatch!(self.isa, simd => {
            let draws = draws.under(simd, key);
            for at in (0..padded).step_by(width(simd)) {
                signed_uniform::<Vector<f32, _>>(draws.at(at)).store(&mut singles[at..]);
            }
        });
        tile.iter_mut().zip(&singles[..len]).for_each(|(to, &from)| *to = T::from_f64(from.into()));
        pad(&mut tile[..padded], len);
    }

    /// Fills `tile` from memory.
    ///
    /// # Safety
    /// The regions must be readable host memory that includes the current positions.
    pub unsafe fn load<T: Real>(
        &mut self,
        region: &Region,
        narrowing: &Narrowing<Box<Region>>,
        tile: &mut [T],
    ) {
        let (isa, positions, padded) = (self.isa, self.positions.clone(), self.padded());
        let tile = &mut tile[..padded];
        // SAFETY: as for this function. Each element type is the region's.
        unsafe {
            let Some(half) = Half::of(region.dtype) else {
                return match region.dtype {
                    Dtype::F64 => gather(isa, region, positions, tile, T::from_f64),
                    _ => {
                        gather(isa, region, positions, tile, |value: f32| T::from_f64(value.into()))
                    }
                };
            };
            let tile: &mut [f32] = bytemuck::cast_slice_mut(tile);
            let halves = match self.in_place(region) {
                Some(first) => std::slice::from_raw_parts(first, padded),
                None => {
                    gather(isa, region, positions.clone(), &mut self.halves.0[..padded], |bits| {
                        bits
                    });
                    &self.halves.0[..padded]
                }
            };
            if let Narrowing::Master(master) = narrowing {
                gather(isa, master, positions, tile, |value| value);
                specialise!(isa, simd, half => widen::<_, true>(simd, half, halves, tile));
            } else {
                specialise!(isa, simd, half => widen::<_, false>(simd, half, halves, tile));
            }
        }
    }

    /// Writes `tile` to memory.
    ///
    /// # Safety
    /// The regions must be host memory that includes the current positions, which no other thread uses.
    pub unsafe fn store<T: Real>(
        &mut self,
        region: &Region,
        narrowing: &Narrowing<Box<Region>>,
        tile: &[T],
    ) {
        let (isa, positions, padded) = (self.isa, self.positions.clone(), self.padded());
        let tile = &tile[..padded];
        // SAFETY: as for this function. Each element type is the region's.
        unsafe {
            let Some(half) = Half::of(region.dtype) else {
                return match region.dtype {
                    Dtype::F64 => scatter(isa, region, positions, tile, T::to_f64),
                    _ => scatter(isa, region, positions, tile, |value| value.to_f64() as f32),
                };
            };
            let tile: &[f32] = bytemuck::cast_slice(tile);
            let in_place = self.in_place(region);
            let halves = match in_place {
                Some(first) => std::slice::from_raw_parts_mut(first, padded),
                None => &mut self.halves.0[..padded],
            };
            match narrowing {
                Narrowing::Stochastic(key) => {
                    let draws = &self.draws;
                    specialise!(isa, simd, half => narrow(simd, half, tile, Some(draws.under(simd, *key)), halves));
                }
                _ => specialise!(isa, simd, half => narrow(simd, half, tile, None, halves)),
            }
            if in_place.is_none() {
                scatter(isa, region, positions.clone(), halves, |bits| bits);
            }
            if let Narrowing::Master(master) = narrowing {
                scatter(isa, master, positions, tile, |value| value);
            }
        }
    }
}

#[inline(always)]
fn width<S: Simd>(_: S) -> usize {
    Vector::<f32, S>::WIDTH
}

/// With `MASTER`, `tile` comes in holding the master copy.
#[inline(always)]
fn widen<S: Simd, const MASTER: bool>(simd: S, half: Half, halves: &[u16], tile: &mut [f32]) {
    let width = width(simd);
    for (halves, tile) in halves.chunks_exact(2 * width).zip(tile.chunks_exact_mut(2 * width)) {
        let (low, high) = S::u16s::from_slice(simd, halves).widen();
        for (bits, at) in [(Words(low), 0), (Words(high), width)] {
            let value = match MASTER {
                true => half.reconcile(bits, Vector::load(simd, &tile[at..])),
                false => half.widen::<Vector<f32, S>>(bits),
            };
            value.store(&mut tile[at..]);
        }
    }
}

/// Rounds as if all were in range, which is quicker, and starts again if some turn out not to be.
#[inline(always)]
fn narrow<S: Simd>(
    simd: S,
    half: Half,
    tile: &[f32],
    draws: Option<Keyed<'_, S>>,
    halves: &mut [u16],
) {
    if narrow_as::<S, true>(simd, half, tile, draws, halves) > (half.max() as f32).to_bits() {
        narrow_as::<S, false>(simd, half, tile, draws, halves);
    }
}

/// Returns the bits of the largest magnitude, among which a NaN's are the highest.
#[inline(always)]
fn narrow_as<S: Simd, const IN_RANGE: bool>(
    simd: S,
    half: Half,
    tile: &[f32],
    draws: Option<Keyed<'_, S>>,
    halves: &mut [u16],
) -> u32 {
    let width = width(simd);
    let mut largest = S::u32s::splat(simd, 0);
    for (pair, (tile, halves)) in
        tile.chunks_exact(2 * width).zip(halves.chunks_exact_mut(2 * width)).enumerate()
    {
        let mut rounded = [largest; 2];
        for (part, rounded) in rounded.iter_mut().enumerate() {
            let value = Vector::load(simd, &tile[part * width..]);
            #[expect(clippy::manual_map, reason = "`map` need not be inlined")]
            let draw = match draws {
                Some(draws) => Some(draws.at((2 * pair + part) * width)),
                None => None,
            };
            *rounded =
                if IN_RANGE { half.narrow_in_range(value, draw) } else { half.narrow(value, draw) }
                    .0;
            largest = largest.max(Lane::abs(value).to_bits().0);
        }
        rounded[0].relaxed_narrow(rounded[1]).store_slice(halves);
    }
    largest.reduce_max()
}

fn pad<T: Copy>(tile: &mut [T], len: usize) {
    let last = tile[len - 1];
    tile[len..].fill(last);
}

/// # Safety
/// The region must hold readable elements of type `E` at `positions`.
unsafe fn gather<E: Copy, T: Copy>(
    isa: Isa,
    region: &Region,
    positions: Range<usize>,
    tile: &mut [T],
    convert: impl Fn(E) -> T,
) {
    let len = positions.len();
    // SAFETY: the layout gives the offsets of exactly those elements.
    dispatch!(isa, _simd => unsafe {
        for run in region.layout.runs(positions) {
            let first = pointer::<E>(region.address).add(run.offset);
            let tile = &mut tile[run.elements];
            match run.stride {
                0 => tile.fill(convert(*first)),
                1 => (0..tile.len()).for_each(|at| tile[at] = convert(*first.add(at))),
                stride => (0..tile.len()).for_each(|at| tile[at] = convert(*first.add(at * stride))),
            }
        }
    });
    pad(tile, len);
}

/// # Safety
/// The region must hold writable elements of type `E` at `positions`.
unsafe fn scatter<T: Copy, E: Copy>(
    isa: Isa,
    region: &Region,
    positions: Range<usize>,
    tile: &[T],
    convert: impl Fn(T) -> E,
) {
    // SAFETY: the layout gives the offsets of exactly those elements.
    dispatch!(isa, _simd => unsafe {
        for run in region.layout.runs(positions) {
            let first = pointer::<E>(region.address).add(run.offset);
            let elements = tile[run.elements].iter().enumerate();
            match run.stride {
                1 => elements.for_each(|(index, &from)| *first.add(index) = convert(from)),
                stride => elements.for_each(|(index, &from)| *first.add(index * stride) = convert(from)),
            }
        }
    });
}
