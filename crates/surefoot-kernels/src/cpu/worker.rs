//! One thread's part in a sweep: cuts chunks into pieces, and takes each through the kernel.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;

use super::pointer;
use super::route::{Route, Routes};
use super::stage::Stage;
use crate::binned::{BinnedSum, StoredSum, Terms};
use crate::device::{Jobs, SweepJob};
use crate::formula::{MAX_OPERANDS, MAX_SUMS};
use crate::isa::{Aligned, Isa};
use crate::kernel::access::Mixed;
use crate::kernel::tile::{PREFETCH_BYTES, Tile};
use crate::kernel::{GRAIN, TILE};
use crate::order::CHUNK;
use crate::vector::Real;

/// The buffers for sweeps that are computed in `T`.
pub(super) struct Worker<T> {
    isa: Isa,
    stage: Stage,
    tiles: [Aligned<[T; TILE]>; MAX_OPERANDS],
    /// Those of the current chunk.
    sums: [BinnedSum; MAX_SUMS],
}

impl<T: Real> Worker<T> {
    /// Sweeps ranges of chunks, which are numbered through all calls and come in ascending order.
    ///
    /// # Safety
    /// The jobs must be valid, and the chunks this thread's alone.
    pub unsafe fn run(
        isa: Isa,
        jobs: &Jobs<'_, SweepJob>,
        tasks: &mut dyn Iterator<Item = Range<usize>>,
    ) {
        let mut worker = Self {
            isa,
            stage: Stage::new(isa),
            tiles: [Aligned([T::default(); TILE]); MAX_OPERANDS],
            sums: [BinnedSum::new(Terms::Values); MAX_SUMS],
        };
        let (mut own, mut end) = (tasks.flatten().peekable(), 0);
        for (job, calls) in jobs.iter() {
            let (first, chunks) = (end, job.chunks());
            end += chunks * calls.len();
            let mut routes = None;
            while let Some(number) = own.next_if(|&number| number < end) {
                let routes = routes.get_or_insert_with(|| Routes::new(isa, job, false));
                let call = calls.clone().nth((number - first) / chunks).expect("it is counted");
                // SAFETY: as for this function.
                unsafe { worker.sweep_chunk(job, routes, call, (number - first) % chunks) };
            }
        }
    }

    unsafe fn sweep_chunk(
        &mut self,
        job: &SweepJob,
        routes: &Routes<'_>,
        call: &[usize],
        chunk: usize,
    ) {
        let (start, end) = (chunk * CHUNK, job.len.min((chunk + 1) * CHUNK));
        let body_end = end - (end - start) % GRAIN;
        for (sum, place) in self.sums.iter_mut().zip(job.sums(call)) {
            *sum = BinnedSum::new(place.terms);
        }
        // SAFETY: the pieces lie in the chunk, and each sum has room for this chunk's part.
        unsafe {
            for start in (start..body_end).step_by(routes.piece) {
                self.sweep_piece(job, routes, call, start..body_end.min(start + routes.piece));
            }
            if body_end < end {
                self.sweep_piece(job, &Routes::new(self.isa, job, true), call, body_end..end);
            }
            for (sum, place) in self.sums.iter().zip(job.sums(call)) {
                *pointer::<StoredSum>(place.partials).add(chunk) = sum.store();
            }
        }
    }

    /// Sweeps whole grains, or a last part of one.
    unsafe fn sweep_piece(
        &mut self,
        job: &SweepJob,
        routes: &Routes<'_>,
        call: &[usize],
        piece: Range<usize>,
    ) {
        let len = self.stage.turn_to(piece.clone());
        if routes.is_random {
            self.stage.number(job.numbering.as_ref());
        }
        let each = &routes.each[..job.operands.len()];
        // SAFETY: the call's views have these elements, and the tile is made for this kernel.
        unsafe {
            let mut tile = self.load(job, each, call, piece.start, len);
            if routes.stages_salts {
                tile.operands[each.len()] = self.tiles[each.len()].0.as_mut_ptr().cast();
            }
            self.apply(job, routes, &tile);
        }
        let (tiles, [Aligned(salts), ..]) = self.tiles.split_at_mut(each.len()) else {
            unreachable!("there is a tile for the salts")
        };
        let mut sums = self.sums.iter_mut();
        for (route, Aligned(tile)) in each.iter().zip(tiles) {
            match *route {
                Route::Staged(array, role) if role.writes() => {
                    let salts = (routes.stages_salts && role.is_salted()).then_some(&salts[..]);
                    // SAFETY: the array has these elements, and they are this thread's.
                    unsafe { self.stage.store(array, call, tile, salts) };
                }
                Route::Sum => {
                    tile[piece.len()..len].fill(T::default());
                    sums.next().expect("the sums were counted").add(self.isa, &mut tile[..len]);
                }
                _ => {}
            }
        }
    }

    /// Fills the buffers for the piece that the stage has turned to, and says where everything is.
    unsafe fn load<'a>(
        &mut self,
        job: &'a SweepJob,
        routes: &[Route<'_>],
        call: &[usize],
        start: usize,
        len: usize,
    ) -> Tile<'a> {
        let flag = job.nonfinite.as_ref().map(|flag| pointer(flag.address(call)));
        let mut tile = Tile {
            coefficients: &job.coefficients,
            scale: job.scale,
            operands: [ptr::null_mut(); MAX_OPERANDS],
            upcoming: [ptr::null(); MAX_OPERANDS],
            // SAFETY: the flag is aligned, and all threads set it in this way alone.
            nonfinite: flag.map(|flag| unsafe { AtomicU32::from_ptr(flag) }),
            len,
        };
        for (index, (route, Aligned(buffer))) in routes.iter().zip(&mut self.tiles).enumerate() {
            // SAFETY: the arrays have the piece's elements.
            unsafe {
                match *route {
                    Route::Absent => continue,
                    Route::Noise(key) => self.stage.noise(key, buffer),
                    Route::Repeated(array) if start.is_multiple_of(CHUNK) => {
                        self.stage.load(array, call, buffer);
                    }
                    Route::Staged(array, role) if role.reads() => {
                        self.stage.load(array, call, buffer)
                    }
                    _ => {}
                }
            }
            // With nothing to prefetch, this is in the cache already.
            let buffer = buffer.as_mut_ptr().cast();
            (tile.operands[index], tile.upcoming[index]) = (buffer, buffer);
            if let Route::Direct(array) | Route::Staged(array, _) = route
                && array.view.layout().strides() == [1]
            {
                let first = array.view.address(call) + start * array.view.dtype().size();
                tile.upcoming[index] = pointer(first + PREFETCH_BYTES);
                if let Route::Direct(_) = route {
                    tile.operands[index] = pointer(first);
                }
            }
        }
        tile
    }

    /// The tile's pointers must be as [`Tile`] describes, but for the encoded operands.
    unsafe fn apply(&self, job: &SweepJob, routes: &Routes<'_>, tile: &Tile<'_>) {
        let Some(run_mixed) = job.kernel.run_mixed.filter(|_| routes.encoded != 0) else {
            // SAFETY: as for this function.
            return unsafe { (job.kernel.run)(self.isa, tile) };
        };
        let mut mixed =
            Mixed { encoded: routes.encoded, draws: Default::default(), is_salted: job.is_salted };
        for (route, draws) in routes.each.iter().zip(&mut mixed.draws) {
            if let Route::Direct(array) = route
                && array.codec.is_random()
            {
                *draws = self.stage.draws(array.key);
            }
        }
        // SAFETY: as for this function.
        unsafe { run_mixed(self.isa, tile, &mixed) }
    }
}
