//! Borrowed matrices with strides.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::{Result, ensure};

/// Where a matrix's elements lie. It carries no right to touch them.
#[derive(Clone, Copy)]
pub(super) struct Raw<T> {
    pub start: *mut T,
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

// SAFETY: it is only an address, and whoever follows it answers for the access.
unsafe impl<T: Send + Sync> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Raw<T> {}

impl<T: Copy> Raw<T> {
    #[inline(always)]
    pub fn row_major(start: *mut T, rows: usize, cols: usize, row_stride: usize) -> Self {
        Self { start, rows, cols, row_stride, col_stride: 1 }
    }

    fn dense(start: *mut T, len: usize, rows: usize, cols: usize) -> Result<Self> {
        ensure!(
            rows.checked_mul(cols) == Some(len),
            InvalidInput,
            "a slice of {len} elements is not a {rows} x {cols} matrix"
        );
        Ok(Self::row_major(start, rows, cols, cols))
    }

    fn strided(start: *mut T, len: usize, rows: usize, cols: usize, stride: usize) -> Result<Self> {
        ensure!(stride >= cols, InvalidInput, "rows of {cols} elements overlap at stride {stride}");
        let end = || (rows - 1).checked_mul(stride)?.checked_add(cols);
        ensure!(
            rows == 0 || cols == 0 || end().is_some_and(|end| end <= len),
            InvalidInput,
            "a slice of {len} elements is too short for a {rows} x {cols} matrix at stride {stride}"
        );
        Ok(Self::row_major(start, rows, cols, stride))
    }

    pub fn expect_shape(self, name: &str, rows: usize, cols: usize) -> Result<()> {
        let fits = (self.rows, self.cols) == (rows, cols);
        ensure!(fits, InvalidInput, "{name} must be {rows} x {cols}, not {self}");
        Ok(())
    }

    /// The side of a matrix that must be square.
    pub fn side(self) -> Result<usize> {
        ensure!(self.rows == self.cols, InvalidInput, "the matrix must be square, not {self}");
        Ok(self.rows)
    }

    /// The address of an element. It wraps, since an empty part may begin past the end.
    #[inline(always)]
    pub fn at(self, row: usize, col: usize) -> *mut T {
        let start = self.start.wrapping_add(row.wrapping_mul(self.row_stride));
        start.wrapping_add(col.wrapping_mul(self.col_stride))
    }

    #[inline(always)]
    pub fn t(self) -> Self {
        let Self { start, rows, cols, row_stride, col_stride } = self;
        Self { start, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    #[inline(always)]
    fn holds(self, rows: &Range<usize>, cols: &Range<usize>) -> bool {
        let within = |range: &Range<usize>, len| range.start <= range.end && range.end <= len;
        within(rows, self.rows) && within(cols, self.cols)
    }

    #[inline(always)]
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(self.holds(&rows, &cols));
        Self { start: self.at(rows.start, cols.start), rows: rows.len(), cols: cols.len(), ..self }
    }

    fn block(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        ensure!(
            self.holds(&rows, &cols),
            InvalidInput,
            "rows {rows:?} and columns {cols:?} are not a block of a {self} matrix"
        );
        Ok(self.part(rows, cols))
    }
}

impl<T> fmt::Display for Raw<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.rows, self.cols)
    }
}

/// A matrix that is read: a view of a slice, which costs nothing to copy, transpose or cut.
#[derive(Clone, Copy)]
pub struct MatRef<'a, T> {
    pub(super) raw: Raw<T>,
    borrow: PhantomData<&'a [T]>,
}

/// A matrix that is written: an exclusive view of a slice.
pub struct MatMut<'a, T> {
    pub(super) raw: Raw<T>,
    borrow: PhantomData<&'a mut [T]>,
}

