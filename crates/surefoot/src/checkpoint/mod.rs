//! The checkpoint file: safetensors, with a manifest in its metadata and a checksum at its end.
//!
//! `docs/checkpoints.md` describes the format. Tensors are streamed in pieces both ways.

pub(crate) mod contents;
pub(crate) mod fit;
mod read;
mod write;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use surefoot_kernels::program::Runner;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, error};

pub use read::Checkpoint;
pub(crate) use write::write;

use crate::{Dtype, Element, Tensor};

/// The newest format that this release reads, and the one that it writes.
const VERSION: u64 = 1;
/// The one key in the safetensors metadata, so that equal state gives equal bytes.
const MANIFEST_KEY: &str = "surefoot";
/// Starts the name of every tensor that is not the caller's.
const OWN_PREFIX: &str = "surefoot/";
/// The file's last 8 bytes: XXH3-64 of all before them.
const CHECKSUM_KEY: &str = "surefoot/checksum";
/// The limit that safetensors sets on its header.
const MAX_HEADER_BYTES: usize = 100_000_000;

const DTYPES: [(Dtype, safetensors::Dtype); 6] = [
    (Dtype::F16, safetensors::Dtype::F16),
    (Dtype::Bf16, safetensors::Dtype::BF16),
    (Dtype::F32, safetensors::Dtype::F32),
    (Dtype::F64, safetensors::Dtype::F64),
    (Dtype::U8, safetensors::Dtype::U8),
    (Dtype::I8, safetensors::Dtype::I8),
];

fn stored_dtype(dtype: Dtype) -> safetensors::Dtype {
    DTYPES.into_iter().find(|(ours, _)| *ours == dtype).expect("every dtype is listed").1
}

/// The file is row-major. A tensor that is not passes through this buffer, on its own device.
fn staging(tensor: &Tensor<'_>) -> Result<Option<Buffer>> {
    let layout = &tensor.region().layout;
    let is_needed = !layout.is_dense() && !layout.is_empty();
    is_needed.then(|| Buffer::zeros(tensor.device(), tensor.dtype(), tensor.shape())).transpose()
}

fn copy(to: Tensor<'_>, from: Tensor<'_>) -> Result<()> {
    Runner::default().run_once([to, from], |program, [to, from]| program.copy(to, from)).map(drop)
}

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    version: u64,
    /// What was saved, which decides how to read `contents`.
    kind: String,
    contents: serde_json::Value,
    metadata: BTreeMap<String, String>,
}

/// Tensors and metadata of your own, such as weights and a data position, to be saved in the same
/// atomic file as the optimizer's state.
///
/// ```
/// use surefoot::{AdamW, Attachments, Checkpoint, Optimizer};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("run.safetensors");
/// let mut optimizer = Optimizer::new(AdamW::new())?;
/// let mut weight = [1.0_f32, 2.0];
/// optimizer.save_with(&path, Attachments::new().attach("w", &[2], &weight).metadata("epoch", "3"))?;
///
/// let checkpoint = Checkpoint::open(&path)?;
/// optimizer.restore(&checkpoint)?;
/// checkpoint.read("w", &[2], &mut weight)?;
/// assert_eq!(checkpoint.metadata("epoch"), Some("3"));
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Attachments<'a> {
    tensors: Vec<(String, Result<Tensor<'a>>)>,
    metadata: BTreeMap<String, String>,
}

impl<'a> Attachments<'a> {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a row-major tensor under its own name, which must not start with `surefoot/`.
    pub fn attach<T: Element>(
        mut self,
        name: impl Into<String>,
        shape: &[usize],
        data: &'a [T],
    ) -> Self {
        self.tensors.push((name.into(), Tensor::from_slice(shape, data)));
        self
    }

    /// As [`attach`](Self::attach), from any device and with any strides.
    pub fn attach_tensor(mut self, name: impl Into<String>, tensor: Tensor<'a>) -> Self {
        self.tensors.push((name.into(), Ok(tensor)));
        self
    }

    /// Sets a piece of text.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    fn checked_tensors(&self) -> impl Iterator<Item = Result<(String, Tensor<'_>)>> {
        self.tensors.iter().map(|(name, tensor)| match tensor {
            _ if name.starts_with(OWN_PREFIX) || name == "__metadata__" => {
                Err(error!(InvalidInput, "the tensor name {name:?} is reserved"))
            }
            Ok(tensor) => Ok((name.clone(), tensor.share())),
            Err(cause) => Err(error!(InvalidInput, "tensor {name:?}: {cause}")),
        })
    }
}
