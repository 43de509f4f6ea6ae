//! Moves tiles between arrays of any codec and layout and the dense `f32` or `f64` that formulas take.
//!
//! Codecs work on whole multiples of [`GRAIN`]. A shorter end is padded by repeating its last
//! element, which cannot slow the arithmetic down.

use std::ops::Range;
use std::slice::from_raw_parts;

use super::pointer;
use crate::codec::{Codec, MAX_PLANES};
use crate::device::Rows;
use crate::dispatch;
use crate::dtype::Dtype;
use crate::isa::{Aligned, Isa, LINE, ROWS_AHEAD, Simd, prefetch};
use crate::kernel::access::{read_words, write_words};
use crate::kernel::draws::{Draws, Keyed};
use crate::kernel::pair::Four;
use crate::kernel::piece::PREFETCH_BYTES;
use crate::kernel::{GRAIN, TILE};
use crate::lane::Lane32;
use crate::layout::Run;
use crate::noise::{Key, Numbering, salted, signed_uniform};
use crate::round::Half;
use crate::vector::{Real, Vector};
use crate::view::{Array, View};

/// The buffers that codecs need, and the elements that they are working on.
pub(super) struct Stage {
    pub isa: Isa,
    positions: Range<usize>,
    /// If the positions count only some rows of the array: the address of their numbers, how many of
    /// those there are, and the length and the count of the array's rows.
    rows: Option<[usize; 4]>,
    /// For planes that are not contiguous in memory.
    planes: [Aligned<[u32; TILE]>; MAX_PLANES],
    draws: Draws,
}

/// Evaluates an expression with `$codec` as a constant, so that each codec gets a loop of its own.
macro_rules! specialise {
    ($isa:expr, $simd:ident, $codec:ident in [$($kind:ident),*] => $body:expr) => {
        match $codec {
            $(
                Codec::$kind(Half::Bf16) => dispatch!($isa, $simd => { let $codec = Codec::$kind(Half::Bf16); $body }),
                Codec::$kind(Half::F16) => dispatch!($isa, $simd => { let $codec = Codec::$kind(Half::F16); $body }),
            )*
            other => unreachable!("{other:?} has no loop"),
        }
    };
}

type Planes = [*mut u8; MAX_PLANES];
type Singles<S> = Four<Vector<f32, S>>;

impl Stage {
    pub const fn new(isa: Isa) -> Self {
        Self {
            isa,
            positions: 0..0,
            rows: None,
            planes: [Aligned([0; TILE]); MAX_PLANES],
            draws: Draws::new(),
        }
    }

    /// Turns to some elements, at most [`TILE`] if any are to be copied. Returns their padded count.
    pub fn turn_to(&mut self, positions: Range<usize>) -> usize {
        (self.positions, self.rows) = (positions, None);
        self.padded()
    }

    /// Says by which rows the next arrays are reached, if by any.
    pub fn select(&mut self, rows: Option<&Rows>, call: &[usize]) {
        self.rows = rows.map(|it| [it.numbers.address(call), it.numbers.len(), it.len, it.count]);
    }

    /// Visits the runs of a view's current elements, which have type `E`.
    ///
    /// # Safety
    /// The numbers of any selected rows must be readable.
    #[inline(always)]
    unsafe fn for_each_run<E>(
        &self,
        view: &View,
        call: &[usize],
        mut visit: impl FnMut(*mut E, Run),
    ) {
        let (Range { start, end }, first) =
            (self.positions.clone(), pointer::<E>(view.address(call)));
        let (numbers, len, count) = match self.rows {
            Some([at, listed, len, count]) => {
                // SAFETY: as for this function.
                (unsafe { from_raw_parts(pointer(at), listed) }, len, count)
            }
            None => (&[0.0_f64][..], end, 1),
        };
        for row in start / len..end.div_ceil(len) {
            // Scattered rows are beyond the hardware's prefetcher.
            if let (Some(&next), [1]) = (numbers.get(row + ROWS_AHEAD), view.layout().strides()) {
                let next = first.wrapping_add((next as usize).wrapping_mul(len));
                let lines = (0..(len * size_of::<E>()).min(PREFETCH_BYTES)).step_by(LINE);
                lines.for_each(|offset| prefetch(next.wrapping_byte_add(offset)));
            }
            let number = numbers[row] as usize;
            assert!(number < count && (row == 0 || number > numbers[row - 1] as usize));
            let own = start.max(row * len)..end.min((row + 1) * len);
            let (whole, done) = (number * len + own.start - row * len, own.start - start);
            for run in view.layout().runs(whole..whole + own.len()) {
                let elements = done + run.elements.start..done + run.elements.end;
                visit(first.wrapping_add(run.offset), Run { elements, ..run });
            }
        }
    }