macro_rules! views {
    ($($view:ident: $slice:ty, $pointer:ty, $address:ident;)*) => {$(
        impl<'a, T: Copy> $view<'a, T> {
            #[inline(always)]
            fn over(raw: Raw<T>) -> Self {
                Self { raw, borrow: PhantomData }
            }

            /// Views exactly `rows * cols` elements, stored row after row.
            pub fn new(data: $slice, rows: usize, cols: usize) -> Result<Self> {
                Raw::dense(data.$address() as *mut T, data.len(), rows, cols).map(Self::over)
            }

            /// Views rows that begin `row_stride` elements apart. What lies between or after them
            /// is never touched.
            pub fn with_row_stride(
                data: $slice,
                rows: usize,
                cols: usize,
                row_stride: usize,
            ) -> Result<Self> {
                let start = data.$address() as *mut T;
                Raw::strided(start, data.len(), rows, cols, row_stride).map(Self::over)
            }

            /// Views any strided memory. Strides count elements.
            ///
            /// # Safety
            /// For `'a`, each element must be aligned, initialised and written by no one else. Those
            /// of a `MatMut` must also be distinct, and read by no one else.
            #[doc(hidden)]
            pub unsafe fn from_raw_parts(
                start: $pointer,
                rows: usize,
                cols: usize,
                row_stride: usize,
                col_stride: usize,
            ) -> Self {
                Self::over(Raw { start: start as *mut T, rows, cols, row_stride, col_stride })
            }

            /// The number of rows.
            #[inline(always)]
            pub fn rows(&self) -> usize {
                self.raw.rows
            }

            /// The number of columns.
            #[inline(always)]
            pub fn cols(&self) -> usize {
                self.raw.cols
            }

            /// The transpose. No element moves.
            #[inline(always)]
            pub fn t(self) -> Self {
                Self::over(self.raw.t())
            }

            /// The block where the given rows and columns cross.
            pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
                self.raw.block(rows, cols).map(Self::over)
            }

            /// A block that is known to lie within the matrix.
            #[inline(always)]
            pub(super) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
                Self::over(self.raw.part(rows, cols))
            }

            /// Rows of scratch, which is known to be long enough.
            pub(super) fn of(data: $slice, rows: usize, cols: usize, row_stride: usize) -> Self {
                Self::with_row_stride(data, rows, cols, row_stride).expect("enough scratch")
            }

            #[inline(always)]
            pub(super) fn get(&self, row: usize, col: usize) -> T {
                assert!(row < self.rows() && col < self.cols());
                // SAFETY: the element belongs to the view.
                unsafe { *self.raw.at(row, col) }
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({})", stringify!($view), self.raw)
            }
        }
    )*};
}
views! {
    MatRef: &'a [T], *const T, as_ptr;
    MatMut: &'a mut [T], *mut T, as_mut_ptr;
}

impl<T: Copy> MatMut<'_, T> {
    /// A shorter loan of the same matrix, after which `self` can be used again.
    #[inline(always)]
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut::over(self.raw)
    }

    /// The same matrix, for reading.
    #[inline(always)]
    pub fn share(&self) -> MatRef<'_, T> {
        MatRef::over(self.raw)
    }

    /// The rows before `row`, and the rest: two views that can be written at once.
    pub fn split_at_row(self, row: usize) -> Result<(Self, Self)> {
        let Raw { rows, cols, .. } = self.raw;
        let (top, bottom) = (self.raw.block(0..row, 0..cols)?, self.raw.block(row..rows, 0..cols)?);
        Ok((Self::over(top), Self::over(bottom)))
    }

    /// The columns before `col`, and the rest.
    pub fn split_at_col(self, col: usize) -> Result<(Self, Self)> {
        let Raw { rows, cols, .. } = self.raw;
        let (left, right) = (self.raw.block(0..rows, 0..col)?, self.raw.block(0..rows, col..cols)?);
        Ok((Self::over(left), Self::over(right)))
    }

    /// [`split_at_row`](Self::split_at_row), for a row that is known to be in range.
    pub(super) fn cut_rows(self, row: usize) -> (Self, Self) {
        self.split_at_row(row).expect("a row of the matrix")
    }

    /// [`split_at_col`](Self::split_at_col), for a column that is known to be in range.
    pub(super) fn cut_cols(self, col: usize) -> (Self, Self) {
        self.split_at_col(col).expect("a column of the matrix")
    }

    /// Cuts the matrix into strips of `width` columns.
    pub(super) fn strips(self, width: usize) -> impl ExactSizeIterator<Item = Self> {
        let raw = self.raw;
        pieces(0..raw.cols, width).map(move |cols| Self::over(raw.part(0..raw.rows, cols)))
    }

    #[inline(always)]
    pub(super) fn set(&mut self, row: usize, col: usize, value: T) {
        assert!(row < self.rows() && col < self.cols());
        // SAFETY: the element belongs to the view.
        unsafe { *self.raw.at(row, col) = value };
    }
}

/// Cuts a range into pieces of `size`, of which the last may be shorter.
#[inline(always)]
pub(super) fn pieces(
    range: Range<usize>,
    size: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + DoubleEndedIterator + Clone + Send {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
