//! A GPU stream, with its compiled kernels and the memory for their arguments.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use surefoot_kernels::pool::lock;
use surefoot_kernels::{Result, error};

use crate::launch::Grid;
use crate::native::{Allocation, Decomposition, Function, Gemm, Gpu, Trsm};
use crate::source::Source;

/// One thing that is to be queued. A kernel is a [`Grid`] until it is [`Ready`].
pub(crate) enum Command<K = Grid> {
    Kernel(K),
    Gemm(Gemm),
    Trsm(Trsm),
    Decompose(Decomposition),
    /// Zeroes so many bytes at an address.
    Clear(usize, usize),
}

/// A launch whose kernel is compiled.
pub(crate) struct Ready {
    function: Function,
    blocks: u32,
    threads: u32,
    table: Vec<u64>,
    /// Where the table goes.
    room: Arc<Allocation>,
}

#[derive(Debug)]
pub(crate) struct Queue {
    pub ordinal: usize,
    pub gpu: Arc<Gpu>,
    pub tf32: AtomicBool,
    functions: Mutex<HashMap<Source, Function>>,
    /// Every launch's table goes to the same place, which the stream's order makes safe.
    tables: Growing,
    /// For decompositions, and for the partial sums of [`Vectors`](surefoot_kernels::device::Vectors).
    pub scratch: Growing,
    /// Keeps another thread's commands from coming between those that share this memory.
    turn: Mutex<()>,
}

/// Device memory that is replaced when it is too small. The old lives on while it is in use.
#[derive(Debug, Default)]
pub(crate) struct Growing(Mutex<Option<Arc<Allocation>>>);

impl Growing {
    pub fn reserve(&self, gpu: &Arc<Gpu>, bytes: usize) -> Result<Arc<Allocation>> {
        // No lock is held while allocating, since a framework's allocator may take one of its own.
        if let Some(known) = lock(&self.0).clone().filter(|it| it.bytes >= bytes) {
            return Ok(known);
        }
        let new = Arc::new(Allocation::new(gpu, (bytes + bytes / 4).max(1 << 16))?);
        let _old = lock(&self.0).replace(Arc::clone(&new));
        Ok(new)
    }
}

impl Queue {
    pub fn new(ordinal: usize, gpu: Gpu) -> Self {
        let (tf32, functions, tables, scratch, turn) = Default::default();
        Self { ordinal, gpu: gpu.into(), tf32, functions, tables, scratch, turn }
    }

    /// Does all that can be refused: compiles, starts libraries, and finds room for tables. Grids
    /// without blocks are dropped.
    pub fn ready(
        &self,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<Vec<Command<Ready>>> {
        let is_empty = |it: &Command| matches!(it, Command::Kernel(grid) if grid.blocks() == 0);
        let ready = |command| match command {
            Command::Kernel(grid) => self.compiled(grid).map(Command::Kernel),
            Command::Gemm(gemm) => self.gpu.with_blas(|_| Ok(Command::Gemm(gemm))),
            Command::Trsm(trsm) => self.gpu.with_blas(|_| Ok(Command::Trsm(trsm))),
            Command::Decompose(call) => self.gpu.with_solver(|_| Ok(Command::Decompose(call))),
            Command::Clear(address, bytes) => Ok(Command::Clear(address, bytes)),
        };
        commands.into_iter().filter(|it| !is_empty(it)).map(ready).collect()
    }

    fn compiled(&self, grid: Grid) -> Result<Ready> {
        let blocks = i32::try_from(grid.blocks());
        let blocks =
            blocks.map_err(|_| error!(Unsupported, "the tensors are too large for one launch"))?;
        let known = lock(&self.functions).get(&grid.source).copied();
        let function = match known {
            Some(function) => function,
            None => {
                let function = self.gpu.compile(&grid.source.text(), grid.source.entry())?;
                *lock(&self.functions).entry(grid.source.clone()).or_insert(function)
            }
        };
        let (threads, table) = (grid.source.threads(), grid.into_table());
        let room = self.tables.reserve(&self.gpu, size_of_val(&table[..]))?;
        Ok(Ready { function, blocks: blocks.cast_unsigned(), threads, table, room })
    }

    /// Queues the commands, and then does `last` before any others can come.
    ///
    /// # Safety
    /// The addresses in the commands and their tables must be valid for what is done with them.
    pub unsafe fn run(
        &self,
        commands: &[Command<Ready>],
        last: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (gpu, _turn) = (&self.gpu, lock(&self.turn));
        for command in commands {
            // SAFETY: as for this function. `compiled` made room for the table.
            unsafe {
                match command {
                    Command::Kernel(Ready { function, blocks, threads, table, room }) => {
                        gpu.upload(room.address, bytemuck::cast_slice(table))?;
                        gpu.launch(*function, *blocks, *threads, room.address)
                    }
                    Command::Gemm(gemm) => gpu.with_blas(|blas| blas.gemm(gemm)),
                    Command::Trsm(trsm) => gpu.with_blas(|blas| blas.trsm(trsm)),
                    Command::Decompose(call) => gpu.with_solver(|solver| solver.decompose(call)),
                    Command::Clear(address, bytes) => gpu.clear(*address, *bytes),
                }?;
            }
        }
        last()
    }
}
