//! Opens a checkpoint, trusting nothing in it until its checksum has been verified.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use surefoot_kernels::layout::element_count;
use surefoot_kernels::tensor::PIECE;
use surefoot_kernels::{Error, Result, ensure, error};
use xxhash_rust::xxh3::Xxh3;

use super::{
    CHECKSUM_KEY, DTYPES, MANIFEST_KEY, MAX_HEADER_BYTES, Manifest, OWN_PREFIX, VERSION, copy,
    staging,
};
use crate::{Dtype, Element, Tensor};

/// An open checkpoint whose every byte has been verified. Its tensors stay on disk until read.
///
/// See [`Attachments`](super::Attachments) for an example.
#[derive(Debug)]
pub struct Checkpoint {
    source: Source,
    header: Metadata,
    /// The names of the attached tensors.
    attached: Vec<String>,
    data_start: u64,
    manifest: Manifest,
}

#[derive(Debug)]
struct Source {
    path: PathBuf,
    /// Held open, so that a save to the same path does not change what is read.
    file: Mutex<File>,
}

impl Checkpoint {
    /// Opens a file and verifies it, which reads it once.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
        let size = file.metadata().map_err(|cause| unreadable(path, cause))?.len();
        let source = Source { path: path.to_owned(), file: Mutex::new(file) };

        let (header, data_start) = source.header(size)?;
        let manifest = source.manifest(&header)?;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if size != expected {
            let state = if size < expected { "truncated" } else { "followed by other data" };
            return Err(source.damaged(format_args!(
                "it is {state}: it has {size} bytes and should have {expected}"
            )));
        }
        if header
            .info(CHECKSUM_KEY)
            .is_none_or(|info| info.data_offsets.0.saturating_add(8) != header.data_len())
        {
            return Err(source.damaged("it does not end in a checksum"));
        }
        source.verify(size - 8)?;
        let mut attached = header.offset_keys();
        attached.retain(|name| !name.starts_with(OWN_PREFIX));
        Ok(Self { source, header, attached, data_start, manifest })
    }

    /// A piece of attached text.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.manifest.metadata.get(key).map(String::as_str)
    }

    /// The name, dtype and shape of each attached tensor.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, Dtype, &[usize])> {
        self.attached.iter().filter_map(|name| {
            self.describe(name).ok().map(|(dtype, info)| (&**name, dtype, &info.shape[..]))
        })
    }

    /// Reads an attached tensor, which must have this shape and element type.
    pub fn read<T: Element>(&self, name: &str, shape: &[usize], target: &mut [T]) -> Result<()> {
        self.read_tensor(name, Tensor::from_mut_slice(shape, target)?)
    }

    /// As [`read`](Self::read), into a tensor on any device and with any strides.
    pub fn read_tensor(&self, name: &str, mut target: Tensor<'_>) -> Result<()> {
        let (dtype, info) = self.describe(name)?;
        ensure!(
            (dtype, &info.shape[..]) == (target.dtype(), target.shape()),
            Mismatch,
            "tensor {name:?} is {dtype} {:?} in the checkpoint, not {} {:?}",
            info.shape,
            target.dtype(),
            target.shape()
        );
        ensure!(target.is_writable(), InvalidInput, "the tensor for {name:?} is read-only");
        if let Some(mut staged) = staging(&target)? {
            self.read_tensor(name, staged.tensor_mut())?;
            return copy(target, staged.tensor());
        }
        let (start, end) = info.data_offsets;
        let mut buffer = vec![0; PIECE.min(end - start)];
        target.pieces().try_for_each(|piece| {
            let buffer = &mut buffer[..piece.len()];
            self.source.read_at(self.data_start + (start + piece.start) as u64, buffer)?;
            target.upload(piece.start, buffer)
        })
    }

    fn describe(&self, name: &str) -> Result<(Dtype, &TensorInfo)> {
        let path = self.source.path.display();
        let info = self
            .header
            .info(name)
            .ok_or_else(|| error!(Mismatch, "the checkpoint {path} has no tensor {name:?}"))?;
        let known = DTYPES.into_iter().find(|(_, theirs)| *theirs == info.dtype);
        let (dtype, _) =
            known.ok_or_else(|| self.damaged(format_args!("{name:?} holds {}", info.dtype)))?;
        element_count(&info.shape).map_err(|cause| self.damaged(cause))?;
        Ok((dtype, info))
    }

    /// What [`write`](super::write()) was given as `contents`.
    pub(crate) fn contents<T: DeserializeOwned>(&self, kind: &str) -> Result<T> {
        let (path, found) = (self.source.path.display(), &self.manifest.kind);
        ensure!(
            found == kind,
            Mismatch,
            "the checkpoint {path} is of kind {found:?}, not {kind:?}"
        );
        T::deserialize(&self.manifest.contents).map_err(|cause| self.damaged(cause))
    }

    /// The dtype and shape of one of Surefoot's own tensors.
    pub(crate) fn describe_own(&self, name: &str) -> Result<(Dtype, &[usize])> {
        self.describe(&format!("{OWN_PREFIX}{name}")).map(|(dtype, info)| (dtype, &info.shape[..]))
    }

    /// Reads one of Surefoot's own tensors.
    pub(crate) fn read_own(&self, name: &str, target: Tensor<'_>) -> Result<()> {
        self.read_tensor(&format!("{OWN_PREFIX}{name}"), target)
    }

    pub(crate) fn damaged(&self, why: impl Display) -> Error {
        self.source.damaged(why)
    }
}

