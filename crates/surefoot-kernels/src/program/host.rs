//! Work that runs on the host whatever the device: the occasional decomposition.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Mutex;

use smallvec::SmallVec;

use super::workspaces::{Decomposition, Workspaces};
use super::{Op, Program, View};
use crate::device::{Device, DeviceId, Jobs};
use crate::dtype::Dtype;
use crate::linalg::Workspace;
use crate::settings::num_threads;
use crate::vector::Real;
use crate::{Result, pool};

/// Takes the host address of each view, and returns how many fallbacks it took.
type Task = Box<dyn Fn(&[usize], &mut [Workspaces]) -> Result<usize> + Send + Sync>;

/// The workspaces of one host task.
pub type HostWorkspaces<'a, T> = SmallVec<[&'a mut Workspace<T>; 8]>;

pub(super) struct HostJob {
    /// Each with whether it is written. They are row-major.
    pub views: Vec<(View, bool)>,
    pub dtype: Dtype,
    pub decompositions: Vec<Decomposition>,
    pub task: Task,
}

impl Program {
    /// Runs `task` on row-major views as host slices, in parallel with the tasks of other calls. On
    /// a GPU the views are copied to the host, and the updated ones back.
    ///
    /// The task gets one or more workspaces, for [`pool::for_each_with`], that each fit any of the
    /// `decompositions`. It returns the number of times it fell back, as on a decomposition that
    /// failed. An error from it interrupts the step, so it must not be an expected outcome.
    pub fn on_host<T: Real, const R: usize, const U: usize>(
        &mut self,
        read: [&View; R],
        updated: [&View; U],
        decompositions: Vec<Decomposition>,
        task: impl Fn([&[T]; R], [&mut [T]; U], HostWorkspaces<'_, T>) -> Result<usize>
        + Send
        + Sync
        + 'static,
    ) {
        let views = read.map(|view| (view, false)).into_iter().chain(updated.map(|it| (it, true)));
        let views: Vec<_> = views.collect();
        assert!(views.iter().all(|(view, _)| view.dtype() == T::DTYPE));
        let (read, updated) = (read.map(View::len), updated.map(View::len));
        let task = move |addresses: &[usize], workspaces: &mut [Workspaces]| {
            let first = |index: usize| std::ptr::with_exposed_provenance_mut::<T>(addresses[index]);
            // SAFETY: `HostJob::run` passes each view's elements in host memory, and `push_host`
            // has shown that the updated ones are writable and overlap nothing.
            unsafe {
                task(
                    std::array::from_fn(|index| from_raw_parts(first(index), read[index])),
                    std::array::from_fn(|index| {
                        from_raw_parts_mut(first(R + index), updated[index])
                    }),
                    workspaces.iter_mut().map(Workspaces::of).collect(),
                )
            }
        };
        self.push_host(&views, T::DTYPE, decompositions, Box::new(task));
    }

    pub(super) fn push_host(
        &mut self,
        views: &[(&View, bool)],
        dtype: Dtype,
        decompositions: Vec<Decomposition>,
        task: Task,
    ) {
        self.check_access(views);
        assert!(views.iter().all(|(view, _)| view.is_dense() && !view.is_empty()));
        let views = views.iter().map(|&(view, written)| (view.clone(), written)).collect();
        self.ops.push(Op::Host(HostJob { views, dtype, decompositions, task }));
    }
}

/// Makes the first few workspaces fit jobs that run together, and counts them.
///
/// There is one for each thread, unless that would take more memory than giving each decomposition
/// its own. The other threads then help within the decompositions.
pub(super) fn reserve(
    device: &dyn Device,
    jobs: &Jobs<'_, HostJob>,
    workspaces: &mut Vec<Workspaces>,
) -> Result<usize> {
    let sizes = jobs.calls().flat_map(|(job, _)| &job.decompositions).map(|it| it.elements());
    let worth = sizes.clone().max().map_or(usize::MAX, |most| sizes.sum::<usize>().div_ceil(most));
    let count = worth.min(num_threads());
    workspaces.resize_with(workspaces.len().max(count), Workspaces::default);
    for (position, own) in workspaces[..count].iter_mut().enumerate() {
        for (job, _) in jobs.iter() {
            job.decompositions.iter().try_for_each(|&one| own.reserve(job.dtype, one))?;
            if device.id() != DeviceId::Cpu && position.is_multiple_of(share(jobs, count)) {
                own.reserve_copies(job.views.iter().map(|(view, _)| words(view)).sum())?;
            }
        }
    }
    Ok(count)
}

/// How many of the workspaces a call gets. The first of them holds its copies.
fn share(jobs: &Jobs<'_, HostJob>, workspaces: usize) -> usize {
    (workspaces / jobs.iter().map(|(_, calls)| calls.len()).sum::<usize>()).max(1)
}

fn words(view: &View) -> usize {
    (view.len() * view.dtype().size()).div_ceil(size_of::<u64>())
}

/// Runs independent calls in parallel, and adds up their fallbacks.
///
/// # Safety
/// The views must be valid on `device`, and the updated ones overlap no other.
pub(super) unsafe fn run(
    device: &dyn Device,
    jobs: &Jobs<'_, HostJob>,
    workspaces: &mut [Workspaces],
) -> Result<usize> {
    let shares = workspaces.chunks_exact_mut(share(jobs, workspaces.len()));
    let threads = jobs.calls().take(shares.len()).count();
    let (shares, total) = (Mutex::new(shares), Mutex::new(Ok(0)));
    let work = || {
        pool::share(threads, jobs.calls(), |calls| {
            let own = pool::lock(&shares).next().expect("a share for each thread");
            // SAFETY: as for this function.
            let found: Result<usize> =
                calls.map(|(job, call)| unsafe { job.run(device, call, own) }).sum();
            let mut total = pool::lock(&total);
            *total = total.clone().and_then(|total: usize| Ok(total + found?));
        });
    };
    // A lone decomposition has no loops that nest.
    let is_lone = threads == 1 && jobs.iter().all(|(job, _)| job.decompositions.len() == 1);
    if is_lone {
        work()
    } else {
        pool::nest(work)
    }
    pool::lock(&total).clone()
}

impl HostJob {
    pub fn elements(&self) -> usize {
        self.views.iter().map(|(view, _)| view.len()).sum()
    }

