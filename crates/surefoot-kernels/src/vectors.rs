//! The few operations on long vectors that L-BFGS needs of a device, and a safe way to call them.
//!
//! # The order of a sum
//! Every device sums in `f64` and in this order, so that all of them get the same bits.
//! 1. The vector is cut into spans of [`SPAN`] elements. Element `i` of a span goes to lane
//!    `i % SPAN_LANES`, in order. Lanes start at +0.
//! 2. The lanes are folded in halves: `lane[i] += lane[i + h]` for `i < h`, with `h` = 8, 4, 2, 1.
//! 3. The spans' totals within each [`CHUNK`](crate::order::CHUNK) are added in order, from +0.
//! 4. The chunks' totals are added in order, from +0.
//!
//! Padding a vector with zeros changes no sum.

use std::ops::Range;
use std::sync::Arc;

use crate::device::{Device, DeviceId};
use crate::dtype::{Dtype, Element};
use crate::tensor::{Buffer, Tensor};
use crate::{Result, ensure, settings};

/// Elements per span: few enough that three spans in `f64` stay in a CPU's first cache.
pub const SPAN: usize = 1024;
/// Running sums per span.
pub const SPAN_LANES: usize = 16;

/// What all the vectors of one call have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// `F32` or `F64`. Either way elements are widened to `f64` as they are read.
    pub dtype: Dtype,
    /// The number of elements, not 0.
    pub len: usize,
}

/// The 1-norm and the max-norm of a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Norms {
    /// The sum of the magnitudes. It is not finite if any element is not.
    pub sum: f64,
    /// The largest magnitude. It means nothing if `sum` is NaN.
    pub max: f64,
}

/// Operations that run at once, without a program, since an iteration must not allocate.
///
/// A vector is the address of `len` contiguous elements, aligned to one element and no more. Lists
/// are never empty, and may be of any length: a history of `m` pairs gives `2m + 1` vectors. A
/// device may keep scratch between calls, and grows it when a call needs more.
pub trait Vectors {
    /// Sets `products[r * columns.len() + c]` to the dot product of row `r` and column `c`.
    ///
    /// A lane takes an element by `lane = fma(row[i], column[i], lane)`. An address may appear more
    /// than once, and in both lists. Up to three columns should cost one pass over the rows.
    ///
    /// # Safety
    /// Every vector must be this device's, and the caller's to read. `products` must have exactly
    /// one element for each row and column.
    unsafe fn dots(
        &self,
        extent: Extent,
        rows: &[usize],
        columns: &[usize],
        products: &mut [f64],
    ) -> Result<()>;

    /// The norms of one vector. A lane takes an element by `lane += |vector[i]|`.
    ///
    /// # Safety
    /// The vector must be this device's, and the caller's to read.
    unsafe fn norms(&self, extent: Extent, vector: usize) -> Result<Norms>;

    /// Overwrites `out` with the sum of `coefficient * vector` over the terms.
    ///
    /// Each element starts at -0 in `f64`, takes the terms in order by
    /// `sum = fma(coefficient, vector[i], sum)`, and is rounded to nearest once. So one term with
    /// coefficient 1 is an exact copy. The call need not wait for the work.
    ///
    /// # Safety
    /// Every vector must be this device's, and the caller's to read. `out` must be the caller's to
    /// write, and overlap no term.
    unsafe fn combine(&self, extent: Extent, out: usize, terms: &[(f64, usize)]) -> Result<()>;
}

/// The vectors of one device, dtype and length: [`Vectors`] with every operand checked.
///
/// Any row-major tensor with that many elements is such a vector, whatever its shape.
#[derive(Debug)]
pub struct Space {
    device: Arc<dyn Device>,
    extent: Extent,
    // The lists of the last call, kept for their memory.
    addresses: Vec<usize>,
    terms: Vec<(f64, usize)>,
    products: Vec<f64>,
}

impl Space {
    /// The space that `tensor` is in.
    pub fn of(tensor: &Tensor<'_>) -> Result<Self> {
        Self::new(tensor.device(), tensor.dtype(), tensor.region().layout.len())
    }

    /// The space of vectors with `len` elements, which may be 0.
    pub fn new(device: &Arc<dyn Device>, dtype: Dtype, len: usize) -> Result<Self> {
        settings::check()?;
        ensure!(!dtype.is_half(), Unsupported, "L-BFGS works in f32 or f64, not {dtype}");
        let (device, extent) = (Arc::clone(device), Extent { dtype, len });
        Ok(Self { device, extent, addresses: Vec::new(), terms: Vec::new(), products: Vec::new() })
    }

    /// Where the vectors are.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Their dtype and length.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// A new vector.
    pub fn zeros(&self) -> Result<Buffer> {
        Buffer::zeros(&self.device, self.extent.dtype, &[self.extent.len])
    }

