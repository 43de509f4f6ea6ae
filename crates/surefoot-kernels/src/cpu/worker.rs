//! One thread's part in a sweep: cuts chunks into pieces, and takes each through the kernel.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;

use super::access::Mixed;
use super::pointer;
use super::route::{Route, Routes};
use super::stage::{Aligned, GRAIN, Stage, TILE};
use super::tile::{PREFETCH_BYTES, Tile};
use crate::device::{Binding, Narrowing, SweepJob};
use crate::fields::Role;
use crate::formula::{Kernel, MAX_OPERANDS, MAX_SUMS};
use crate::isa::Isa;
use crate::order::{CHUNK, LANES, merge_lanes};
use crate::region::Region;
use crate::vector::Real;

/// The buffers for sweeps that are computed in `T`.
pub(super) struct Worker<T> {
    kernel: Kernel,
    isa: Isa,
    stage: Stage,
    tiles: [Aligned<[T; TILE]>; MAX_OPERANDS],
    sums: [Aligned<[f64; LANES]>; MAX_SUMS],
    maxima: [f64; MAX_OPERANDS],
}

impl<T: Real> Worker<T> {
    /// Sweeps each chunk, and writes the partial results of its reductions.
    ///
    /// # Safety
    /// The jobs must be valid, and the chunks this thread's alone.
    pub unsafe fn run<'a>(
        kernel: Kernel,
        isa: Isa,
        chunks: impl Iterator<Item = (&'a SweepJob, Range<usize>)>,
    ) {
        let mut worker = Self {
            kernel,
            isa,
            stage: Stage::new(isa),
            tiles: [Aligned([T::default(); TILE]); MAX_OPERANDS],
            sums: [Aligned([0.0; LANES]); MAX_SUMS],
            maxima: [0.0; MAX_OPERANDS],
        };
        for (job, positions) in chunks {
            let body_end = positions.end - positions.len() % GRAIN;
            let routes = Routes::new(kernel, isa, job, false);
            // SAFETY: as for this function. The pieces lie in the chunk.
            unsafe {
                for start in (positions.start..body_end).step_by(routes.piece) {
                    worker.sweep(job, &routes, start..body_end.min(start + routes.piece));
                }
                if body_end < positions.end {
                    let routes = Routes::new(kernel, isa, job, true);
                    worker.sweep(job, &routes, body_end..positions.end);
                }
                worker.conclude(job, positions);
            }
        }
    }

    /// Writes a chunk's partial results, and starts the reductions anew.
    unsafe fn conclude(&mut self, job: &SweepJob, chunk: Range<usize>) {
        let (mut sums, mut maxima) = (self.sums.iter_mut(), self.maxima.iter_mut());
        for (role, _, partials) in job.reductions() {
            let partial = if role == Role::Max {
                std::mem::take(maxima.next().expect("a maximum for each operand"))
            } else {
                let lanes = &mut sums.next().expect("too many sums").0[..chunk.len().min(LANES)];
                let sum = merge_lanes(lanes);
                lanes.fill(0.0);
                sum
            };
            // SAFETY: this is the chunk's own partial result.
            unsafe { *pointer::<f64>(partials).add(chunk.start / CHUNK) = partial };
        }
    }

