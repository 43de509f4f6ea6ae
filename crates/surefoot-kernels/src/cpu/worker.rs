//! One thread's part in a sweep: cuts chunks into pieces, and takes each through the kernel.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;

use super::pointer;
use super::route::{Route, Routes};
use super::stage::Stage;
use crate::binned::{BinnedSum, StoredSum, Terms, Upcoming};
use crate::codec::Codec;
use crate::device::{Jobs, SweepJob};
use crate::formula::{MAX_OPERANDS, MAX_SUMS};
use crate::isa::{Aligned, Fallback, Isa, PREFETCH_BYTES};
use crate::kernel::access::Mixed;
use crate::kernel::piece::Piece;
use crate::kernel::{GRAIN, TILE};
use crate::order::CHUNK;
use crate::vector::{MAX_WIDTH, Real};

thread_local! {
    /// Kept from sweep to sweep, since clearing them takes longer than a small sweep.
    static BUFFERS: RefCell<(Stage, [Aligned<[f64; TILE]>; MAX_OPERANDS])> =
        const { RefCell::new((Stage::new(Isa::Scalar(Fallback::new())), [Aligned([0.0; TILE]); MAX_OPERANDS])) };
}

/// One thread's sweeps that are computed in `T`.
pub(super) struct Worker<'b, T> {
    isa: Isa,
    stage: &'b mut Stage,
    tiles: &'b mut [Aligned<[T; TILE]>],
    /// Those of the current chunk.
    sums: [BinnedSum; MAX_SUMS],
    /// The call after the current one, if tensors are so short that its memory is needed next.
    next_call: Option<&'b [usize]>,
}

impl<'b, T: Real> Worker<'b, T> {
    /// Sweeps ranges of chunks, which are numbered through all calls and come in ascending order.
    ///
    /// # Safety
    /// The jobs must be valid, and the chunks this thread's alone.
    pub unsafe fn run(
        isa: Isa,
        jobs: &Jobs<'_, SweepJob>,
        tasks: &mut dyn Iterator<Item = Range<usize>>,
    ) {
        BUFFERS.with_borrow_mut(|(stage, tiles)| {
            stage.selection.isa = isa;
            // SAFETY: any bits are a valid `f32` or `f64`.
            let (_, tiles, _) = unsafe { tiles.align_to_mut() };
            let sums = [BinnedSum::new(Terms::Values); MAX_SUMS];
            // SAFETY: as for this function.
            unsafe {
                Worker::<T> { isa, stage, tiles, sums, next_call: None }.sweep_chunks(jobs, tasks)
            }
        });
    }

