//! Tensors that are borrowed from the caller, and buffers that are owned.

use std::ops::Range;
use std::sync::Arc;

use crate::cpu::cpu;
use crate::device::{Device, DeviceId};
use crate::dtype::{Dtype, Element};
use crate::layout::Layout;
use crate::region::Region;
use crate::{Result, ensure};

/// Tensors are copied in pieces of this many bytes, so that no copy needs a second whole tensor.
pub const PIECE: usize = 1 << 18;

/// A borrowed tensor on any device: like `&'a mut [T]` if it is writable, else like `&'a [T]`.
#[derive(Debug)]
pub struct Tensor<'a> {
    region: Region,
    writable: bool,
    device: &'a Arc<dyn Device>,
}

impl<'a> Tensor<'a> {
    /// A read-only, row-major tensor on the CPU.
    pub fn from_slice<T: Element>(shape: &[usize], data: &'a [T]) -> Result<Self> {
        Self::on_cpu::<T>(shape, data.as_ptr().expose_provenance(), data.len(), false)
    }

    /// A writable, row-major tensor on the CPU.
    pub fn from_mut_slice<T: Element>(shape: &[usize], data: &'a mut [T]) -> Result<Self> {
        Self::on_cpu::<T>(shape, data.as_mut_ptr().expose_provenance(), data.len(), true)
    }

    fn on_cpu<T: Element>(
        shape: &[usize],
        address: usize,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        let layout = Layout::dense(shape)?;
        let needed = layout.len();
        ensure!(
            len == needed,
            InvalidInput,
            "the shape {shape:?} needs {needed} elements, not {len}"
        );
        Ok(Self { region: Region { address, dtype: T::DTYPE, layout }, writable, device: cpu() })
    }

    /// A tensor in memory that someone else manages.
    ///
    /// # Safety
    /// For `'a`, every element must lie in live memory of `device` that no other code writes, nor
    /// reads if `writable`. Writable tensors that overlap others must be kept from running
    /// together; the optimizer's step sees to that for the tensors that it is given.
    #[doc(hidden)]
    pub unsafe fn from_raw(
        device: &'a Arc<dyn Device>,
        region: Region,
        writable: bool,
    ) -> Result<Self> {
        let Region { address, dtype, layout } = &region;
        let bytes = layout.span() * dtype.size();
        let placed = *address != 0 && address.checked_add(bytes).is_some();
        ensure!(
            bytes == 0 || placed,
            InvalidInput,
            "the tensor has no memory at address {address:#x}"
        );
        ensure!(
            bytes == 0 || address.is_multiple_of(dtype.size()),
            InvalidInput,
            "the tensor is at address {address:#x}, which is not aligned for {dtype}"
        );
        ensure!(
            !(writable && region.overlaps_itself()),
            InvalidInput,
            "the tensor has several elements in one place (strides {:?}), so it cannot be updated",
            layout.strides()
        );
        Ok(Self { region, writable, device })
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.region.layout.shape()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.region.dtype
    }

    #[doc(hidden)]
    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    #[doc(hidden)]
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    #[doc(hidden)]
    #[inline]
    pub fn device(&self) -> &'a Arc<dyn Device> {
        self.device
    }

    #[doc(hidden)]
    #[inline]
    pub fn place(&self) -> DeviceId {
        self.device.id()
    }

    /// The same tensor, read-only and for a shorter time.
    #[inline]
    pub fn share(&self) -> Tensor<'_> {
        Tensor { region: self.region.clone(), writable: false, device: self.device }
    }

    /// The same tensor, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> Tensor<'_> {
        Tensor { region: self.region.clone(), writable: self.writable, device: self.device }
    }

    /// The bytes of a row-major tensor, in ranges of at most [`PIECE`].
    #[doc(hidden)]
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let bytes = self.region.layout.len() * self.dtype().size();
        (0..bytes).step_by(PIECE).map(move |start| start..bytes.min(start + PIECE))
    }

    /// Copies bytes of a row-major tensor to the host, starting `offset` bytes in.
    #[doc(hidden)]
    pub fn download(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let address = self.dense_bytes(offset, target.len())?;
        // SAFETY: the bytes lie within this tensor.
        unsafe { self.device.download(address, target) }
    }

    /// Overwrites bytes of a writable, row-major tensor, starting `offset` bytes in.
    #[doc(hidden)]
    pub fn upload(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        ensure!(self.writable, InvalidInput, "the tensor is read-only");
        let address = self.dense_bytes(offset, source.len())?;
        // SAFETY: the bytes lie within this tensor, which is writable and borrowed exclusively.
        unsafe { self.device.upload(address, source) }
    }

    fn dense_bytes(&self, offset: usize, len: usize) -> Result<usize> {
        ensure!(self.region.layout.is_dense(), Unsupported, "the tensor is not row-major");
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.region.bytes().len()));
        Ok(self.region.address + offset)
    }
}

/// An owned, row-major tensor on any device.
#[derive(Debug)]
pub struct Buffer {
    region: Region,
    device: Arc<dyn Device>,
}

impl Buffer {
    /// A tensor of zeros.
    pub fn zeros(device: &Arc<dyn Device>, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let layout = Layout::dense(shape)?;
        let address = device.allocate(allocated_bytes(dtype, &layout))?;
        Ok(Self { region: Region { address, dtype, layout }, device: Arc::clone(device) })
    }

    /// Hands the buffer to another device, copying it through the host if that has other memory.
    pub fn move_to(&mut self, device: &Arc<dyn Device>) -> Result<()> {
        if Arc::ptr_eq(&self.device, device) {
            return Ok(());
        }
        if self.device.id() == device.id() {
            // The same memory on another stream: later copies must wait for that stream's work.
            self.device = Arc::clone(device);
            return Ok(());
        }
        *self = Self::copy_of(&self.tensor(), device)?;
        Ok(())
    }

    /// A copy of a row-major tensor of any device, made through the host.
    pub fn copy_of(source: &Tensor<'_>, device: &Arc<dyn Device>) -> Result<Self> {
        let mut copy = Self::zeros(device, source.dtype(), source.shape())?;
        let mut buffer = vec![0; PIECE];
        for piece in source.pieces() {
            let buffer = &mut buffer[..piece.len()];
            source.download(piece.start, buffer)?;
            copy.tensor_mut().upload(piece.start, buffer)?;
        }
        Ok(copy)
    }

    /// Lends the buffer for reading.
    #[inline]
    pub fn tensor(&self) -> Tensor<'_> {
        Tensor { region: self.region.clone(), writable: false, device: &self.device }
    }

    /// Lends the buffer for writing.
    #[inline]
    pub fn tensor_mut(&mut self) -> Tensor<'_> {
        Tensor { region: self.region.clone(), writable: true, device: &self.device }
    }

    /// The elements, if they are of this type and on the CPU.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        let Region { address, dtype, layout } = &self.region;
        (*dtype == T::DTYPE && self.device.id() == DeviceId::Cpu).then(|| {
            let first = std::ptr::with_exposed_provenance(*address);
            // SAFETY: the buffer owns that many initialised, aligned elements in host memory.
            unsafe { std::slice::from_raw_parts(first, layout.len()) }
        })
    }
}

/// Never zero, which allocators refuse.
fn allocated_bytes(dtype: Dtype, layout: &Layout) -> usize {
    layout.len().max(1) * dtype.size()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Region { address, dtype, layout } = &self.region;
        // SAFETY: `zeros` allocated exactly this, and no tensor borrows it any more.
        unsafe { self.device.free(*address, allocated_bytes(*dtype, layout)) }
    }
}