    /// Sweeps whole grains, or a last part of one.
    unsafe fn sweep(&mut self, job: &SweepJob, routes: &Routes<'_>, piece: Range<usize>) {
        let len = self.stage.turn_to(piece.clone());
        if routes.is_random {
            self.stage.number(job.numbering.as_deref());
        }

        // Padding must not reach the sums: the lanes that it falls on are put back afterwards.
        let first_lane = piece.start % LANES;
        let padding = first_lane + piece.len()..first_lane + len;
        let before = (!padding.is_empty()).then(|| {
            self.sums
                .each_ref()
                .map(|sum| *sum.0[first_lane..].first_chunk::<GRAIN>().expect("a whole grain"))
        });

        let each = &routes.each[..job.operands.len()];
        // SAFETY: the job's regions have these elements, and the tile is made for this kernel.
        unsafe {
            let mut tile = self.load(job, each, piece.start, len);
            if routes.stages_salts {
                tile.operands[each.len()] = self.tiles[each.len()].0.as_mut_ptr().cast();
            }
            self.apply(job, &tile, routes.narrow);
            let salts = routes.stages_salts.then(|| &self.tiles[each.len()].0[..]);
            for (route, buffer) in each.iter().zip(&self.tiles) {
                if let Route::Staged { region, narrowing, role, .. } = *route
                    && role.writes()
                {
                    self.stage.store(
                        region,
                        narrowing,
                        &buffer.0,
                        salts.filter(|_| role.is_salted()),
                    );
                }
            }
        }
        for (sum, before) in self.sums.iter_mut().zip(before.iter().flatten()) {
            sum.0[padding.clone()].copy_from_slice(&before[piece.len()..]);
        }
    }

    /// Fills the buffers for the piece that the stage has turned to, and says where everything is.
    unsafe fn load<'a>(
        &mut self,
        job: &'a SweepJob,
        routes: &[Route<'_>],
        start: usize,
        len: usize,
    ) -> Tile<'a> {
        let mut tile = Tile {
            coefficients: &job.coefficients,
            scale: job.scale,
            operands: [ptr::null_mut(); MAX_OPERANDS],
            upcoming: [ptr::null(); MAX_OPERANDS],
            // SAFETY: the job's flag is aligned, and all threads set it in this way alone.
            nonfinite: job.nonfinite.map(|flag| unsafe { AtomicU32::from_ptr(pointer(flag)) }),
            len,
        };
        let first = |region: &Region| region.address + start * region.dtype.size();
        let (mut sums, mut maxima) = (self.sums.iter_mut(), self.maxima.iter_mut());
        for (index, (route, Aligned(buffer))) in routes.iter().zip(&mut self.tiles).enumerate() {
            // SAFETY: the regions have the piece's elements.
            unsafe {
                match *route {
                    Route::Noise(key) => self.stage.noise(key, buffer),
                    Route::Repeated(region) if start.is_multiple_of(CHUNK) => {
                        self.stage.load(region, &Narrowing::Nearest, buffer);
                    }
                    Route::Staged { region, narrowing, role, .. } if role.reads() => {
                        self.stage.load(region, narrowing, buffer);
                    }
                    _ => {}
                }
            }
            tile.operands[index] = match route {
                Route::Absent => continue,
                Route::Max => ptr::from_mut(maxima.next().expect("a maximum for each")).cast(),
                Route::Sum => {
                    sums.next().expect("too many sums").0[start % LANES..].as_mut_ptr().cast()
                }
                Route::Direct(region) => pointer(first(region)),
                _ => buffer.as_mut_ptr().cast(),
            };
            tile.upcoming[index] = match route {
                Route::Direct(region) | Route::Staged { region, is_dense: true, .. } => {
                    pointer(first(region) + PREFETCH_BYTES)
                }
                // Something that is in the cache already.
                _ => tile.operands[index],
            };
        }
        tile
    }

    /// The tile's pointers must be as [`Tile`] describes, but for the `narrow` operands.
    unsafe fn apply(&self, job: &SweepJob, tile: &Tile<'_>, narrow: u32) {
        let Some(run_mixed) = self.kernel.run_mixed.filter(|_| narrow != 0) else {
            // SAFETY: as for this function.
            return unsafe { (self.kernel.run)(self.isa, tile) };
        };
        let mut mixed = Mixed { narrow, draws: Default::default(), is_salted: job.is_salted };
        for ((_, binding), draws) in job.operands.iter().zip(&mut mixed.draws) {
            if let Binding::Memory(_, Narrowing::Stochastic(key)) = binding {
                *draws = self.stage.draws(*key);
            }
        }
        // SAFETY: as for this function.
        unsafe { run_mixed(self.isa, tile, &mixed) }
    }
}