    /// This and the other unsafe methods have the contract of [`run`](Self::run).
    unsafe fn sweep_chunks(
        &mut self,
        jobs: &'b Jobs<'_, SweepJob>,
        tasks: &mut dyn Iterator<Item = Range<usize>>,
    ) {
        let (mut own, mut end) = (tasks.flatten().peekable(), 0);
        for (job, calls) in jobs.iter() {
            let (first, chunks) = (end, job.chunks());
            end += chunks * calls.len();
            let mut routes = None;
            while let Some(number) = own.next_if(|&number| number < end) {
                let routes = routes.get_or_insert_with(|| Routes::new(self.isa, job, false));
                let mut calls = calls.clone().skip((number - first) / chunks);
                let call = calls.next().expect("it is counted");
                self.next_call = calls.next().filter(|_| job.len <= TILE);
                // SAFETY: as for this function.
                unsafe { self.sweep_chunk(job, routes, call, (number - first) % chunks) };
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
        let (mut left, mut padded) = (job.chunk(chunk), None);
        for (sum, place) in self.sums.iter_mut().zip(job.sums(call)) {
            *sum = BinnedSum::new(place.terms);
        }
        // SAFETY: the pieces lie in the chunk, and each sum has room for this chunk's part.
        unsafe {
            while !left.is_empty() {
                let piece = left.start..routes.end_of_piece(left.clone());
                left.start = piece.end;
                let routes = match piece.len() % GRAIN {
                    0 => routes,
                    _ => padded.get_or_insert_with(|| Routes::new(self.isa, job, true)),
                };
                self.sweep_piece(job, routes, call, piece);
            }
            for (sum, place) in self.sums.iter().zip(job.sums(call)) {
                *pointer::<StoredSum>(place.partials).add(chunk) = sum.store();
            }
        }
    }

    unsafe fn sweep_piece(
        &mut self,
        job: &SweepJob,
        routes: &Routes<'_>,
        call: &[usize],
        piece: Range<usize>,
    ) {
        let len = self.stage.turn_to(piece.clone(), job.blocks);
        if routes.is_random {
            self.stage.number(job.numbering.as_ref());
        }
        let each = &routes.each[..job.operands.len()];
        let mut upcoming = [Upcoming::default(); MAX_SUMS];
        // Padding must not count, so a padded piece has a rough sum for each element.
        let lanes = if piece.len() == len { GRAIN } else { TILE };
        // SAFETY: the call's views have these elements, and the pointers are made for this kernel.
        unsafe {
            let mut pointers = self.load(job, routes, call, piece.start, len);
            pointers.sum_lanes = lanes;
            for (_, Aligned(tile)) in
                each.iter().zip(&mut *self.tiles).filter(|it| matches!(it.0, Route::RoughSum))
            {
                tile[..lanes.min(len)].fill(T::default());
            }
            if routes.stages_salts {
                pointers.operands[each.len()] = self.tiles[each.len()].0.as_mut_ptr().cast();
            }
            // Each sum takes over the prefetching of one operand, so that memory is never idle.
            let streams = each.iter().zip(&mut pointers.upcoming).zip(&*self.tiles);
            let streams = streams.filter_map(|((route, first), Aligned(buffer))| match route {
                Route::Direct(array) => Some(Upcoming {
                    first: std::mem::replace(first, buffer.as_ptr().cast()),
                    element_size: array.view.dtype().size(),
                }),
                _ => None,
            });
            upcoming[..routes.sums].iter_mut().zip(streams).for_each(|(own, stream)| *own = stream);
            self.apply(job, routes, call, &pointers);
        }
        let (tiles, [Aligned(salts), ..]) = self.tiles.split_at_mut(each.len()) else {
            unreachable!("there is a tile for the salts")
        };
        let mut sums = self.sums.iter_mut().zip(upcoming);
        for (route, Aligned(tile)) in each.iter().zip(tiles) {
            match *route {
                Route::Staged(array, role) if role.writes() => {
                    let salts = (routes.stages_salts && role.is_salted()).then_some(&salts[..]);
                    self.stage.select(job.rows_for(role), call);
                    // SAFETY: the array has these elements, and they are this thread's.
                    unsafe { self.stage.store(array, call, tile, salts) };
                }
                Route::Sum => {
                    tile[piece.len()..len].fill(T::default());
                    let (sum, upcoming) = sums.next().expect("the sums were counted");
                    sum.add(self.isa, &mut tile[..len], upcoming);
                }
                Route::RoughSum => {
                    let (sum, _) = sums.next().expect("the sums were counted");
                    let squares = tile[..lanes.min(piece.len())].iter().map(|it| it.to_double());
                    let mut terms = [T::default(); 2 * MAX_WIDTH];
                    terms[0] = T::from_double(squares.sum::<f64>().sqrt());
                    sum.add(self.isa, &mut terms, Upcoming::default());
                }
                _ => {}
            }
        }
    }

    /// Fills the buffers for the piece that the stage has turned to, and says where everything is.
    unsafe fn load<'a>(
        &mut self,
        job: &'a SweepJob,
        routes: &Routes<'_>,
        call: &[usize],
        start: usize,
        len: usize,
    ) -> Piece<'a> {
        let flag = job.nonfinite.as_ref().map(|flag| pointer(flag.address(call)));
        let mut piece = Piece {
            coefficients: &job.coefficients,
            scale: job.scale,
            operands: [ptr::null_mut(); MAX_OPERANDS],
            upcoming: [ptr::null(); MAX_OPERANDS],
            // SAFETY: the flag is aligned, and all threads set it in this way alone.
            nonfinite: flag.map(|flag| unsafe { AtomicU32::from_ptr(flag) }),
            len,
            sum_lanes: GRAIN,
        };
        let each = routes.each[..job.operands.len()].iter().zip(&mut *self.tiles);
        for (index, (route, Aligned(buffer))) in each.enumerate() {
            // SAFETY: the arrays have the piece's elements.
            unsafe {
                match *route {
                    Route::Absent => continue,
                    Route::Noise(key) => self.stage.noise(key, buffer),
                    Route::Repeated(array) => {
                        self.stage.select(None, call);
                        let row = array.view.shape().last().map_or(CHUNK, |&len| len);
                        // Otherwise the buffer still has this row's value, from the last piece.
                        if start.is_multiple_of(CHUNK) || start.is_multiple_of(row) {
                            self.stage.load(array, call, buffer);
                            let first = buffer[0];
                            buffer[len..row.next_multiple_of(GRAIN).clamp(len, TILE)].fill(first);
                        }
                    }
                    Route::Staged(array, role) if role.reads() => {
                        self.stage.select(job.rows_for(role), call);
                        self.stage.load(array, call, buffer)
                    }
                    _ => {}
                }
            }
            // With nothing to prefetch, this is in the cache already.
            let buffer = buffer.as_mut_ptr().cast();
            (piece.operands[index], piece.upcoming[index]) = (buffer, buffer);
            if let Route::Direct(array) | Route::Staged(array, _) = route
                && job.rows_for(job.operands[index].0).is_none()
                && let Some(offset) = match array.view.layout().strides() {
                    [1] => Some(start),
                    [.., 1] => {
                        array.view.layout().runs(start..start + 1).next().map(|it| it.offset)
                    }
                    _ => None,
                }
            {
                let size = array.view.dtype().size();
                let first = array.view.address(call) + offset * size;
                // The whole next tile must be on its way while this one's sums and codecs run.
                let ahead = if routes.needs_tiles { TILE * size } else { PREFETCH_BYTES };
                let next = self.next_call.map(|next| array.view.address(next));
                piece.upcoming[index] = pointer(next.unwrap_or(first + ahead));
                if let Route::Direct(_) = route {
                    piece.operands[index] = pointer(first);
                }
            }
        }
        piece
    }

