//! A safe way to call a device's [`Vectors`](crate::device::Vectors).

use std::marker::PhantomData;
use std::sync::Arc;

use crate::device::{Device, DeviceId, Extent, Work};
use crate::dtype::{Dtype, Element};
use crate::region::Region;
use crate::tensor::{Buffer, Tensor};
use crate::{Result, ensure, settings};

/// The 1-norm and the max-norm of a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Norms {
    /// The sum of the magnitudes. It is not finite if any element is not.
    pub sum: f64,
    /// The largest magnitude. It means nothing if `sum` is NaN.
    pub max: f64,
}

/// A borrowed vector for a [`Pass`], which may read it after writing it.
#[derive(Clone, Copy)]
pub struct VectorRef<'a> {
    address: usize,
    /// `None` unless it is contiguous.
    home: Option<(Extent, DeviceId)>,
    writable: bool,
    /// Copies of a writable one must stay on one thread.
    borrow: PhantomData<(&'a (), *const ())>,
}

impl<'a, 't: 'a> From<Tensor<'t>> for VectorRef<'a> {
    #[inline]
    fn from(tensor: Tensor<'t>) -> Self {
        let Region { address, dtype, layout } = tensor.region();
        let extent = Extent { dtype: *dtype, len: layout.len() };
        let home = layout.is_dense().then(|| (extent, tensor.place()));
        Self { address: *address, home, writable: tensor.is_writable(), borrow: PhantomData }
    }
}

/// The vectors of one device, dtype and length: [`Vectors`](crate::device::Vectors) with every
/// operand checked.
///
/// Any row-major tensor with that many elements is such a vector, whatever its shape.
#[derive(Debug)]
pub struct Space {
    device: Arc<dyn Device>,
    extent: Extent,
    // Those of the last pass, kept for their memory.
    work: Work,
    results: Vec<f64>,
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
        Ok(Self { device, extent, work: Work::default(), results: Vec::new() })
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

    /// Begins to list work that shares one pass over memory.
    pub fn pass<'a>(&mut self) -> Pass<'_, 'a> {
        let Work { outputs, terms, rows, columns, measured } = &mut self.work;
        outputs.clear();
        terms.clear();
        [rows, columns, measured].into_iter().for_each(Vec::clear);
        Pass { home: (self.extent, self.device.id()), space: self, fit: true, borrow: PhantomData }
    }

    /// The dot product of each row with each column, row by row.
    pub fn dots<'a>(
        &mut self,
        rows: impl IntoIterator<Item = Tensor<'a>>,
        columns: impl IntoIterator<Item = Tensor<'a>>,
    ) -> Result<&[f64]> {
        Ok(self.pass().dots(rows, columns).run()?.products)
    }

    /// The dot product of two vectors.
    pub fn dot(&mut self, left: Tensor<'_>, right: Tensor<'_>) -> Result<f64> {
        Ok(self.dots([left], [right])?[0])
    }

    /// The norms of a vector.
    pub fn norms(&mut self, vector: Tensor<'_>) -> Result<Norms> {
        Ok(self.pass().norms(vector).run()?.norms(0))
    }

    /// Overwrites `out` with the sum of `coefficient * vector` over one term or more.
    pub fn combine<'a>(
        &mut self,
        out: Tensor<'_>,
        terms: impl IntoIterator<Item = (f64, Tensor<'a>)>,
    ) -> Result<()> {
        self.pass().combine(out, terms).run().map(drop)
    }

    /// Overwrites `out` with `source`.
    pub fn copy(&mut self, out: Tensor<'_>, source: Tensor<'_>) -> Result<()> {
        self.combine(out, [(1.0, source)])
    }

    /// Overwrites `out` with the elements of `parts`, one after another.
    pub fn gather(&mut self, out: Tensor<'_>, parts: Vec<Tensor<'_>>) -> Result<()> {
        self.copy_parts(out, parts, |whole, part| [whole, part])
    }

    /// Undoes [`gather`](Self::gather).
    pub fn scatter(&mut self, parts: Vec<Tensor<'_>>, source: Tensor<'_>) -> Result<()> {
        self.copy_parts(source, parts, |whole, part| [part, whole])
    }

    /// `roles` tells which of a stretch of the whole and a part is the output, and which the source.
    fn copy_parts<'a>(
        &mut self,
        whole: Tensor<'a>,
        parts: Vec<Tensor<'a>>,
        roles: fn(VectorRef<'a>, VectorRef<'a>) -> [VectorRef<'a>; 2],
    ) -> Result<()> {
        self.check("the vector", &whole)?;
        let (Extent { dtype, len }, place) = (self.extent, self.device.id());
        let lens = parts.iter().map(|part| part.region().layout.len());
        let total = lens.fold(0, usize::saturating_add);
        ensure!(total == len, InvalidInput, "the parts have {total} elements, not {len}");
        let mut stretch = VectorRef::from(whole);
        for part in parts {
            let extent = Extent { dtype, len: part.region().layout.len() };
            stretch.home = Some((extent, place));
            let [out, source] = roles(stretch, part.into());
            Pass { home: (extent, place), ..self.pass() }.combine(out, [(1.0, source)]).run()?;
            stretch.address += extent.len * dtype.size();
        }
        Ok(())
    }
}

