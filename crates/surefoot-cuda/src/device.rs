//! A GPU stream as a [`Device`].

use std::sync::atomic::Ordering;

use surefoot_kernels::Result;
use surefoot_kernels::device::{Batch, Device, DeviceId, Download, Launch};

use crate::queue::Queue;
use crate::{inverse, margins, product, sweep};

// SAFETY: its addresses are the GPU's, and each kernel touches only its job's regions.
unsafe impl Device for Queue {
    fn id(&self) -> DeviceId {
        DeviceId::Cuda(self.ordinal)
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.gpu.allocate(bytes)
    }

    unsafe fn free(&self, address: usize, _: usize) {
        // SAFETY: the contracts are the same.
        unsafe { self.gpu.free(address) }
    }

    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.gpu.upload(address, source) }
    }

    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.gpu.download(address, target) }
    }

    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>> {
        self.gpu.prepare_download(bytes)
    }

    fn largest_inverse(&self) -> usize {
        inverse::MAX_SIDE
    }

    unsafe fn prepare<'a>(&'a self, batch: Batch<'a>) -> Result<Launch<'a>> {
        let mut gemms = Vec::new();
        let launches = self.ready(match batch {
            Batch::Sweep(_, jobs) => sweep::plan(&jobs),
            Batch::Margins(jobs) => margins::plan(&jobs),
            Batch::Product(jobs) => {
                self.gpu.prepare_gemm()?;
                let tf32 = self.tf32.load(Ordering::Relaxed);
                gemms = jobs
                    .calls()
                    .map(|(job, call)| product::gemm(job, call, tf32))
                    .collect::<Result<_>>()?;
                product::plan_mirrors(&jobs)
            }
            Batch::Inverse(jobs) => inverse::plan(&jobs),
        })?;
        // SAFETY: every address comes from the batch's views, for which the caller vouches.
        Ok(Box::new(move || unsafe {
            gemms.iter().try_for_each(|gemm| self.gpu.gemm(gemm))?;
            self.launch(&launches)
        }))
    }
}
