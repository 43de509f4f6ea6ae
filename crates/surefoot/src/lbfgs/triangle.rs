//! Dot products between the pairs of a history, kept from one iteration to the next.

use surefoot_kernels::{Result, error};

/// `N` numbers for each two pairs `(newer, older)` with `older <= newer`, counted from the oldest.
///
/// It may lag behind its history: the newest pairs get their rows in the next pass over memory.
#[derive(Debug, Default)]
pub(super) struct Triangle<const N: usize> {
    /// How many pairs the history had dropped when this last looked.
    dropped: u64,
    rows: usize,
    entries: Vec<[f64; N]>,
}

/// The number of entries in the first `rows` rows.
pub(super) fn entries_in(rows: usize) -> usize {
    rows * (rows + 1) / 2
}

impl<const N: usize> Triangle<N> {
    /// Takes back what [`parts`](Self::parts) gave.
    pub fn from_parts((dropped, rows): (u64, usize), entries: Vec<[f64; N]>) -> Self {
        Self { dropped, rows, entries }
    }

    pub fn parts(&self) -> ((u64, usize), &[[f64; N]]) {
        ((self.dropped, self.rows), &self.entries)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn at(&self, newer: usize, older: usize) -> [f64; N] {
        self.entries[entries_in(newer) + older]
    }

    pub fn row_mut(&mut self, newer: usize) -> &mut [[f64; N]] {
        &mut self.entries[entries_in(newer)..entries_in(newer + 1)]
    }

    /// Adds the next pair's row, given its entry with each pair up to itself.
    pub fn push(&mut self, entry: impl Fn(usize) -> [f64; N]) -> Result<()> {
        let rows = self.rows + 1;
        self.entries
            .try_reserve(rows)
            .map_err(|_| error!(OutOfMemory, "cannot allocate the products of {rows} pairs"))?;
        self.entries.extend((0..rows).map(entry));
        self.rows = rows;
        Ok(())
    }

    /// Forgets the oldest pairs, until `dropped` have gone in all.
    pub fn drop_until(&mut self, dropped: u64) {
        let gone = dropped.saturating_sub(self.dropped).min(self.rows as u64) as usize;
        for row in gone..self.rows {
            let kept = entries_in(row) + gone..entries_in(row + 1);
            self.entries.copy_within(kept, entries_in(row - gone));
        }
        (self.dropped, self.rows) = (dropped, self.rows - gone);
        self.entries.truncate(entries_in(self.rows));
    }

    /// Forgets every row, so that all are computed afresh.
    pub fn clear(&mut self) {
        self.rows = 0;
        self.entries.clear();
    }
}
