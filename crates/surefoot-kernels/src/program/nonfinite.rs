//! Which gradients had an element that is not finite, found out without waiting for a GPU.
//!
//! Each watched gradient has a flag in its device's memory, which sweeps set. A copy of the flags is
//! queued behind the run, and only a caller who asks for the names waits for it.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use crate::Result;
use crate::device::{Device, Download};
use crate::pool::lock;

pub(super) const FLAG_BYTES: usize = size_of::<u32>();

/// The gradients' flags on one device. Every device has one for each name, and sets only its own.
#[derive(Default)]
pub(super) struct Flags {
    zeros: Vec<u8>,
    /// Kept from run to run, unless a copy into it was still to come.
    download: Option<Box<dyn Download>>,
}

impl Flags {
    pub fn reserve(&mut self, device: &dyn Device, count: usize) -> Result<()> {
        if self.download.is_none() || self.zeros.len() != count * FLAG_BYTES {
            self.download = Some(device.prepare_download(count * FLAG_BYTES)?);
            self.zeros.resize(count * FLAG_BYTES, 0);
        }
        Ok(())
    }

    /// # Safety
    /// The address must lead to the flags, which are the caller's to write.
    pub unsafe fn clear(&self, device: &dyn Device, address: usize) -> Result<()> {
        // SAFETY: as for this function.
        unsafe { device.upload(address, &self.zeros) }
    }
}

/// The [watched](super::Program::watch) gradients of some runs that were not finite.
#[derive(Clone, Default)]
pub struct NonFiniteGradients {
    /// Only those that may have found any.
    runs: Vec<Arc<Findings>>,
    names: OnceLock<Result<Vec<String>>>,
}

struct Findings {
    /// The names of all the watched gradients.
    watched: Vec<String>,
    downloads: Mutex<Vec<Box<dyn Download>>>,
    names: OnceLock<Result<Vec<String>>>,
}

impl NonFiniteGradients {
    /// Queues the copies, after the run's last launch. Each device's flags come with their address.
    ///
    /// # Safety
    /// As for [`Flags::clear`].
    pub(super) unsafe fn collect<'a>(
        devices: impl Iterator<Item = (&'a mut Flags, usize)>,
        watched: &[&str],
    ) -> Result<Self> {
        let mut downloads = Vec::new();
        for (flags, address) in devices {
            let download = flags.download.as_mut().expect("it has been reserved");
            // SAFETY: as for this function.
            unsafe { download.start(address) }?;
            if !download.is_done() || download.wait()? != flags.zeros {
                downloads.extend(flags.download.take());
            }
        }
        Ok(Self::of((!downloads.is_empty()).then(|| {
            let watched = watched.iter().map(|&name| name.to_owned()).collect();
            Findings { watched, downloads: downloads.into(), names: OnceLock::new() }.into()
        })))
    }

    /// These and then those of a later run.
    #[must_use]
    pub fn and(mut self, later: Self) -> Self {
        self.runs.extend(later.runs);
        Self::of(self.runs)
    }

    fn of(runs: impl IntoIterator<Item = Arc<Findings>>) -> Self {
        Self { runs: runs.into_iter().collect(), names: OnceLock::new() }
    }

    /// Whether [`names`](Self::names) would return without waiting.
    pub fn is_known(&self) -> bool {
        self.runs.iter().all(|it| lock(&it.downloads).iter().all(|copy| copy.is_done()))
    }

    /// In the order in which they were named. This waits for the runs to end, and fails only if a device has.
    pub fn names(&self) -> Result<&[String]> {
        let each = || self.runs.iter().map(|run| run.names()).collect::<Result<Vec<_>>>();
        self.names.get_or_init(|| Ok(each()?.concat())).as_deref().map_err(Clone::clone)
    }
}

impl Findings {
    fn names(&self) -> Result<&[String]> {
        let names = self.names.get_or_init(|| {
            let mut is_set = vec![false; self.watched.len()];
            for mut download in std::mem::take(&mut *lock(&self.downloads)) {
                let flags = download.wait()?.as_chunks::<FLAG_BYTES>().0;
                is_set.iter_mut().zip(flags).for_each(|(is_set, flag)| *is_set |= *flag != [0; 4]);
            }
            let names = self.watched.iter().zip(is_set).filter(|(_, is_set)| *is_set);
            Ok(names.map(|(name, _)| name.clone()).collect())
        });
        names.as_deref().map_err(Clone::clone)
    }
}

/// For gradients that were measured before the run.
impl From<Vec<String>> for NonFiniteGradients {
    fn from(names: Vec<String>) -> Self {
        let is_empty = names.is_empty();
        let (watched, downloads) = Default::default();
        Self::of(
            (!is_empty).then(|| Findings { watched, downloads, names: Ok(names).into() }.into()),
        )
    }
}

impl PartialEq for NonFiniteGradients {
    fn eq(&self, other: &Self) -> bool {
        self.names() == other.names()
    }
}

impl fmt::Debug for NonFiniteGradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names().fmt(f)
    }
}
