//! How each operand of a sweep gets to the kernel: as it lies in memory, or through a tile.

use super::stage::TILE;
use crate::device::{Binding, Narrowing, SweepJob};
use crate::dtype::Dtype;
use crate::fields::Role;
use crate::formula::{Kernel, MAX_OPERANDS};
use crate::isa::Isa;
use crate::noise::{Key, ROW};
use crate::order::CHUNK;
use crate::region::Region;

#[derive(Clone, Copy)]
pub(super) enum Route<'a> {
    Absent,
    Max,
    Sum,
    Noise(Key),
    /// The kernel reads and writes the memory itself.
    Direct(&'a Region),
    /// One element stands for all, so its tile is filled once for a chunk.
    Repeated(&'a Region),
    /// Copied to a tile and back. If it is dense, it is worth requesting ahead.
    Staged {
        region: &'a Region,
        narrowing: &'a Narrowing<Box<Region>>,
        role: Role,
        is_dense: bool,
    },
}

/// The routes of a job's operands.
pub(super) struct Routes<'a> {
    pub each: [Route<'a>; MAX_OPERANDS],
    /// A bit for each direct operand that is `bf16`.
    pub narrow: u32,
    pub is_random: bool,
    /// Whether the kernel must leave its salts in a tile, for an operand that is rounded afterwards.
    pub stages_salts: bool,
    /// The most elements for one call of the kernel.
    pub piece: usize,
}

impl<'a> Routes<'a> {
    /// Elements that are to be `padded` all go through tiles.
    pub fn new(kernel: Kernel, isa: Isa, job: &'a SweepJob, padded: bool) -> Self {
        let converts = kernel.run_mixed.is_some() && !matches!(isa, Isa::Scalar(_));
        let (mut each, mut narrow, mut needs_tiles) = ([Route::Absent; MAX_OPERANDS], 0, false);
        for (index, &(role, ref binding)) in job.operands.iter().enumerate() {
            each[index] = match binding {
                _ if role == Role::Max => Route::Max,
                _ if role.reduces() => Route::Sum,
                Binding::Absent => Route::Absent,
                Binding::Noise(key) => Route::Noise(*key),
                Binding::Memory(region, narrowing) => {
                    let is_narrow =
                        converts && region.dtype == Dtype::Bf16 && rounds_in_place(role, narrowing);
                    match region.layout.strides() {
                        [1] if !padded && (is_narrow || region.dtype == kernel.precision) => {
                            narrow |= u32::from(is_narrow) << index;
                            Route::Direct(region)
                        }
                        [0] if matches!(narrowing, Narrowing::Nearest) && !role.writes() => {
                            Route::Repeated(region)
                        }
                        strides => {
                            Route::Staged { region, narrowing, role, is_dense: strides == [1] }
                        }
                    }
                }
            };
            needs_tiles |=
                matches!(each[index], Route::Noise(_) | Route::Repeated(_) | Route::Staged { .. });
        }
        let is_random = job.is_random();
        let piece = match (needs_tiles, is_random, &job.numbering) {
            (false, false, _) => CHUNK,
            (false, true, None) => ROW,
            _ => TILE,
        };
        let is_salted = |route: &Route<'_>| match route {
            Route::Staged { narrowing: Narrowing::Stochastic(_), role, .. } => role.is_salted(),
            _ => false,
        };
        let stages_salts = job.is_salted && each.iter().any(is_salted);
        Self { each, narrow, is_random, stages_salts, piece }
    }
}

/// A kernel that converts `bf16` rounds only stochastically.
fn rounds_in_place(role: Role, narrowing: &Narrowing<Box<Region>>) -> bool {
    match narrowing {
        Narrowing::Nearest => !role.writes(),
        Narrowing::Stochastic(_) => true,
        Narrowing::Master(_) => false,
    }
}