    fn padded(&self) -> usize {
        self.positions.len().next_multiple_of(GRAIN)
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
        let (padded, draws) = (self.padded(), self.draws.under(key));
        let singles = &mut self.planes[0].0[..padded];
        dispatch!(self.isa, simd => for at in turns(simd, padded) {
            let noise = signed_uniform::<Singles<_>>(draws.at(simd, at));
            // SAFETY: the buffer holds whole turns.
            unsafe { write_words(singles[at..].as_mut_ptr().cast(), 4, noise.to_bits()) };
        });
        for (to, &bits) in tile.iter_mut().zip(&*singles) {
            *to = T::from_double(f32::from_bits(bits).into());
        }
    }

    /// Whether a codec can work on this plane where it lies.
    fn is_in_place(&self, plane: &View) -> bool {
        self.rows.is_none()
            && self.positions.len().is_multiple_of(GRAIN)
            && plane.layout().strides() == [1]
    }

    /// Where a codec finds each plane's elements: in memory, or in a buffer.
    fn planes(&mut self, array: &Array, call: &[usize]) -> Planes {
        let mut planes = self.planes.each_mut().map(|buffer| buffer.0.as_mut_ptr().cast());
        for (first, plane) in planes.iter_mut().zip(array.planes()) {
            if self.is_in_place(plane) {
                *first = pointer(plane.address(call) + self.positions.start * plane.dtype().size());
            }
        }
        planes
    }

