//! How jobs reach a kernel: as one table of 64-bit words, however many jobs there are.
//!
//! ```text
//! jobs | each job's first block | where each job's record starts | the records
//! ```
//!
//! A block finds its job by binary search (`Job` in `common.cu`), and reads the record in the order
//! in which it was written.

use surefoot_kernels::dtype::Dtype;

use crate::source::Source;

/// One launch, while jobs are being added to it.
pub(crate) struct Grid {
    pub source: Source,
    blocks: usize,
    first_blocks: Vec<u64>,
    record_starts: Vec<u64>,
    records: Vec<u64>,
}

impl Grid {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            blocks: 0,
            first_blocks: Vec::new(),
            record_starts: Vec::new(),
            records: Vec::new(),
        }
    }

    /// The grid for this kernel, which is added to the list if it is not there.
    pub fn of(grids: &mut Vec<Grid>, source: Source) -> &mut Grid {
        let index = grids.iter().position(|grid| grid.source == source).unwrap_or_else(|| {
            grids.push(Grid::new(source));
            grids.len() - 1
        });
        &mut grids[index]
    }

    /// Starts the record of a job that takes this many blocks.
    pub fn job(&mut self, blocks: usize) -> &mut Self {
        self.first_blocks.push(self.blocks as u64);
        self.record_starts.push(self.records.len() as u64);
        self.blocks += blocks;
        self
    }

    /// Adds addresses or counts to the record.
    pub fn words(&mut self, words: impl IntoIterator<Item = usize>) -> &mut Self {
        self.records.extend(words.into_iter().map(|word| word as u64));
        self
    }

    /// Adds raw bits.
    pub fn bits(&mut self, bits: u64) -> &mut Self {
        self.records.push(bits);
        self
    }

    /// Adds a number, rounded here as the CPU device rounds it.
    pub fn real(&mut self, dtype: Dtype, value: f64) -> &mut Self {
        self.bits(if dtype == Dtype::F64 {
            value.to_bits()
        } else {
            (value as f32).to_bits().into()
        })
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    pub fn into_table(self) -> Vec<u64> {
        [
            &[self.first_blocks.len() as u64][..],
            &self.first_blocks,
            &self.record_starts,
            &self.records,
        ]
        .concat()
    }
}
