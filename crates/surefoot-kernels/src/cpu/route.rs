//! How each operand of a sweep gets to the kernel: as it lies in memory, or through a tile.

use std::ops::Range;

use crate::blocks::{BLOCK, Blocks};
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
    /// The kernel adds the squares to the sums at the start of a tile.
    RoughSum,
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
    /// Whether a direct operand has a codec, which takes the kernel's mixed loop.
    pub is_mixed: bool,
    pub sums: usize,
    pub is_random: bool,
    /// Whether the kernel must leave its salts in a tile, for an operand that is encoded afterwards.
    pub stages_salts: bool,
    /// Whether any operand goes through a tile.
    pub needs_tiles: bool,
    /// The length of the rows that no piece may cross, for the direct and repeated operands.
    row: usize,
    blocks: Option<Blocks>,
}

impl<'a> Routes<'a> {
    /// A piece that ends in a partial grain is padded, so all of it goes through tiles.
    pub fn new(isa: Isa, job: &'a SweepJob, is_padded: bool) -> Self {
        let has_fused = job.kernel.run_mixed.is_some() && !matches!(isa, Isa::Scalar(_));
        let (mut each, mut is_mixed) = ([Route::Absent; MAX_OPERANDS], false);
        let (mut needs_tiles, mut stages_salts, mut row) = (false, false, job.len);
        for (index, &(role, ref operand)) in job.operands.iter().enumerate() {
            each[index] = match operand {
                Operand::Absent => Route::Absent,
                Operand::Sum(_) if role.is_rough() => Route::RoughSum,
                Operand::Sum(_) => Route::Sum,
                Operand::Noise(key) => Route::Noise(*key),
                Operand::Array(array) => {
                    let is_fused = has_fused && Mixed::fuses(role, array.codec);
                    let is_fused =
                        is_fused && array.planes().all(|it| it.layout() == array.view.layout());
                    let is_plain = array.codec == Codec::Cast(job.kernel.precision);
                    let (len, stride) = array.view.layout().axes().next_back().unwrap_or((1, 0));
                    let is_long = len.is_multiple_of(GRAIN) && len >= SHORTEST_ROW;
                    // Whether its rows agree with where the operands so far have pieces end.
                    let agrees =
                        job.blocks.is_none() && (len == row || (row == job.len && is_long));
                    let fits = (len == job.len || agrees) && job.rows_for(role).is_none();
                    match stride {
                        1 if fits && !is_padded && (is_fused || is_plain) => {
                            is_mixed |= is_fused;
                            row = row.min(len);
                            Route::Direct(array)
                        }
                        0 if fits
                            && job.blocks.is_none()
                            && array.second.is_none()
                            && !role.writes() =>
                        {
                            row = row.min(len);
                            Route::Repeated(array)
                        }
                        _ => {
                            stages_salts |=
                                job.is_salted && role.is_salted() && array.codec.takes_salt();
                            Route::Staged(array, role)
                        }
                    }
                }
            };
            needs_tiles |=
                !matches!(each[index], Route::Absent | Route::Direct(_) | Route::RoughSum);
        }
        let sums = each.iter().filter(|route| matches!(route, Route::Sum)).count();
        let (is_random, blocks) = (job.is_random(), job.blocks);
        Self { each, is_mixed, sums, is_random, stages_salts, needs_tiles, row, blocks }
    }

    /// Where the first piece of what is left of a chunk ends.
    pub fn end_of_piece(&self, Range { start, end }: Range<usize>) -> usize {
        if let Some(blocks) = self.blocks {
            // The tile must have room for the last block as if it were whole.
            let count = (TILE - BLOCK) / blocks.row.min(BLOCK) + 1;
            return end.min(blocks.start(blocks.count(start) + count));
        }
        // A partial grain is a piece of its own, which spares the others the padding.
        let end = if end - start < GRAIN { end } else { end - (end - start) % GRAIN };
        let end_of_row = end.min((start + 1).next_multiple_of(self.row));
        match (self.is_random, self.needs_tiles) {
            // Random draws are made for whole tiles.
            (true, _) => end_of_row.min((start + 1).next_multiple_of(TILE)),
            (false, true) => end_of_row.min(start + TILE),
            (false, false) => end_of_row,
        }
    }
}