    /// Refuses a tensor that is not in this space, calling it `name`.
    pub fn check(&self, name: &str, tensor: &Tensor<'_>) -> Result<()> {
        let (Extent { dtype, len }, place) = (self.extent, self.device.id());
        let layout = &tensor.region().layout;
        ensure!(
            layout.len() == len,
            InvalidInput,
            "{name} has {} elements, not {len}",
            layout.len()
        );
        ensure!(tensor.dtype() == dtype, InvalidInput, "{name} is {}, not {dtype}", tensor.dtype());
        ensure!(
            tensor.place() == place,
            InvalidInput,
            "{name} is on {}, not {place}",
            tensor.place()
        );
        ensure!(layout.is_dense(), Unsupported, "{name} is not contiguous");
        Ok(())
    }

    /// Checks `tensor`, and queues later work where its own is: on a GPU, that may be a new stream.
    pub fn follow(&mut self, name: &str, tensor: &Tensor<'_>) -> Result<()> {
        self.check(name, tensor)?;
        self.device.clone_from(tensor.device());
        Ok(())
    }

    fn locate(&self, vector: &Tensor<'_>) -> Result<Range<usize>> {
        self.check("a vector", vector)?;
        let address = vector.region().address;
        Ok(address..address + self.extent.len * self.extent.dtype.size())
    }

    /// The dot product of each row with each column, row by row.
    pub fn dots<'a>(
        &mut self,
        rows: impl IntoIterator<Item = Tensor<'a>>,
        columns: impl IntoIterator<Item = Tensor<'a>>,
    ) -> Result<&[f64]> {
        self.addresses.clear();
        rows.into_iter().try_for_each(|row| self.list(&row))?;
        let row_count = self.addresses.len();
        columns.into_iter().try_for_each(|column| self.list(&column))?;
        let (rows, columns) = self.addresses.split_at(row_count);

        self.products.clear();
        self.products.resize(rows.len() * columns.len(), 0.0);
        if self.extent.len > 0 && !self.products.is_empty() {
            // SAFETY: each address is that of a tensor in this space, borrowed for `'a`.
            unsafe { self.device.dots(self.extent, rows, columns, &mut self.products)? };
        }
        Ok(&self.products)
    }

    fn list(&mut self, vector: &Tensor<'_>) -> Result<()> {
        self.addresses.push(self.locate(vector)?.start);
        Ok(())
    }

    /// The dot product of two vectors.
    pub fn dot(&mut self, left: Tensor<'_>, right: Tensor<'_>) -> Result<f64> {
        Ok(self.dots([left], [right])?[0])
    }

    /// The norms of a vector.
    pub fn norms(&self, vector: Tensor<'_>) -> Result<Norms> {
        match self.locate(&vector)? {
            bytes if bytes.is_empty() => Ok(Norms::default()),
            // SAFETY: the address is that of a borrowed tensor in this space.
            bytes => unsafe { self.device.norms(self.extent, bytes.start) },
        }
    }

    /// Overwrites `out` with the sum of `coefficient * vector` over one term or more.
    pub fn combine<'a>(
        &mut self,
        out: Tensor<'_>,
        terms: impl IntoIterator<Item = (f64, Tensor<'a>)>,
    ) -> Result<()> {
        ensure!(out.is_writable(), InvalidInput, "the output is read-only");
        let target = self.locate(&out)?;
        self.terms.clear();
        for (coefficient, vector) in terms {
            let source = self.locate(&vector)?;
            let apart = source.end <= target.start || target.end <= source.start;
            ensure!(apart, InvalidInput, "the output overlaps an input");
            self.terms.push((coefficient, source.start));
        }
        assert!(!self.terms.is_empty(), "a combination needs a term");
        if target.is_empty() {
            return Ok(());
        }
        // SAFETY: each address is that of a borrowed tensor in this space. `out` is writable, and
        // apart from the others.
        unsafe { self.device.combine(self.extent, target.start, &self.terms) }
    }

    /// Overwrites `out` with `source`.
    pub fn copy(&mut self, out: Tensor<'_>, source: Tensor<'_>) -> Result<()> {
        self.combine(out, [(1.0, source)])
    }
}

/// The elements of a buffer, if they are of this type and on the CPU.
pub fn elements_mut<T: Element>(buffer: &mut Buffer) -> Option<&mut [T]> {
    let tensor = buffer.tensor_mut();
    (tensor.dtype() == T::DTYPE && tensor.place() == DeviceId::Cpu).then(|| {
        let first = std::ptr::with_exposed_provenance_mut(tensor.region().address);
        // SAFETY: the buffer, borrowed exclusively, owns that many initialised, aligned elements in
        // host memory.
        unsafe { std::slice::from_raw_parts_mut(first, tensor.region().layout.len()) }
    })
}
