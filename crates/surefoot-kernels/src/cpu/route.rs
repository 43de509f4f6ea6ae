//! How each operand of a sweep gets to the kernel: as it lies in memory, or through a tile.

use crate::codec::Codec;
use crate::device::SweepJob;
use crate::fields::Role;
use crate::formula::MAX_OPERANDS;
use crate::isa::Isa;
use crate::kernel::access::Mixed;
use crate::kernel::{GRAIN, TILE};
use crate::noise::Key;
use crate::view::{Array, Operand};

/// Shorter rows are quicker to copy into tiles than to sweep one by one.
const SHORTEST_ROW: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Route<'a> {
    Absent,
    /// The kernel writes the terms to a tile, from which they are added up.
    Sum,
    Noise(Key),
    /// A piece's elements are neighbours in memory, where the kernel reads and writes them.
    Direct(&'a Array),
    /// One element stands for a whole row, so its tile is filled once for that.
    Repeated(&'a Array),
    /// Decoded into a tile, and encoded from it.
    Staged(&'a Array, Role),
}

/// The routes of a job's operands.
pub(super) struct Routes<'a> {
    pub each: [Route<'a>; MAX_OPERANDS],
    /// A bit for each direct operand that has the kernel's fused codec.
    pub encoded: u32,
    pub sums: usize,
    pub is_random: bool,
    /// Whether the kernel must leave its salts in a tile, for an operand that is encoded afterwards.
    pub stages_salts: bool,
    /// Whether any operand goes through a tile.
    pub needs_tiles: bool,
    /// The length of the rows that no piece may cross, for the direct and repeated operands.
    pub row: usize,
}

impl<'a> Routes<'a> {
    /// The tail is the last, partial grain. It is padded, so all of it goes through tiles.
    pub fn new(isa: Isa, job: &'a SweepJob, is_tail: bool) -> Self {
        let has_fused = job.kernel.run_mixed.is_some() && !matches!(isa, Isa::Scalar(_));
        let (mut each, mut encoded) = ([Route::Absent; MAX_OPERANDS], 0);
        let (mut needs_tiles, mut stages_salts, mut row) = (false, false, job.len);
        for (index, &(role, ref operand)) in job.operands.iter().enumerate() {
            each[index] = match operand {
                Operand::Absent => Route::Absent,
                Operand::Sum(_) => Route::Sum,
                Operand::Noise(key) => Route::Noise(*key),
                Operand::Array(array) => {
                    let fused =
                        if role.writes() { Mixed::CODEC } else { Mixed::CODEC.for_reading() };
                    let is_fused = has_fused && array.codec == fused;
                    let is_plain = array.codec == Codec::Cast(job.kernel.precision);
                    let (len, stride) = array.view.layout().axes().next_back().unwrap_or((1, 0));
                    let is_long = len.is_multiple_of(GRAIN) && len >= SHORTEST_ROW;
                    // Whether its rows agree with where the operands so far have pieces end.
                    let fits = len == job.len || len == row || (row == job.len && is_long);
                    let fits = fits && job.rows_for(role).is_none();
                    match stride {
                        1 if fits && !is_tail && (is_fused || is_plain) => {
                            encoded |= u32::from(is_fused) << index;
                            row = row.min(len);
                            Route::Direct(array)
                        }
                        0 if fits && array.second.is_none() && !role.writes() => {
                            row = row.min(len);
                            Route::Repeated(array)
                        }
                        _ => {
                            stages_salts |=
                                job.is_salted && role.is_salted() && array.codec.is_random();
                            Route::Staged(array, role)
                        }
                    }
                }
            };
            needs_tiles |= !matches!(each[index], Route::Absent | Route::Direct(_));
        }
        let sums = each.iter().filter(|route| matches!(route, Route::Sum)).count();
        Self { each, encoded, sums, is_random: job.is_random(), stages_salts, needs_tiles, row }
    }

    /// Where a piece that starts here must end at the latest.
    pub fn end_of_piece(&self, start: usize) -> usize {
        let end_of_row = (start + 1).next_multiple_of(self.row);
        match (self.is_random, self.needs_tiles) {
            // Random draws are made for whole tiles.
            (true, _) => end_of_row.min((start + 1).next_multiple_of(TILE)),
            (false, true) => end_of_row.min(start + TILE),
            (false, false) => end_of_row,
        }
    }
}
