//! The one loop under all element-wise work: many tensors as one list of chunks, shared by threads.

use std::ops::Range;

use super::stage::{Aligned, GRAIN, Stage, TILE};
use super::tile::Tile;
use super::{TASK_ELEMENTS, pointer};
use crate::device::{Binding, Launch, Narrowing, SweepJob};
use crate::dtype::Dtype;
use crate::fields::Role;
use crate::formula::{Kernel, MAX_OPERANDS};
use crate::isa::Isa;
use crate::order::{ChunkList, LANES, merge_lanes};
use crate::vector::Real;
use crate::{Result, error, pool, settings};

/// Tasks per thread. More let the threads finish closer together; fewer keep the streams long.
const TASKS_PER_THREAD: usize = 64;
/// The most sums in one formula.
const MAX_SUMS: usize = 3;

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn prepare<'a>(kernel: Kernel, jobs: Vec<&'a SweepJob>) -> Result<Launch<'a>> {
    let chunks = ChunkList::new(jobs.iter().map(|job| job.len).collect());
    // Each chunk gets at least one number, so that tasks can be cut from this list alone.
    let per_chunk = jobs.first().map_or(0, |job| reductions(job).count()).max(1);
    let partials = bytemuck::try_zeroed_vec::<f64>(chunks.total() * per_chunk);
    let mut partials =
        partials.map_err(|()| error!(OutOfMemory, "cannot allocate partial sums"))?;

    Ok(Box::new(move || {
        let isa = settings::isa();
        let elements: usize = jobs.iter().map(|job| job.len).sum();
        let tasks = (elements / TASK_ELEMENTS).clamp(1, settings::num_threads() * TASKS_PER_THREAD);
        let per_task = chunks.total().div_ceil(tasks).max(1);
        pool::for_each(
            partials.chunks_mut(per_task * per_chunk).enumerate(),
            |(task, partials)| {
                let work = partials.chunks_mut(per_chunk).enumerate().map(|(index, partials)| {
                    let (job, positions) = chunks.locate(task * per_task + index);
                    (jobs[job], positions, partials)
                });
                // SAFETY: chunks are disjoint, and so are the written regions of the jobs.
                unsafe {
                    match kernel.precision {
                        Dtype::F64 => Worker::<f64>::new(kernel, isa).run(work),
                        _ => Worker::<f32>::new(kernel, isa).run(work),
                    }
                }
            },
        );
        for (index, job) in jobs.iter().enumerate() {
            for (slot, (role, binding)) in reductions(job).enumerate() {
                if let Binding::Memory(result, _) = binding {
                    let partials =
                        chunks.of_tensor(index).map(|chunk| partials[chunk * per_chunk + slot]);
                    // SAFETY: a reduction's region is one writable `f64`.
                    unsafe { *pointer(result.address) = merge_chunks(*role, partials) };
                }
            }
        }
        Ok(())
    }))
}

fn reductions(job: &SweepJob) -> impl Iterator<Item = &(Role, Binding)> {
    job.operands.iter().filter(|(role, _)| role.reduces())
}

fn merge_chunks(role: Role, partials: impl ExactSizeIterator<Item = f64>) -> f64 {
    if role == Role::Max {
        return partials.fold(0.0, f64::max);
    }
    let mut lanes = smallvec::SmallVec::<[f64; 16]>::from_elem(0.0, partials.len().min(LANES));
    partials.enumerate().for_each(|(chunk, partial)| lanes[chunk % LANES] += partial);
    merge_lanes(&mut lanes)
}

/// One thread's buffers, for sweeps computed in `T`.
struct Worker<T> {
    kernel: Kernel,
    isa: Isa,
    stage: Stage,
    tiles: [Aligned<[T; TILE]>; MAX_OPERANDS],
    sums: [Aligned<[f64; LANES]>; MAX_SUMS],
}

impl<T: Real> Worker<T> {
    fn new(kernel: Kernel, isa: Isa) -> Self {
        let tiles = [Aligned([T::default(); TILE]); MAX_OPERANDS];
        Self { kernel, isa, stage: Stage::new(isa), tiles, sums: [Aligned([0.0; LANES]); MAX_SUMS] }
    }

    /// Sweeps each chunk, and leaves the results of its reductions in the slice that comes with it.
    unsafe fn run<'a>(
        &mut self,
        chunks: impl Iterator<Item = (&'a SweepJob, Range<usize>, &'a mut [f64])>,
    ) {
        for (job, positions, partials) in chunks {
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
                unsafe { self.sweep(job, piece, partials) };
            }

            let mut sums = self.sums.iter_mut();
            for ((role, _), partial) in reductions(job).zip(partials) {
                if *role != Role::Max {
                    let lanes =
                        &mut sums.next().expect("too many sums").0[..positions.len().min(LANES)];
                    *partial = merge_lanes(lanes);
                    lanes.fill(0.0);
                }
            }
        }
    }

    /// Sweeps whole grains, or a last part of one.
    unsafe fn sweep(&mut self, job: &SweepJob, piece: Range<usize>, partials: &mut [f64]) {
        let len = self.stage.turn_to(piece.clone());
        let is_random = |binding: &Binding| {
            matches!(binding, Binding::Noise(_) | Binding::Memory(_, Narrowing::Stochastic(_)))
        };
        if job.operands.iter().any(|(_, binding)| is_random(binding)) {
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
            len,
        };
        let mut staged = [false; MAX_OPERANDS];
        let (mut sums, mut partials) = (self.sums.iter_mut(), partials.iter_mut());
        for (index, ((role, binding), buffer)) in
            job.operands.iter().zip(&mut self.tiles).enumerate()
        {
            tile.operands[index] = match binding {
                _ if role.reduces() => {
                    let partial = partials.next().expect("a partial for each reduction");
                    match (role, binding) {
                        (Role::Max, _) => std::ptr::from_mut(partial).cast(),
                        _ => {
                            sums.next().expect("too many sums").0[first_lane..].as_mut_ptr().cast()
                        }
                    }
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
                        if role.reads() {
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
