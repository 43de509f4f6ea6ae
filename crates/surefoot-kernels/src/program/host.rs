//! The CPU's linear algebra, as tasks that share the runner's workspaces.

use std::sync::Mutex;

use smallvec::SmallVec;

use super::workspaces::{Decomposition, Workspaces};
use super::{Op, Program, View};
use crate::device::Jobs;
use crate::dtype::Dtype;
use crate::settings::num_threads;
use crate::{Result, pool};

/// Takes the address of each view, and one or more workspaces that each fit any of its decompositions.
/// An error interrupts the step, so it must not be an expected outcome.
type Task = Box<dyn Fn(&[usize], &mut [Workspaces]) -> Result<()> + Send + Sync>;

pub(super) struct HostJob {
    /// They are row-major.
    views: Vec<View>,
    dtype: Dtype,
    decompositions: Vec<Decomposition>,
    task: Task,
}

impl HostJob {
    pub fn elements(&self) -> usize {
        self.views.iter().map(View::len).sum()
    }
}

impl Program {
    /// Each view comes with whether it is written.
    pub(super) fn push_host(
        &mut self,
        views: &[(&View, bool)],
        dtype: Dtype,
        decompositions: Vec<Decomposition>,
        task: Task,
    ) {
        self.check_access(views);
        assert!(
            !self.is_on_gpu && views.iter().all(|(view, _)| view.is_dense() && !view.is_empty())
        );
        let views = views.iter().map(|&(view, _)| view.clone()).collect();
        self.ops.push(Op::Host(HostJob { views, dtype, decompositions, task }));
    }
}

/// Makes the first few workspaces fit jobs that run together, and counts them.
///
/// There is one for each thread, unless that would take more memory than giving each decomposition
/// its own. The other threads then help within the decompositions.
pub(super) fn reserve(jobs: &Jobs<'_, HostJob>, workspaces: &mut Vec<Workspaces>) -> Result<usize> {
    let sizes = jobs.calls().flat_map(|(job, _)| &job.decompositions).map(|it| it.elements());
    let worth = sizes.clone().max().map_or(usize::MAX, |most| sizes.sum::<usize>().div_ceil(most));
    let count = worth.min(num_threads());
    workspaces.resize_with(workspaces.len().max(count), Workspaces::default);
    for own in &mut workspaces[..count] {
        for (job, _) in jobs.iter() {
            job.decompositions.iter().try_for_each(|&one| own.reserve(job.dtype, one))?;
        }
    }
    Ok(count)
}

/// Runs independent calls in parallel.
///
/// # Safety
/// The views must be valid on the host, and the written ones overlap no other.
pub(super) unsafe fn run(jobs: &Jobs<'_, HostJob>, workspaces: &mut [Workspaces]) -> Result<()> {
    let share =
        (workspaces.len() / jobs.iter().map(|(_, calls)| calls.len()).sum::<usize>()).max(1);
    let shares = workspaces.chunks_exact_mut(share);
    let threads = jobs.calls().take(shares.len()).count();
    let (shares, outcome) = (Mutex::new(shares), Mutex::new(Ok(())));
    let work = || {
        pool::share(threads, jobs.calls(), |calls| {
            let own = pool::lock(&shares).next().expect("a share for each thread");
            for (job, call) in calls {
                let addresses = job.views.iter().map(|view| view.address(call));
                if let Err(error) = (job.task)(&SmallVec::<[_; 8]>::from_iter(addresses), own) {
                    *pool::lock(&outcome) = Err(error);
                }
            }
        });
    };
    // A lone decomposition has no loops that nest.
    let is_lone = threads == 1 && jobs.iter().all(|(job, _)| job.decompositions.len() == 1);
    if is_lone {
        work()
    } else {
        pool::nest(work)
    }
    pool::lock(&outcome).clone()
}
