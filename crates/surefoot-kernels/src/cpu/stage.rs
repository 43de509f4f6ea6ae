//! Moves tiles between memory of any dtype and layout and the dense `f32` or `f64` that formulas take.
//!
//! Conversions work on whole multiples of [`GRAIN`]. A shorter end is padded by repeating its last
//! element, which can upset neither a maximum nor the speed of the arithmetic.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::pointer;
use super::tile::PREFETCH_BYTES;
use crate::device::{Narrowing, Numbering};
use crate::dispatch;
use crate::dtype::Dtype;
use crate::isa::{Isa, prefetch};
use crate::lane::Word;
use crate::noise::{Key, draw, signed_uniform};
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
    numbers: Aligned<[u32; TILE]>,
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
            numbers: Aligned([0; TILE]),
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
        let (positions, numbers) = (self.positions.clone(), &mut self.numbers.0);
        dispatch!(self.isa, _simd => match numbering {
            None => count_up(&mut numbers[..positions.len()], positions.start, 1),
            Some(Numbering { first, layout }) => {
                for run in layout.runs(positions) {
                    count_up(&mut numbers[run.elements], first + run.offset, run.stride);
                }
            }
        });
    }

    /// Fills `tile` with random numbers in (-1, 1).
    pub fn noise<T: Real>(&mut self, key: Key, tile: &mut [T]) {
        let (len, padded) = (self.positions.len(), self.padded());
        let (numbers, singles) = (&self.numbers.0[..padded], &mut self.singles.0);
        dispatch!(self.isa, simd => {
            for at in (0..padded).step_by(width(simd)) {
                signed_uniform::<Vector<f32, _>>(draws(simd, key, &numbers[at..])).store(&mut singles[at..]);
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
            let numbers = &self.numbers.0[..padded];
            match narrowing {
                Narrowing::Stochastic(key) => {
                    specialise!(isa, simd, half => narrow(simd, half, tile, Some(*key), numbers, halves));
                }
                _ => {
                    specialise!(isa, simd, half => narrow(simd, half, tile, None, numbers, halves))
                }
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

#[inline(always)]
fn count_up(numbers: &mut [u32], first: usize, stride: usize) {
    let mut next = first as u32;
    for number in numbers {
        *number = next;
        next = next.wrapping_add(stride as u32);
    }
}

#[inline(always)]
fn draws<S: Simd>(simd: S, key: Key, numbers: &[u32]) -> Words<S> {
    let numbers = Words(S::u32s::from_slice(simd, &numbers[..width(simd)]));
    let [shift, scramble] = key.words();
    draw(numbers, [numbers.lit(shift), numbers.lit(scramble)])
}

/// With `MASTER`, `tile` comes in holding the master copy.
#[inline(always)]
fn widen<S: Simd, const MASTER: bool>(simd: S, half: Half, halves: &[u16], tile: &mut [f32]) {
    let width = width(simd);
    for (halves, tile) in halves.chunks_exact(2 * width).zip(tile.chunks_exact_mut(2 * width)) {
        prefetch(halves.as_ptr().wrapping_byte_add(2 * PREFETCH_BYTES));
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

#[inline(always)]
fn narrow<S: Simd>(
    simd: S,
    half: Half,
    tile: &[f32],
    key: Option<Key>,
    numbers: &[u32],
    halves: &mut [u16],
) {
    let width = width(simd);
    let inputs = tile.chunks_exact(2 * width).zip(numbers.chunks_exact(2 * width));
    for ((tile, numbers), halves) in inputs.zip(halves.chunks_exact_mut(2 * width)) {
        let (low, high) = (Vector::load(simd, tile), Vector::load(simd, &tile[width..]));
        let (low, high) = match key {
            Some(key) => (
                half.narrow(low, Some(draws(simd, key, numbers))),
                half.narrow(high, Some(draws(simd, key, &numbers[width..]))),
            ),
            None => (half.narrow(low, None), half.narrow(high, None)),
        };
        low.0.relaxed_narrow(high.0).store_slice(halves);
    }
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
