//! The one loop under all element-wise work: many tensors as one list of chunks, shared by threads.

use std::ops::Range;

use super::stage::{Aligned, GRAIN, Stage, TILE};
use super::tile::{PREFETCH_BYTES, Tile};
use super::{TASK_ELEMENTS, pointer};
use crate::device::{Binding, SweepJob};
use crate::dtype::Dtype;
use crate::fields::Role;
use crate::formula::{Kernel, MAX_OPERANDS, MAX_SUMS};
use crate::isa::Isa;
use crate::order::{CHUNK, ChunkList, LANES, merge_lanes};
use crate::vector::Real;
use crate::{Result, pool, settings};

/// Tasks per thread. More let the threads finish closer together; fewer keep the streams long.
const TASKS_PER_THREAD: usize = 64;

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(kernel: Kernel, jobs: &[&SweepJob]) -> Result<()> {
    let isa = settings::isa();
    let chunks = ChunkList::new(jobs.iter().map(|job| job.len).collect());
    let elements: usize = jobs.iter().map(|job| job.len).sum();
    let tasks = (elements / TASK_ELEMENTS).clamp(1, settings::num_threads() * TASKS_PER_THREAD);
    let per_task = chunks.total().div_ceil(tasks).max(1);
    pool::for_each((0..chunks.total()).step_by(per_task), |first| {
        let work = (first..chunks.total().min(first + per_task)).map(|chunk| {
            let (job, positions) = chunks.locate(chunk);
            (jobs[job], positions)
        });
        // SAFETY: chunks are disjoint, and so are the written regions of the jobs.
        unsafe {
            match kernel.precision {
                Dtype::F64 => Worker::<f64>::new(kernel, isa).run(work),
                _ => Worker::<f32>::new(kernel, isa).run(work),
            }
        }
    });
    for job in jobs {
        for (role, binding, partials) in job.reductions() {
            if let Binding::Memory(result, _) = binding {
                // SAFETY: the job has a partial result for each chunk, and one `f64` for the total.
                unsafe {
                    let partials =
                        std::slice::from_raw_parts_mut(pointer(partials), job.len.div_ceil(CHUNK));
                    *pointer(result.address) = merge_chunks(role, partials);
                }
            }
        }
    }
    Ok(())
}

fn merge_chunks(role: Role, partials: &mut [f64]) -> f64 {
    if role == Role::Max {
        return partials.iter().copied().fold(0.0, f64::max);
    }
    let (lanes, rest) = partials.split_at_mut(partials.len().min(LANES));
    rest.iter().enumerate().for_each(|(chunk, partial)| lanes[chunk % LANES] += partial);
    merge_lanes(lanes)
}

/// One thread's buffers, for sweeps computed in `T`.
struct Worker<T> {
    kernel: Kernel,
    isa: Isa,
    stage: Stage,
    tiles: [Aligned<[T; TILE]>; MAX_OPERANDS],
    sums: [Aligned<[f64; LANES]>; MAX_SUMS],
    maxima: [f64; MAX_OPERANDS],
}

impl<T: Real> Worker<T> {
    fn new(kernel: Kernel, isa: Isa) -> Self {
        let tiles = [Aligned([T::default(); TILE]); MAX_OPERANDS];
        Self {
            kernel,
            isa,
            stage: Stage::new(isa),
            tiles,
            sums: [Aligned([0.0; LANES]); MAX_SUMS],
            maxima: [0.0; MAX_OPERANDS],
        }
    }