/// [`Work`] that is being listed, on vectors that are borrowed for `'a`.
#[must_use]
pub struct Pass<'s, 'a> {
    space: &'s mut Space,
    home: (Extent, DeviceId),
    /// Whether every vector so far is at home, and every output writable.
    fit: bool,
    borrow: PhantomData<VectorRef<'a>>,
}

impl<'s, 'a> Pass<'s, 'a> {
    fn locate(&mut self, vector: impl Into<VectorRef<'a>>, written: bool) -> usize {
        let VectorRef { address, home, writable, .. } = vector.into();
        self.fit &= home == Some(self.home) && (writable || !written);
        address
    }

    /// Overwrites `out` with the sum of `coefficient * vector` over one term or more, of which it
    /// may be one.
    pub fn combine(
        mut self,
        out: impl Into<VectorRef<'a>>,
        terms: impl IntoIterator<Item = (f64, impl Into<VectorRef<'a>>)>,
    ) -> Self {
        let (out, start) = (self.locate(out, true), self.space.work.terms.len());
        for (coefficient, vector) in terms {
            let vector = self.locate(vector, false);
            self.space.work.terms.push((coefficient, vector));
        }
        let Work { outputs, terms, .. } = &mut self.space.work;
        assert!(terms.len() > start, "a combination needs a term");
        outputs.push((out, start..terms.len()));
        self
    }

    /// Takes the dot product of each row with each column, after the combinations.
    pub fn dots(
        mut self,
        rows: impl IntoIterator<Item = impl Into<VectorRef<'a>>>,
        columns: impl IntoIterator<Item = impl Into<VectorRef<'a>>>,
    ) -> Self {
        for row in rows {
            let row = self.locate(row, false);
            self.space.work.rows.push(row);
        }
        for column in columns {
            let column = self.locate(column, false);
            self.space.work.columns.push(column);
        }
        self
    }

    /// Takes the norms of a vector, after the combinations.
    pub fn norms(mut self, vector: impl Into<VectorRef<'a>>) -> Self {
        let vector = self.locate(vector, false);
        self.space.work.measured.push(vector);
        self
    }

    /// Does it all, or refuses before it writes anything.
    pub fn run(self) -> Result<Found<'s>> {
        let (Space { device, work, results, .. }, (extent, _)) = (self.space, self.home);
        ensure!(self.fit, InvalidInput, "a vector is not like the others, or is read-only");
        let bytes = extent.len * extent.dtype.size();
        let clashes = |out: usize| work.vectors().any(|at| (1..bytes).contains(&at.abs_diff(out)));
        let apart = !work.combinations().any(|(out, _)| clashes(out));
        ensure!(apart, InvalidInput, "an output overlaps another vector");

        results.clear();
        results.resize(work.products() + 2 * work.measured.len(), 0.0);
        if extent.len > 0 {
            // SAFETY: each address is that of a vector with this extent and device, borrowed for
            // `'a`. The outputs are writable, and any vector that overlaps one is that one.
            unsafe { device.pass(extent, work, results)? };
        }
        let (products, norms) = results.split_at(work.products());
        Ok(Found { products, norms: norms.as_chunks().0 })
    }
}

/// The results of a [`Pass`].
pub struct Found<'s> {
    /// The dot products, row by row.
    pub products: &'s [f64],
    norms: &'s [[f64; 2]],
}

impl Found<'_> {
    /// Those of a vector, counted in the order in which they were asked for.
    pub fn norms(&self, index: usize) -> Norms {
        let [sum, max] = self.norms[index];
        Norms { sum, max }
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
