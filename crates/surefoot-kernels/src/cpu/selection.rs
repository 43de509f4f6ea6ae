//! Copies some elements between a plane of any layout and a dense buffer.

use std::ops::Range;
use std::slice::from_raw_parts;

use super::pointer;
use crate::dispatch;
use crate::isa::{Isa, LINE, PREFETCH_BYTES, ROWS_AHEAD, prefetch};
use crate::kernel::GRAIN;
use crate::layout::Run;
use crate::view::View;

/// Consecutive elements of a sweep.
pub(super) struct Selection {
    pub isa: Isa,
    pub positions: Range<usize>,
    /// If the positions count only some rows of the array: the address of their numbers, how many of
    /// those there are, and the length and the count of the array's rows.
    pub rows: Option<[usize; 4]>,
}

impl Selection {
    /// Their count, in whole grains.
    pub fn padded(&self) -> usize {
        self.positions.len().next_multiple_of(GRAIN)
    }

    /// Where they are in a plane, if they lie there side by side.
    #[inline(always)]
    pub fn in_place(&self, plane: &View, call: &[usize]) -> Option<*mut u8> {
        (self.rows.is_none() && plane.layout().strides() == [1])
            .then(|| pointer(plane.address(call) + self.positions.start * plane.dtype().size()))
    }

    /// [`gather`](Self::gather)s bit patterns, with the same contract.
    pub unsafe fn read(&self, plane: &View, call: &[usize], buffer: *mut u8) {
        // SAFETY: as for this function. Each element type has the size of the plane's.
        unsafe {
            match plane.dtype().size() {
                1 => self.gather(plane, call, buffer, |bits: u8| bits),
                2 => self.gather(plane, call, buffer.cast(), |bits: u16| bits),
                _ => self.gather(plane, call, buffer.cast(), |bits: u32| bits),
            }
        }
    }

    /// [`scatter`](Self::scatter)s bit patterns, with the same contract.
    pub unsafe fn write(&self, plane: &View, call: &[usize], buffer: *const u8) {
        // SAFETY: as for this function. Each element type has the size of the plane's.
        unsafe {
            match plane.dtype().size() {
                1 => self.scatter(plane, call, buffer, |bits: u8| bits),
                2 => self.scatter(plane, call, buffer.cast(), |bits: u16| bits),
                _ => self.scatter(plane, call, buffer.cast(), |bits: u32| bits),
            }
        }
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

    /// Pads the tile by repeating the last element, which cannot slow the arithmetic down.
    ///
    /// # Safety
    /// The view must hold readable elements of type `E`, and `tile` have room for them when padded.
    pub unsafe fn gather<E: Copy, T: Copy>(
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
    pub unsafe fn scatter<T: Copy, E: Copy>(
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
