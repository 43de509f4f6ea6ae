//! Writes a checkpoint so that a crash at any moment leaves the old file or the new one.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use surefoot_kernels::tensor::{Buffer, PIECE};
use surefoot_kernels::{Result, ensure, error};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

use super::{
    Attachments, CHECKSUM_KEY, MANIFEST_KEY, MAX_HEADER_BYTES, Manifest, OWN_PREFIX, VERSION, copy,
    staging, stored_dtype,
};
use crate::Tensor;

/// Saves `contents` and Surefoot's `own` tensors as a checkpoint of this `kind`.
pub(crate) fn write(
    path: &Path,
    kind: &str,
    contents: &impl Serialize,
    own: Vec<(String, Tensor<'_>)>,
    attachments: &Attachments<'_>,
) -> Result<()> {
    let own = own.into_iter().map(|(name, tensor)| Ok((format!("{OWN_PREFIX}{name}"), tensor)));
    let mut tensors = attachments.checked_tensors().chain(own).collect::<Result<Vec<_>>>()?;
    // Widest first, which keeps every tensor aligned for readers that map the file.
    tensors.sort_by_cached_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name.clone()));
    let contents = serde_json::json!(contents);
    let manifest = Manifest {
        version: VERSION,
        kind: kind.into(),
        contents,
        metadata: attachments.metadata.clone(),
    };
    let header = header(&manifest, &tensors)?;

    let failed =
        |cause: io::Error| error!(Io, "cannot write the checkpoint {}: {cause}", path.display());
    let path = &follow_links(path).map_err(failed)?;
    let folder =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = BufWriter::new(partial_file(folder, path).map_err(failed)?);
    let mut checksum = Xxh3::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes).map_err(failed)
    };
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    let mut buffer = vec![0; PIECE];
    for (name, tensor) in &tensors {
        let mut staged = staging(tensor)?;
        if let Some(staged) = &mut staged {
            copy(staged.tensor_mut(), tensor.share())?;
        }
        let tensor = staged.as_ref().map_or_else(|| tensor.share(), Buffer::tensor);
        for piece in tensor.pieces() {
            let buffer = &mut buffer[..piece.len()];
            tensor.download(piece.start, buffer).map_err(|error| error.in_parameter(name))?;
            put(buffer)?;
        }
    }
    file.write_all(&checksum.digest().to_le_bytes()).map_err(failed)?;
    publish(file, folder, path).map_err(failed)
}

fn header(manifest: &Manifest, tensors: &[(String, Tensor<'_>)]) -> Result<Vec<u8>> {
    let (mut entries, mut names, mut end) = (Vec::new(), HashSet::new(), 0);
    let mut entry = |name: &str, dtype: safetensors::Dtype, shape: &[usize]| {
        let start = end;
        end += shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        entries.push((
            name.to_owned(),
            TensorInfo { dtype, shape: shape.to_vec(), data_offsets: (start, end) },
        ));
    };
    for (name, tensor) in tensors {
        ensure!(names.insert(name), InvalidInput, "two tensors are named {name:?}");
        entry(name, stored_dtype(tensor.dtype()), tensor.shape());
    }
    entry(CHECKSUM_KEY, safetensors::Dtype::U8, &[8]);

    let metadata =
        HashMap::from([(MANIFEST_KEY.to_owned(), serde_json::json!(manifest).to_string())]);
    let metadata =
        Metadata::new(Some(metadata), entries).map_err(|cause| error!(InvalidInput, "{cause}"))?;
    let mut header =
        serde_json::to_vec(&metadata).map_err(|cause| error!(InvalidInput, "{cause}"))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    ensure!(
        header.len() <= MAX_HEADER_BYTES,
        InvalidInput,
        "names and metadata take {} bytes, but a checkpoint holds at most {MAX_HEADER_BYTES}",
        header.len()
    );
    Ok(header)
}

/// The file that a path leads to, which need not exist yet. Renaming onto a link would replace it.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    /// As on Linux.
    const MAX_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        path = path.with_file_name(fs::read_link(&path)?);
    }
    Err(io::Error::other("its symbolic links form a loop"))
}

/// In the target's own folder, since a rename is atomic only within one file system.
fn partial_file(folder: &Path, target: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".surefoot-").suffix(".partial");
    let Ok(old) = fs::metadata(target) else {
        // `File::create_new` gives the usual permissions, where a temporary file's are private.
        return builder.make_in(folder, |path| File::create_new(path));
    };
    let file = builder.tempfile_in(folder)?;
    file.as_file().set_permissions(old.permissions())?;
    Ok(file)
}

fn publish(file: BufWriter<NamedTempFile>, folder: &Path, path: &Path) -> io::Result<()> {
    let file = file.into_inner()?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    // The new name is durable once the folder is. Windows cannot open a folder, and needs not.
    if cfg!(unix) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}