impl Source {
    /// The safetensors header, and where the data starts.
    fn header(&self, size: u64) -> Result<(Metadata, u64)> {
        let mut claim = [0; 8];
        let room = size
            .checked_sub(8)
            .ok_or_else(|| self.damaged(format_args!("it is truncated to {size} bytes")))?;
        self.read_at(0, &mut claim)?;
        let len = u64::from_le_bytes(claim);
        if len > room.min(MAX_HEADER_BYTES as u64) {
            let why = format_args!(
                "it is truncated or not a checkpoint: its header claims {len} of its {size} bytes"
            );
            return Err(self.damaged(why));
        }
        let mut text = vec![0; len as usize];
        self.read_at(8, &mut text)?;
        let header = serde_json::from_slice(&text);
        Ok((
            header
                .map_err(|cause| self.damaged(format_args!("its header is corrupted: {cause}")))?,
            8 + len,
        ))
    }

    fn manifest(&self, header: &Metadata) -> Result<Manifest> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let text = header.metadata().as_ref().and_then(|metadata| metadata.get(MANIFEST_KEY));
        let text = text.ok_or_else(|| {
            self.damaged("it is a safetensors file, but Surefoot did not write it")
        })?;
        let corrupted = |cause| self.damaged(format_args!("its manifest is corrupted: {cause}"));
        // The version alone first: a newer format may have changed everything else.
        let Versioned { version } = serde_json::from_str(text).map_err(corrupted)?;
        if version > VERSION {
            let why = format_args!(
                "its format is version {version}, and this release reads up to {VERSION}; upgrade Surefoot"
            );
            return Err(self.damaged(why));
        }
        serde_json::from_str(text).map_err(corrupted)
    }

    /// Compares the first `len` bytes with the checksum that follows them.
    fn verify(&self, len: u64) -> Result<()> {
        let (mut checksum, mut buffer) = (Xxh3::new(), vec![0; PIECE]);
        for start in (0..len).step_by(PIECE) {
            let piece = &mut buffer[..(len - start).min(PIECE as u64) as usize];
            self.read_at(start, piece)?;
            checksum.update(piece);
        }
        let mut stored = [0; 8];
        self.read_at(len, &mut stored)?;
        match checksum.digest() == u64::from_le_bytes(stored) {
            true => Ok(()),
            false => Err(self.damaged("it is corrupted: its checksum does not match")),
        }
    }

    fn read_at(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(target))
            .map_err(|cause| unreadable(&self.path, cause))
    }

    fn damaged(&self, why: impl Display) -> Error {
        error!(BadCheckpoint, "cannot load the checkpoint {}: {why}", self.path.display())
    }
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot read the checkpoint {}: {cause}", path.display())
}
