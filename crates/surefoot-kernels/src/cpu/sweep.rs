//! The one loop under all element-wise work: many tensors as one list of chunks, shared by threads.

use super::worker::Worker;
use super::{TASK_ELEMENTS, pointer};
use crate::binned::{BinnedSum, StoredSum};
use crate::device::{Jobs, SumPlace, SweepJob};
use crate::dtype::Dtype;
use crate::kernel::Kernel;
use crate::{pool, settings};

/// Tasks per thread. More let the threads finish closer together; fewer keep the streams long.
const TASKS_PER_THREAD: usize = 64;

/// # Safety
/// As for [`Device::prepare`](crate::device::Device::prepare).
pub(super) unsafe fn run(kernel: Kernel, jobs: &Jobs<'_, SweepJob>) {
    let elements: usize = jobs.iter().map(|(job, calls)| job.len * calls.len()).sum();
    let chunks: usize = jobs.iter().map(|(job, calls)| job.chunks() * calls.len()).sum();
    let count = (elements / TASK_ELEMENTS).clamp(1, settings::num_threads() * TASKS_PER_THREAD);
    let per_task = chunks.div_ceil(count).max(1);
    let tasks = (0..chunks).step_by(per_task).map(|first| first..chunks.min(first + per_task));
    let (isa, is_double) = (settings::isa(), kernel.precision == Dtype::F64);
    let work = if is_double { Worker::<f64>::run } else { Worker::<f32>::run };
    // SAFETY: chunks are disjoint, and so are the written views of the calls.
    pool::share(count, tasks, |own| unsafe { work(isa, jobs, own) });

    for (job, calls) in jobs.iter().filter(|(job, _)| job.partials.is_some()) {
        for SumPlace { terms, partials, result } in calls.flat_map(|call| job.sums(call)) {
            // SAFETY: the call has a part for each chunk, and room for the result.
            unsafe {
                let parts =
                    std::slice::from_raw_parts(pointer::<StoredSum>(partials), job.chunks());
                let parts = parts.iter().map(|part| BinnedSum::load(terms, part));
                *pointer(result) = parts.fold(BinnedSum::new(terms), BinnedSum::merged).store();
            }
        }
    }
}