    /// The piece's pointers must be as [`Piece`] describes, but for the encoded operands.
    unsafe fn apply(&self, job: &SweepJob, routes: &Routes<'_>, call: &[usize], piece: &Piece<'_>) {
        let Some(run_mixed) = job.kernel.run_mixed.filter(|_| routes.is_mixed) else {
            // SAFETY: as for this function.
            return unsafe { (job.kernel.run)(self.isa, piece) };
        };
        let (codecs, seconds, draws) = Default::default();
        let mut mixed = Mixed { codecs, seconds, draws, is_salted: job.is_salted };
        for (index, route) in routes.each[..job.operands.len()].iter().enumerate() {
            let Route::Direct(array) = route else { continue };
            mixed.codecs[index] = Some(array.codec).filter(|it| !matches!(it, Codec::Cast(_)));
            if array.codec.is_random() {
                mixed.draws[index] = self.stage.draws(array.key);
            }
            if let Some(second) = &array.second {
                // The planes have one layout.
                let offset =
                    (piece.operands[index].addr() - array.view.address(call)) / size_of::<u16>();
                mixed.seconds[index] =
                    pointer(second.address(call) + offset * second.dtype().size());
            }
        }
        // SAFETY: as for this function.
        unsafe { run_mixed(self.isa, piece, &mixed) }
    }
}
