//! A GPU stream, with its compiled kernels and the memory for their arguments.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use surefoot_kernels::pool::lock;
use surefoot_kernels::{Result, error};

use crate::gpu::{Function, Gpu};
use crate::launch::{Grid, Ready};
use crate::source::Source;

#[derive(Debug)]
pub(crate) struct Queue {
    pub ordinal: usize,
    pub gpu: Arc<dyn Gpu>,
    pub tf32: AtomicBool,
    functions: Mutex<HashMap<Source, Function>>,
    /// Every launch's table goes to the same place, which the stream's order makes safe.
    tables: Mutex<Growing>,
    /// For the partial sums of [`Vectors`](surefoot_kernels::device::Vectors).
    pub sums: Mutex<Growing>,
}

/// Device memory that is replaced when it is too small.
#[derive(Debug)]
pub(crate) struct Growing {
    gpu: Arc<dyn Gpu>,
    address: usize,
    bytes: usize,
}

impl Growing {
    /// The address of at least `bytes`.
    pub fn reserve(&mut self, bytes: usize) -> Result<usize> {
        if bytes > self.bytes {
            let bytes = bytes.next_power_of_two().max(1 << 16);
            *self = Self { gpu: Arc::clone(&self.gpu), address: self.gpu.allocate(bytes)?, bytes };
        }
        Ok(self.address)
    }
}

impl Drop for Growing {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: `reserve` allocated it, and its users hold the lock around this value.
            unsafe { self.gpu.free(self.address) };
        }
    }
}

impl Queue {
    pub fn new(ordinal: usize, gpu: Arc<dyn Gpu>) -> Self {
        let empty = || Mutex::new(Growing { gpu: Arc::clone(&gpu), address: 0, bytes: 0 });
        Self {
            ordinal,
            tf32: false.into(),
            functions: Mutex::default(),
            tables: empty(),
            sums: empty(),
            gpu,
        }
    }

    pub fn allow_tf32(&self, allow: bool) {
        self.tf32.store(allow, Ordering::Relaxed);
    }

    /// Compiles the kernels and finds room for their tables. Grids without blocks are dropped.
    pub fn ready(&self, grids: impl IntoIterator<Item = Grid>) -> Result<Vec<Ready>> {
        let ready = |grid: Grid| {
            let blocks = i32::try_from(grid.blocks());
            let blocks = blocks
                .map_err(|_| error!(Unsupported, "the tensors are too large for one launch"))?;
            let mut functions = lock(&self.functions);
            let function = match functions.get(&grid.source) {
                Some(function) => *function,
                None => {
                    let function = self.gpu.compile(&grid.source.text(), grid.source.entry())?;
                    *functions.entry(grid.source.clone()).or_insert(function)
                }
            };
            let (threads, table) = (grid.source.threads(), grid.into_table());
            lock(&self.tables).reserve(size_of_val(&table[..]))?;
            Ok(Ready { function, blocks: blocks.cast_unsigned(), threads, table })
        };
        grids.into_iter().filter(|grid| grid.blocks() > 0).map(ready).collect()
    }

    /// # Safety
    /// The addresses in the tables must be valid for what their kernels do.
    pub unsafe fn launch(&self, launches: &[Ready]) -> Result<()> {
        let tables = lock(&self.tables);
        for &Ready { function, blocks, threads, ref table } in launches {
            // SAFETY: `ready` made room for the table, and the caller vouches for its contents.
            unsafe {
                self.gpu.upload(tables.address, bytemuck::cast_slice(table))?;
                self.gpu.launch(function, blocks, threads, tables.address)?;
            }
        }
        Ok(())
    }
}
