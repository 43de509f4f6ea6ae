//! A GPU stream as a [`Device`].

use std::sync::atomic::Ordering;

use surefoot_kernels::Result;
use surefoot_kernels::device::{Batch, Device, DeviceId, Download, Launch};

use crate::queue::{Command, Queue};
use crate::{inverse, linalg, margins, product, sweep};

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

    unsafe fn prepare<'a>(&'a self, batch: Batch<'a>) -> Result<Launch<'a>> {
        let kernels = |grids: Vec<_>| (grids.into_iter().map(Command::Kernel).collect(), None);
        let (commands, scratch) = match batch {
            Batch::Sweep(_, jobs) => kernels(sweep::plan(&jobs)),
            Batch::Total(jobs) => kernels(sweep::plan_totals(&jobs)),
            Batch::Margins(jobs) => kernels(margins::plan(&jobs)),
            Batch::Product(jobs) => {
                (product::plan(&jobs, self.tf32.load(Ordering::Relaxed))?, None)
            }
            Batch::Inverse(jobs) => inverse::plan(self, &jobs)?,
            Batch::Linalg(jobs) => linalg::plan(self, &jobs)?,
        };
        let commands = self.ready(commands)?;
        Ok(Box::new(move || {
            let _in_use = scratch;
            // SAFETY: every address comes from that scratch, or from the batch's views, for which the
            // caller vouches.
            unsafe { self.run(&commands, || Ok(())) }
        }))
    }
}
