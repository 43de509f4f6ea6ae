//! The one loop under all element-wise work: many tensors as one list of chunks, shared by threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::worker::Worker;
use super::{TASK_ELEMENTS, pointer};
use crate::device::{Binding, SweepJob};
use crate::dtype::Dtype;
use crate::fields::Role;
use crate::formula::Kernel;
use crate::order::{CHUNK, ChunkList, LANES, merge_lanes};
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
    let taken = AtomicUsize::new(0);
    let next_task = || {
        let first = taken.fetch_add(per_task, Ordering::Relaxed);
        (first < chunks.total()).then(|| first..chunks.total().min(first + per_task))
    };
    // One worker for each thread, since its buffers take a while to clear.
    pool::for_each(0..tasks.min(settings::num_threads()), |_| {
        let work = std::iter::from_fn(next_task).flatten().map(|chunk| {
            let (job, positions) = chunks.locate(chunk);
            (jobs[job], positions)
        });
        // SAFETY: chunks are disjoint, and so are the written regions of the jobs.
        unsafe {
            match kernel.precision {
                Dtype::F64 => Worker::<f64>::run(kernel, isa, work),
                _ => Worker::<f32>::run(kernel, isa, work),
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
