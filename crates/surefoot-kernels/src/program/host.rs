//! Work that runs on the host whatever the device: the occasional decomposition.

use std::cmp::Reverse;
use std::sync::Mutex;

use super::station::{Decomposition, Demand, Station};
use super::{Op, Program, View};
use crate::device::{Device, DeviceId};
use crate::linalg::Workspace;
use crate::region::Region;
use crate::vector::Real;
use crate::{Result, error, pool};

/// Takes the host address of each region, and returns how many fallbacks it took.
type Task = Box<dyn FnOnce(&[usize], &mut [Station]) -> Result<usize> + Send>;

pub(super) struct HostJob {
    pub regions: Vec<Region>,
    /// The regions before this position are only read.
    first_updated: usize,
    pub demand: Demand,
    task: Mutex<Option<Task>>,
}

impl Program<'_> {
    /// Runs `task` on row-major views as host slices, in parallel with other tensors' tasks. On a
    /// GPU the views are copied to the host, and the updated ones back.
    ///
    /// The task returns the number of times it fell back, as on a decomposition that failed. An
    /// error from it interrupts the step, so it must not be an expected outcome.
    pub fn on_host<T: Real, const R: usize, const U: usize>(
        &mut self,
        read: [&View; R],
        updated: [&View; U],
        task: impl FnOnce([&[T]; R], [&mut [T]; U]) -> Result<usize> + Send + 'static,
    ) {
        self.decompose_on_host(read, updated, [], |read, updated, _| task(read, updated));
    }

    /// [`on_host`](Self::on_host) for a task that makes these decompositions. It gets one or more
    /// workspaces, for [`pool::for_each_with`]. Each has been made to fit any of them, before the
    /// first write.
    pub fn decompose_on_host<T: Real, const R: usize, const U: usize>(
        &mut self,
        read: [&View; R],
        updated: [&View; U],
        decompositions: impl IntoIterator<Item = Decomposition>,
        task: impl FnOnce([&[T]; R], [&mut [T]; U], Vec<&mut Workspace<T>>) -> Result<usize>
        + Send
        + 'static,
    ) {
        let views: Vec<_> = read
            .map(|view| (view, false))
            .into_iter()
            .chain(updated.map(|view| (view, true)))
            .collect();
        self.check_access(&views);
        assert!(
            views
                .iter()
                .all(|(view, _)| view.is_dense() && !view.is_empty() && view.dtype() == T::DTYPE)
        );
        let (read, updated) = (read.map(View::len), updated.map(View::len));
        let task = move |addresses: &[usize], stations: &mut [Station]| {
            let first = |index: usize| std::ptr::with_exposed_provenance_mut::<T>(addresses[index]);
            // SAFETY: `HostJob::run` passes each view's elements in host memory, and `check_access`
            // has shown that the updated ones are writable and overlap nothing.
            unsafe {
                task(
                    std::array::from_fn(|index| {
                        std::slice::from_raw_parts(first(index), read[index])
                    }),
                    std::array::from_fn(|index| {
                        std::slice::from_raw_parts_mut(first(R + index), updated[index])
                    }),
                    stations.iter_mut().map(Station::workspace).collect(),
                )
            }
        };
        let regions = views.iter().map(|(view, _)| view.region.clone()).collect();
        self.ops.push(Op::Host(HostJob {
            regions,
            first_updated: R,
            demand: Demand::new(T::DTYPE, decompositions),
            task: Mutex::new(Some(Box::new(task))),
        }));
    }
}

/// Runs independent jobs in parallel, and adds up their fallbacks.
///
/// # Safety
/// The regions must be valid on `device`, and the updated ones overlap no other.
pub(super) unsafe fn run_all(
    device: &dyn Device,
    mut jobs: Vec<&HostJob>,
    stations: &mut [Station],
) -> Result<usize> {
    // The largest first, so that the threads finish together.
    jobs.sort_by_key(|job| Reverse(job.regions.iter().map(|it| it.layout.len()).sum::<usize>()));
    let mut results: Vec<Result<usize>> = vec![Ok(0); jobs.len()];
    let shares = stations.chunks_exact_mut((stations.len() / jobs.len()).max(1));
    pool::nest(|| {
        pool::for_each_with(shares, jobs.iter().zip(&mut results), |stations, (job, result)| {
            // SAFETY: as for this function.
            *result = unsafe { job.run(device, stations) }
        });
    });
    results.into_iter().sum()
}

impl HostJob {
    unsafe fn run(&self, device: &dyn Device, stations: &mut [Station]) -> Result<usize> {
        let task = pool::lock(&self.task).take();
        let task = task.expect("a program runs once");
        if device.id() == DeviceId::Cpu {
            let addresses: Vec<_> = self.regions.iter().map(|region| region.address).collect();
            return task(&addresses, stations);
        }
        let mut copies = Vec::new();
        for region in &self.regions {
            let mut copy = HostCopy::zeros(region.bytes().len())?;
            // SAFETY: the region is dense and valid on the device.
            unsafe { device.download(region.address, copy.bytes()) }?;
            copies.push(copy);
        }
        let addresses: Vec<_> =
            copies.iter_mut().map(|copy| copy.words.as_mut_ptr().expose_provenance()).collect();
        let fallbacks = task(&addresses, stations)?;
        for (region, copy) in self.regions.iter().zip(&mut copies).skip(self.first_updated) {
            // SAFETY: the region is dense, valid on the device and writable.
            unsafe { device.upload(region.address, copy.bytes()) }?;
        }
        Ok(fallbacks)
    }
}

/// Bytes that are aligned for any element.
struct HostCopy {
    words: Vec<u64>,
    len: usize,
}

impl HostCopy {
    fn zeros(len: usize) -> Result<Self> {
        let words = bytemuck::try_zeroed_vec(len.div_ceil(8));
        let words =
            words.map_err(|()| error!(OutOfMemory, "cannot allocate {len} bytes on the host"))?;
        Ok(Self { words, len })
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}