    unsafe fn run(
        &self,
        device: &dyn Device,
        call: &[usize],
        own: &mut [Workspaces],
    ) -> Result<usize> {
        if device.id() == DeviceId::Cpu {
            let addresses = self.views.iter().map(|(view, _)| view.address(call));
            return (self.task)(&SmallVec::<[_; 4]>::from_iter(addresses), own);
        }
        let mut memory = std::mem::take(&mut own[0].copies);
        let (mut rest, mut copies) = (&mut memory[..], SmallVec::<[&mut [u8]; 4]>::new());
        for (view, _) in &self.views {
            let copy =
                bytemuck::cast_slice_mut(rest.split_off_mut(..words(view)).expect("reserved"));
            let copy = &mut copy[..view.len() * view.dtype().size()];
            // SAFETY: the view is dense and valid on the device.
            unsafe { device.download(view.address(call), copy) }?;
            copies.push(copy);
        }
        let addresses = copies.iter_mut().map(|copy| copy.as_mut_ptr().expose_provenance());
        let fallbacks = (self.task)(&SmallVec::<[_; 4]>::from_iter(addresses), own)?;
        for ((view, _), copy) in self.views.iter().zip(copies).filter(|((_, written), _)| *written)
        {
            // SAFETY: the view is dense, valid on the device and writable.
            unsafe { device.upload(view.address(call), copy) }?;
        }
        own[0].copies = memory;
        Ok(fallbacks)
    }
}
