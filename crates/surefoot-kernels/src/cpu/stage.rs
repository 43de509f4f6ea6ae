//! Moves tiles between arrays of any codec and layout and the dense `f32` or `f64` that formulas take.

use std::ops::Range;

use super::scaled;
use super::selection::Selection;
use crate::blocks::{BLOCK, Blocks};
use crate::codec::{Codec, MAX_PLANES};
use crate::device::Rows;
use crate::dispatch;
use crate::dtype::Dtype;
use crate::isa::{Aligned, Isa, LINE, Simd, prefetch};
use crate::kernel::access::{Planes, Singles, decode, encode, specialise, write_words};
use crate::kernel::draws::{Draws, Keyed};
use crate::kernel::{GRAIN, TILE};
use crate::lane::Lane32;
use crate::minifloat::Minifloat::{Signed, Unsigned};
use crate::noise::{Key, Numbering, salted, signed_uniform};
use crate::round::Half::{Bf16, F16};
use crate::vector::{Real, Vector};
use crate::view::Array;

/// The buffers that codecs need, and the elements that they are working on.
pub(super) struct Stage {
    pub selection: Selection,
    /// The same part of a plane that has an element for each block.
    scales: Selection,
    blocks: Option<Blocks>,
    /// For planes that are not contiguous in memory.
    planes: [Aligned<[u32; TILE]>; MAX_PLANES],
    draws: Draws,
}

impl Stage {
    pub const fn new(isa: Isa) -> Self {
        Self {
            selection: Selection { isa, positions: 0..0, rows: None },
            scales: Selection { isa, positions: 0..0, rows: None },
            blocks: None,
            planes: [Aligned([0; TILE]); MAX_PLANES],
            draws: Draws::new(),
        }
    }

    /// Turns to some elements, which cut none of the blocks, and are at most [`TILE`] if any are to be
    /// copied. The last block must fit a tile as if it were whole. Returns their padded count.
    pub fn turn_to(&mut self, positions: Range<usize>, blocks: Option<Blocks>) -> usize {
        if let Some(blocks) = blocks {
            let positions = blocks.count(positions.start)..blocks.count(positions.end);
            assert!((positions.len() - 1) * blocks.row.min(BLOCK) + BLOCK <= TILE);
            self.scales = Selection { isa: self.selection.isa, positions, rows: None };
        }
        (self.selection.positions, self.selection.rows, self.blocks) = (positions, None, blocks);
        self.selection.padded()
    }

    /// Says by which rows the next arrays are reached, if by any.
    #[inline]
    pub fn select(&mut self, rows: Option<&Rows>, call: &[usize]) {
        self.selection.rows =
            rows.map(|it| [it.numbers.address(call), it.numbers.len(), it.len, it.count]);
        self.scales.rows = (self.selection.rows.zip(self.blocks))
            .map(|([at, listed, _, count], blocks)| [at, listed, blocks.per_row(), count]);
    }

    /// Numbers the elements, for the random draws that follow.
    pub fn number(&mut self, numbering: Option<&Numbering>) {
        self.draws.turn_to(self.selection.isa, numbering, self.selection.positions.clone());
    }

