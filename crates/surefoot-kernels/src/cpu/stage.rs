//! Moves tiles between memory of any dtype and layout and the dense `f32` or `f64` that formulas take.
//!
//! Conversions work on whole multiples of [`GRAIN`]. A shorter end is padded by repeating its last
//! element, which can upset neither a maximum nor the speed of the arithmetic.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::draws::{Draws, Keyed, salt_each};
use super::halves::Four;
use super::pair::Pair;
use super::{halves, pointer};
use crate::device::{Narrowing, Numbering};
use crate::dispatch;
use crate::dtype::Dtype;
use crate::isa::Isa;
use crate::noise::{Key, signed_uniform};
use crate::region::Region;
use crate::round::Half;
use crate::vector::{MAX_WIDTH, Real, Vector};

/// Elements per tile: few enough that all operands stay in the first-level cache.
pub(super) const TILE: usize = 512;
/// The most elements that any loop takes in one turn.
pub(super) const GRAIN: usize = 4 * MAX_WIDTH;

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

    /// Turns to some elements, at most [`TILE`] if any are to be copied. Returns their padded count.
    pub fn turn_to(&mut self, positions: Range<usize>) -> usize {
        self.positions = positions;
        self.padded()
    }

    fn padded(&self) -> usize {
        self.positions.len().next_multiple_of(GRAIN)
    }

    /// Where a region's halves are, if they can be converted without a copy.
    fn in_place(&self, region: &Region) -> Option<*mut u16> {
        let usable = self.positions.len().is_multiple_of(GRAIN) && region.layout.strides() == [1];
        usable.then(|| pointer::<u16>(region.address).wrapping_add(self.positions.start))
    }

    /// Numbers the elements, for the random draws that follow.
    pub fn number(&mut self, numbering: Option<&Numbering>) {
        self.draws.turn_to(self.isa, numbering, self.positions.clone());
    }

    /// The elements' random words.
    pub fn draws(&self, key: Key) -> Keyed<'_> {
        self.draws.under(key)
    }

    /// Fills `tile` with random numbers in (-1, 1).
    pub fn noise<T: Real>(&mut self, key: Key, tile: &mut [T]) {
        let (len, padded) = (self.positions.len(), self.padded());
        let (draws, singles) = (self.draws.under(key), &mut self.singles.0);
        dispatch!(self.isa, simd => {
            for at in (0..padded).step_by(4 * width(simd)) {
                let Pair(Pair(a, b), Pair(c, d)) = draws.at(simd, at);
                for (draw, at) in [a, b, c, d].into_iter().zip((at..).step_by(width(simd))) {
                    signed_uniform::<Vector<f32, _>>(draw).store(&mut singles[at..]);
                }
            }
        });
        tile.iter_mut()
            .zip(&singles[..len])
            .for_each(|(to, &from)| *to = T::from_double(from.into()));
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
                    Dtype::F64 => gather(isa, region, positions, tile, T::from_double),
                    _ => gather(isa, region, positions, tile, |value: f32| {
                        T::from_double(value.into())
                    }),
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

    /// Writes `tile` to memory. Stochastic rounding takes the `salts`, if there are any.
    ///
    /// # Safety
    /// The regions must be host memory that includes the current positions, which no other thread uses.
    pub unsafe fn store<T: Real>(
        &mut self,
        region: &Region,
        narrowing: &Narrowing<Box<Region>>,
        tile: &[T],
        salts: Option<&[T]>,
    ) {
        let (isa, positions, padded) = (self.isa, self.positions.clone(), self.padded());
        let tile = &tile[..padded];
        // SAFETY: as for this function. Each element type is the region's.
        unsafe {
            let Some(half) = Half::of(region.dtype) else {
                return match region.dtype {
                    Dtype::F64 => scatter(isa, region, positions, tile, T::to_double),
                    _ => scatter(isa, region, positions, tile, |value| value.to_double() as f32),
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
                    let draws = (self.draws.under(*key), salts.map(bytemuck::cast_slice));
                    specialise!(isa, simd, half => narrow(simd, half, tile, Some(draws), halves));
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
        let Pair(low, high) = halves::unpack::<S>(S::u16s::from_slice(simd, halves));
        for (bits, at) in [(low, 0), (high, width)] {
            let value = match MASTER {
                true => half.reconcile(bits, Vector::load(simd, &tile[at..])),
                false => half.widen::<Vector<f32, S>>(bits),
            };
            value.store(&mut tile[at..]);
        }
    }
}

#[inline(always)]
fn narrow<S: Simd>(
    simd: S,
    half: Half,
    tile: &[f32],
    draws: Option<(Keyed<'_>, Option<&[f32]>)>,
    halves: &mut [u16],
) {
    let width = width(simd);
    for (turn, (tile, halves)) in
        tile.chunks_exact(4 * width).zip(halves.chunks_exact_mut(4 * width)).enumerate()
    {
        let (values, first) = (load_four(simd, tile), 4 * turn * width);
        let draws = match draws {
            Some((draws, None)) => Some(draws.at(simd, first)),
            Some((draws, Some(salts))) => {
                Some(salt_each(draws.at(simd, first), load_four(simd, &salts[first..])))
            }
            None => None,
        };
        let (Pair(low, high), (first, second)) =
            (halves::narrow(half, values, draws), halves.split_at_mut(2 * width));
        low.store_slice(first);
        high.store_slice(second);
    }
}

#[inline(always)]
fn load_four<S: Simd>(simd: S, tile: &[f32]) -> Four<Vector<f32, S>> {
    Pair(load_pair(simd, tile), load_pair(simd, &tile[2 * width(simd)..]))
}

#[inline(always)]
fn load_pair<S: Simd>(simd: S, tile: &[f32]) -> Pair<Vector<f32, S>> {
    Pair(Vector::load(simd, tile), Vector::load(simd, &tile[width(simd)..]))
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