    /// Sweeps each chunk, and writes the partial results of its reductions.
    unsafe fn run<'a>(&mut self, chunks: impl Iterator<Item = (&'a SweepJob, Range<usize>)>) {
        for (job, positions) in chunks {
            self.maxima = [0.0; MAX_OPERANDS];
            let body_end = positions.end - positions.len() % GRAIN;
            // Dense operands of the kernel's own type need no tiles, so one call takes them all.
            let direct = job.operands.iter().all(|(role, binding)| match binding {
                Binding::Memory(region, _) => {
                    role.reduces() || (region.dtype == T::DTYPE && region.layout.strides() == [1])
                }
                Binding::Absent => true,
                Binding::Noise(_) => false,
            });
            let step = if direct { positions.len() } else { TILE };
            let body = (positions.start..body_end)
                .step_by(step)
                .map(|start| start..body_end.min(start + step));
            for piece in body.chain(Some(body_end..positions.end).filter(|tail| !tail.is_empty())) {
                // SAFETY: the piece lies in the chunk, which is this thread's alone.
                unsafe { self.sweep(job, piece) };
            }

            let (mut sums, mut maxima) = (self.sums.iter_mut(), self.maxima.iter());
            for (role, _, partials) in job.reductions() {
                let partial = if role == Role::Max {
                    *maxima.next().expect("a maximum for each operand")
                } else {
                    let lanes =
                        &mut sums.next().expect("too many sums").0[..positions.len().min(LANES)];
                    let sum = merge_lanes(lanes);
                    lanes.fill(0.0);
                    sum
                };
                // SAFETY: this is the chunk's own partial result.
                unsafe { *pointer::<f64>(partials).add(positions.start / CHUNK) = partial };
            }
        }
    }

    /// Sweeps whole grains, or a last part of one.
    unsafe fn sweep(&mut self, job: &SweepJob, piece: Range<usize>) {
        let len = self.stage.turn_to(piece.clone());
        if job.is_random() {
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

        let mut tile = Tile {
            coefficients: &job.coefficients,
            scale: job.scale,
            operands: [std::ptr::null_mut(); MAX_OPERANDS],
            upcoming: [std::ptr::null(); MAX_OPERANDS],
            len,
        };
        let mut staged = [false; MAX_OPERANDS];
        let (mut sums, mut maxima) = (self.sums.iter_mut(), self.maxima.iter_mut());
        for (index, ((role, binding), buffer)) in
            job.operands.iter().zip(&mut self.tiles).enumerate()
        {
            tile.upcoming[index] = match binding {
                Binding::Memory(region, _) if region.layout.strides() == [1] => {
                    pointer(region.address + piece.start * region.dtype.size() + PREFETCH_BYTES)
                }
                // Something that is in the cache already.
                _ => buffer.0.as_ptr().cast(),
            };
            tile.operands[index] = match binding {
                _ if *role == Role::Max => {
                    std::ptr::from_mut(maxima.next().expect("a maximum for each operand")).cast()
                }
                _ if role.reduces() => {
                    sums.next().expect("too many sums").0[first_lane..].as_mut_ptr().cast()
                }
                Binding::Absent => continue,
                Binding::Noise(key) => {
                    self.stage.noise(*key, &mut buffer.0);
                    buffer.0.as_mut_ptr().cast()
                }
                Binding::Memory(region, narrowing) => match self.stage.in_place::<T>(region) {
                    Some(first) if region.dtype == T::DTYPE => first.cast(),
                    _ => {
                        staged[index] = true;
                        // A tile of one repeated element is still there from the chunk's first piece.
                        let is_loaded =
                            region.layout.strides() == [0] && !piece.start.is_multiple_of(CHUNK);
                        if role.reads() && !is_loaded {
                            // SAFETY: the job's regions have `job.len` elements.
                            unsafe { self.stage.load(region, narrowing, &mut buffer.0) };
                        }
                        buffer.0.as_mut_ptr().cast()
                    }
                },
            };
        }

        // SAFETY: each pointer was just made as `Tile` describes, for the kernel's precision.
        unsafe { (self.kernel.run)(self.isa, &tile) };

        for (((role, binding), buffer), staged) in job.operands.iter().zip(&self.tiles).zip(staged)
        {
            if let Binding::Memory(region, narrowing) = binding
                && staged
                && role.writes()
            {
                // SAFETY: these elements of a written region are this thread's alone.
                unsafe { self.stage.store(region, narrowing, &buffer.0) };
            }
        }
        for (sum, before) in self.sums.iter_mut().zip(before.iter().flatten()) {
            sum.0[padding.clone()].copy_from_slice(&before[piece.len()..]);
        }
    }
}