    /// The elements' random words.
    pub fn draws(&self, key: Key) -> Keyed<'_> {
        self.draws.under(key)
    }

    /// Fills `tile` with random numbers in (-1, 1).
    pub fn noise<T: Real>(&mut self, key: Key, tile: &mut [T]) {
        let (padded, draws) = (self.selection.padded(), self.draws.under(key));
        let singles = &mut self.planes[0].0[..padded];
        dispatch!(self.selection.isa, simd => for at in turns(simd, padded) {
            let noise = signed_uniform::<Singles<_>>(draws.at(simd, at));
            // SAFETY: the buffer holds whole turns.
            unsafe { write_words(singles[at..].as_mut_ptr().cast(), 4, noise.to_bits()) };
        });
        for (to, &bits) in tile.iter_mut().zip(&*singles) {
            *to = T::from_double(f32::from_bits(bits).into());
        }
    }

    /// The elements of one of an array's planes.
    #[inline(always)]
    fn in_plane(&self, array: &Array, index: usize) -> &Selection {
        if index == 1 && array.codec.has_blocks() { &self.scales } else { &self.selection }
    }

    /// Where a codec finds each plane's elements, and for each whether that is a buffer.
    #[inline(always)]
    fn planes(&mut self, array: &Array, call: &[usize]) -> (Planes, [bool; MAX_PLANES]) {
        // A codec goes over the end of a partial grain or block.
        let len = self.selection.positions.len();
        let fits = match array.codec.has_blocks() {
            true => [len == self.scales.positions.len() * BLOCK, true],
            false => [len.is_multiple_of(GRAIN); MAX_PLANES],
        };
        let mut planes = self.planes.each_mut().map(|buffer| buffer.0.as_mut_ptr().cast());
        let mut is_copied = [false; MAX_PLANES];
        for (index, plane) in [Some(&array.view), array.second.as_ref()].into_iter().enumerate() {
            match plane
                .map(|it| self.in_plane(array, index).in_place(it, call).filter(|_| fits[index]))
            {
                Some(Some(first)) => planes[index] = first,
                Some(None) => is_copied[index] = true,
                None => {}
            }
        }
        (planes, is_copied)
    }

    /// Fills `tile` from memory.
    ///
    /// # Safety
    /// The array must be readable host memory that includes the current positions.
    pub unsafe fn load<T: Real>(&mut self, array: &Array, call: &[usize], tile: &mut [T]) {
        let (selection, view, first) = (&self.selection, &array.view, tile[..TILE].as_mut_ptr());
        // SAFETY: as for this function. Each element type has the size of the plane's.
        unsafe {
            match array.codec {
                Codec::Cast(Dtype::F64) => selection.gather(view, call, first, T::from_double),
                Codec::Cast(Dtype::F32) => {
                    selection.gather(view, call, first, |it: f32| T::from_double(it.into()));
                }
                Codec::Cast(_) => {
                    selection.gather(view, call, first, |it: u8| T::from_double(it.into()));
                }
                _ => self.decode(array, call, bytemuck::cast_slice_mut(tile)),
            }
        }
    }

    /// Writes `tile` to memory. A random codec takes the `salts`, if there are any.
    ///
    /// # Safety
    /// The array must be host memory that includes the current positions, which no other thread uses.
    pub unsafe fn store<T: Real>(
        &mut self,
        array: &Array,
        call: &[usize],
        tile: &[T],
        salts: Option<&[T]>,
    ) {
        let (selection, view, first) = (&self.selection, &array.view, tile[..TILE].as_ptr());
        // SAFETY: as for this function. Each element type has the size of the plane's.
        unsafe {
            match array.codec {
                Codec::Cast(Dtype::F64) => selection.scatter(view, call, first, T::to_double),
                Codec::Cast(Dtype::F32) => {
                    selection.scatter(view, call, first, |it| it.to_double() as f32)
                }
                Codec::Cast(_) => selection.scatter(view, call, first, |it| it.to_double() as u8),
                _ => self.encode(
                    array,
                    call,
                    bytemuck::cast_slice(tile),
                    salts.map(bytemuck::cast_slice),
                ),
            }
        }
    }

    /// [`load`](Self::load) for a codec that is no cast.
    unsafe fn decode(&mut self, array: &Array, call: &[usize], tile: &mut [f32]) {
        let (codec, (planes, is_copied)) = (array.codec.for_reading(), self.planes(array, call));
        let (isa, tile) = (self.selection.isa, tile.as_mut_ptr());
        // SAFETY: as for `load`. The planes, in memory or in buffers, have the padded elements.
        unsafe {
            for index in (0..MAX_PLANES).filter(|&index| is_copied[index]) {
                let plane = array.planes().nth(index).expect("it is copied");
                self.in_plane(array, index).read(plane, call, planes[index]);
            }
            if let Codec::Scaled(_) = codec {
                prefetch(planes[1].wrapping_add(LINE));
                let blocks = self.each_block();
                return dispatch!(isa, simd => specialise!(simd, codec in [Scaled(Signed, Unsigned)] => {
                    let Codec::Scaled(format) = codec else { unreachable!() };
                    for (index, Range { start, .. }) in blocks.enumerate() {
                        scaled::decode(simd, format, tile.add(start), (planes[0].add(start), *planes[1].add(index)));
                    }
                }));
            }
            let tile = std::slice::from_raw_parts_mut(tile, self.selection.padded());
            dispatch!(isa, simd => specialise!(
                simd, codec in [Nearest(Bf16, F16), Master(Bf16, F16), Split(Bf16, F16)]
                => decode_tile(simd, codec, planes, tile)
            ));
        }
    }

    /// [`store`](Self::store) for a codec that is no cast.
    unsafe fn encode(
        &mut self,
        array: &Array,
        call: &[usize],
        tile: &[f32],
        salts: Option<&[f32]>,
    ) {
        let (codec, (planes, is_copied)) = (array.codec, self.planes(array, call));
        let (isa, draws) = (self.selection.isa, self.draws.under(array.key));
        // SAFETY: as for `store`. The planes, in memory or in buffers, have the padded elements.
        unsafe {
            if let Codec::Scaled(_) = codec {
                let (blocks, source) = (self.each_block(), (tile.as_ptr(), draws));
                dispatch!(isa, simd => specialise!(simd, codec in [Scaled(Signed, Unsigned)] => {
                    let Codec::Scaled(format) = codec else { unreachable!() };
                    for (index, Range { start, end }) in blocks.enumerate() {
                        *planes[1].add(index) = scaled::encode(simd, format, planes[0].add(start), source, (start, end - start));
                    }
                }));
            } else {
                let tile = &tile[..self.selection.padded()];
                dispatch!(isa, simd => specialise!(
                    simd, codec in [Nearest(Bf16, F16), Stochastic(Bf16, F16), Master(Bf16, F16), Split(Bf16, F16)]
                    => encode_tile(simd, codec, planes, tile, (draws, salts))
                ));
            }
            for index in (0..MAX_PLANES).filter(|&index| is_copied[index]) {
                let plane = array.planes().nth(index).expect("it is copied");
                self.in_plane(array, index).write(plane, call, planes[index]);
            }
        }
    }

    /// The elements of each block, counted from the first that the stage has turned to.
    #[inline(always)]
    fn each_block(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.blocks.expect("the sweep has blocks").within(self.selection.positions.clone())
    }
}