    /// Fills `tile` from memory.
    ///
    /// # Safety
    /// The array must be readable host memory that includes the current positions.
    pub unsafe fn load<T: Real>(&mut self, array: &Array, call: &[usize], tile: &mut [T]) {
        let (codec, tile) = (array.codec.for_reading(), &mut tile[..self.padded()]);
        let first = tile.as_mut_ptr();
        // SAFETY: as for this function. Each element type has the size of the plane's.
        unsafe {
            match codec {
                Codec::Cast(Dtype::F64) => self.gather(&array.view, call, first, T::from_double),
                Codec::Cast(_) => {
                    self.gather(&array.view, call, first, |it: f32| T::from_double(it.into()));
                }
                _ => {
                    let (planes, tile) = (self.planes(array, call), bytemuck::cast_slice_mut(tile));
                    for (plane, to) in array.planes().zip(planes) {
                        match plane.dtype().size() {
                            _ if self.is_in_place(plane) => {}
                            2 => self.gather(plane, call, to.cast(), |bits: u16| bits),
                            _ => self.gather(plane, call, to.cast(), |bits: u32| bits),
                        }
                    }
                    specialise!(self.isa, simd, codec in [Nearest, Master] => decode(simd, codec, planes, tile));
                }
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
        let (codec, tile) = (array.codec, &tile[..self.padded()]);
        // SAFETY: as for this function. Each element type has the size of the plane's.
        unsafe {
            match codec {
                Codec::Cast(Dtype::F64) => {
                    self.scatter(&array.view, call, tile.as_ptr(), T::to_double)
                }
                Codec::Cast(_) => {
                    self.scatter(&array.view, call, tile.as_ptr(), |it| it.to_double() as f32);
                }
                _ => {
                    let (planes, tile) = (self.planes(array, call), bytemuck::cast_slice(tile));
                    let random = (self.draws.under(array.key), salts.map(bytemuck::cast_slice));
                    specialise!(self.isa, simd, codec in [Nearest, Stochastic, Master] => encode(simd, codec, planes, tile, random));
                    for (plane, from) in array.planes().zip(planes) {
                        match plane.dtype().size() {
                            _ if self.is_in_place(plane) => {}
                            2 => self.scatter(plane, call, from.cast(), |bits: u16| bits),
                            _ => self.scatter(plane, call, from.cast(), |bits: u32| bits),
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    /// The view must hold readable elements of type `E`, and `tile` have room for them when padded.
    unsafe fn gather<E: Copy, T: Copy>(
        &self,
        view: &View,
        call: &[usize],
        tile: *mut T,
        convert: impl Fn(E) -> T,
    ) {
        // SAFETY: as for this function. The layout gives the offsets of exactly those elements.
        dispatch!(self.isa, _simd => unsafe {
            let tile = std::slice::from_raw_parts_mut(tile, self.padded());
            self.for_each_run(view, call, #[inline(always)] |first: *mut E, run| {
                let tile = &mut tile[run.elements];
                match run.stride {
                    0 => tile.fill(convert(*first)),
                    1 => (0..tile.len()).for_each(|at| tile[at] = convert(*first.add(at))),
                    stride => (0..tile.len()).for_each(|at| tile[at] = convert(*first.add(at * stride))),
                }
            });
            let (elements, padding) = tile.split_at_mut(self.positions.len());
            padding.fill(elements[elements.len() - 1]);
        });
    }

    /// # Safety
    /// The view must hold writable elements of type `E`, and `tile` as many.
    unsafe fn scatter<T: Copy, E: Copy>(
        &self,
        view: &View,
        call: &[usize],
        tile: *const T,
        convert: impl Fn(T) -> E,
    ) {
        // SAFETY: as for this function. The layout gives the offsets of exactly those elements.
        dispatch!(self.isa, _simd => unsafe {
            let tile = from_raw_parts(tile, self.positions.len());
            self.for_each_run(view, call, #[inline(always)] |first: *mut E, run| {
                let elements = tile[run.elements].iter().enumerate();
                match run.stride {
                    1 => elements.for_each(|(index, &from)| *first.add(index) = convert(from)),
                    stride => elements.for_each(|(index, &from)| *first.add(index * stride) = convert(from)),
                }
            });
        });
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
unsafe fn decode<S: Simd>(simd: S, codec: Codec, [first, second]: Planes, tile: &mut [f32]) {
    let [first_size, second_size] = codec.planes().map(|dtype| dtype.map_or(0, Dtype::size));
    for at in turns(simd, tile.len()) {
        // SAFETY: as for this function.
        unsafe {
            let mut words = [read_words::<S>(first.add(at * first_size), first_size); MAX_PLANES];
            if second_size > 0 {
                words[1] = read_words(second.add(at * second_size), second_size);
            }
            tile.as_mut_ptr().add(at).cast::<Singles<S>>().write_unaligned(codec.decode(words));
        }
    }
}

/// # Safety
/// As for [`decode`]. The salts must be as many too.
#[inline(always)]
unsafe fn encode<S: Simd>(
    simd: S,
    codec: Codec,
    [first, second]: Planes,
    tile: &[f32],
    (draws, salts): (Keyed<'_>, Option<&[f32]>),
) {
    let [first_size, second_size] = codec.planes().map(|dtype| dtype.map_or(0, Dtype::size));
    for at in turns(simd, tile.len()) {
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
            let words = codec.encode(values, draws);
            write_words(first.add(at * first_size), first_size, words[0]);
            if second_size > 0 {
                write_words(second.add(at * second_size), second_size, words[1]);
            }
        }
    }
}
