//! How each operand of a sweep gets to the kernel: as it lies in memory, or through a tile.

use crate::codec::Codec;
use crate::device::SweepJob;
use crate::fields::Role;
use crate::formula::MAX_OPERANDS;
use crate::isa::Isa;
use crate::kernel::TILE;
use crate::kernel::access::Mixed;
use crate::noise::{Key, ROW};
use crate::order::CHUNK;
use crate::view::{Array, Operand};

#[derive(Clone, Copy)]
pub(super) enum Route<'a> {
    Absent,
    /// The kernel writes the terms to a tile, from which they are added up.
    Sum,
    Noise(Key),
    /// The kernel reads and writes the memory itself.
    Direct(&'a Array),
    /// One element stands for all, so its tile is filled once for a chunk.
    Repeated(&'a Array),
    /// Decoded into a tile, and encoded from it.
    Staged(&'a Array, Role),
}

/// The routes of a job's operands.
pub(super) struct Routes<'a> {
    pub each: [Route<'a>; MAX_OPERANDS],
    /// A bit for each direct operand that has the kernel's fused codec.
    pub encoded: u32,
    pub is_random: bool,
    /// Whether the kernel must leave its salts in a tile, for an operand that is encoded afterwards.
    pub stages_salts: bool,
    /// The most elements for one call of the kernel.
    pub piece: usize,
}

impl<'a> Routes<'a> {
    /// Elements that are to be `padded` all go through tiles.
    pub fn new(isa: Isa, job: &'a SweepJob, padded: bool) -> Self {
        let has_fused = job.kernel.run_mixed.is_some() && !matches!(isa, Isa::Scalar(_));
        let (mut each, mut encoded) = ([Route::Absent; MAX_OPERANDS], 0);
        let (mut needs_tiles, mut stages_salts) = (false, false);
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
                    match array.view.layout().strides() {
                        [1] if !padded && (is_fused || is_plain) => {
                            encoded |= u32::from(is_fused) << index;
                            Route::Direct(array)
                        }
                        [0] if array.second.is_none() && !role.writes() => Route::Repeated(array),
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
        let is_random = job.is_random();
        let piece = match (needs_tiles, is_random, &job.numbering) {
            (false, false, _) => CHUNK,
            (false, true, None) => ROW,
            _ => TILE,
        };
        Self { each, encoded, is_random, stages_salts, piece }
    }
}
