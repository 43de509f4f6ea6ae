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

/// A watched gradient: the position of its program in the run, and its name.
type Label<Name> = (usize, Name);

/// One device's flags, before and during a run.
pub(super) struct Flags<'a> {
    device: &'a dyn Device,
    address: usize,
    labels: Vec<Label<&'a str>>,
    zeros: Vec<u8>,
    download: Box<dyn Download>,
}

impl<'a> Flags<'a> {
    pub fn new(
        device: &'a dyn Device,
        address: usize,
        labels: Vec<Label<&'a str>>,
    ) -> Result<Self> {
        let zeros = vec![0; labels.len() * FLAG_BYTES];
        Ok(Self { device, address, labels, download: device.prepare_download(zeros.len())?, zeros })
    }

    /// # Safety
    /// The address must lead to a flag for each label, which are the caller's to write.
    pub unsafe fn clear(&self) -> Result<()> {
        // SAFETY: as for this function.
        unsafe { self.device.upload(self.address, &self.zeros) }
    }
}

/// The [watched](super::Program::watch) gradients of a run that were not finite.
#[derive(Clone, Default)]
pub struct NonFiniteGradients(Option<Arc<Findings>>);

/// Flags that are still on their way, with the label of each.
type Pending = (Box<dyn Download>, Vec<Label<String>>);

#[derive(Default)]
struct Findings {
    found: Vec<Label<String>>,
    pending: Mutex<Vec<Pending>>,
    names: OnceLock<Result<Vec<String>>>,
}

impl NonFiniteGradients {
    /// Queues the copies, after the run's last launch.
    ///
    /// # Safety
    /// As for [`Flags::clear`].
    pub(super) unsafe fn collect(devices: Vec<Flags<'_>>) -> Result<Self> {
        let (mut found, mut pending) = (Vec::new(), Vec::new());
        let owned = |&(position, name): &Label<&str>| (position, name.to_owned());
        for Flags { address, labels, mut download, .. } in devices {
            // SAFETY: as for this function.
            unsafe { download.start(address) }?;
            if download.is_done() {
                found.extend(flagged(download.wait()?, &labels).map(owned));
            } else {
                pending.push((download, labels.iter().map(owned).collect()));
            }
        }
        let is_empty = found.is_empty() && pending.is_empty();
        let findings = Findings { found, pending: pending.into(), names: OnceLock::new() };
        Ok(Self((!is_empty).then(|| findings.into())))
    }

    /// Whether [`names`](Self::names) would return without waiting.
    pub fn is_known(&self) -> bool {
        self.0.as_ref().is_none_or(|it| lock(&it.pending).iter().all(|(copy, _)| copy.is_done()))
    }

    /// In the order of the programs. This waits for the run to end, and fails only if a device has.
    pub fn names(&self) -> Result<&[String]> {
        let Some(findings) = &self.0 else { return Ok(&[]) };
        let names = findings.names.get_or_init(|| {
            let mut found = findings.found.clone();
            for (mut download, labels) in std::mem::take(&mut *lock(&findings.pending)) {
                found.extend(flagged(download.wait()?, &labels).cloned());
            }
            found.sort_by_key(|&(position, _)| position);
            Ok(found.into_iter().map(|(_, name)| name).collect())
        });
        names.as_deref().map_err(Clone::clone)
    }
}

fn flagged<'a, T>(flags: &[u8], labels: &'a [T]) -> impl Iterator<Item = &'a T> {
    let flags = flags.as_chunks::<FLAG_BYTES>().0;
    labels.iter().zip(flags).filter_map(|(label, flag)| (*flag != [0; FLAG_BYTES]).then_some(label))
}

/// For gradients that were measured before the run.
impl From<Vec<String>> for NonFiniteGradients {
    fn from(names: Vec<String>) -> Self {
        let is_empty = names.is_empty();
        let findings = Findings { names: Ok(names).into(), ..Findings::default() };
        Self((!is_empty).then(|| findings.into()))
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