/// The first element of each turn of a codec's loop.
#[inline(always)]
fn turns<S: Simd>(_: S, len: usize) -> impl Iterator<Item = usize> {
    let width = 4 * Vector::<f32, S>::WIDTH;
    (0..len / width).map(move |turn| turn * width)
}

/// # Safety
/// Each of the codec's planes must have as many elements as the tile.
#[inline(always)]
unsafe fn decode_tile<S: Simd>(simd: S, codec: Codec, planes: Planes, tile: &mut [f32]) {
    for at in turns(simd, tile.len()) {
        // SAFETY: as for this function.
        unsafe {
            let values = decode(codec, planes, at);
            tile.as_mut_ptr().add(at).cast::<Singles<S>>().write_unaligned(values);
        }
    }
}

/// # Safety
/// As for [`decode_tile`]. The salts must be as many too.
#[inline(always)]
unsafe fn encode_tile<S: Simd>(
    simd: S,
    codec: Codec,
    planes: Planes,
    tile: &[f32],
    (draws, salts): (Keyed<'_>, Option<&[f32]>),
) {
    for at in turns(simd, tile.len()) {
        // The kernel has requested the next tile of the first plane.
        if let [_, Some(second)] = codec.planes() {
            let upcoming = planes[1].wrapping_add((at + TILE) * second.size());
            let bytes = size_of::<Singles<S>>() / size_of::<f32>() * second.size();
            (0..bytes).step_by(LINE).for_each(|offset| prefetch(upcoming.wrapping_add(offset)));
        }
        // SAFETY: as for this function.
        unsafe {
            let values = tile.as_ptr().add(at).cast::<Singles<S>>().read_unaligned();
            let draws = match salts {
                _ if !codec.is_random() => values.to_bits(),
                None => draws.at(simd, at),
                Some(salts) => {
                    let salts = salts.as_ptr().add(at).cast::<Singles<S>>().read_unaligned();
                    salted(draws.at(simd, at), salts)
                }
            };
            encode(codec, planes, at, values, draws);
        }
    }
}
