//! Compiled kernels on disk, so that only a machine's first run waits for the compiler.
//!
//! `KEY.bin` is the image and then its checksum. `KEY.cu` is the source and then the assembler's
//! account, for people and profilers. A cache that cannot be read or written only costs time.

use std::io::Write;
use std::path::{Path, PathBuf};

use surefoot_kernels::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("SUREFOOT_KERNEL_CACHE").map(PathBuf::from);
    let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("surefoot").join("kernels")))?;
    (!folder.as_os_str().is_empty()).then_some(folder)
}

/// The image of a source. `compiler` names all else that decides it.
pub(super) fn image(
    source: &str,
    compiler: &str,
    compile: impl FnOnce() -> Result<(Vec<u8>, String)>,
) -> Result<Vec<u8>> {
    let key = xxh3_128(format!("{compiler}\n{source}").as_bytes());
    let path = folder().map(|folder| folder.join(format!("{key:032x}.bin")));
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    let (image, log) = compile()?;
    if let Some(path) = path {
        let described = format!("{source}\n/*\n{compiler}\n{log}*/\n");
        _ = replace(&path.with_extension("cu"), described.as_bytes())
            .and_then(|()| replace(&path, &[&image[..], &xxh3_64(&image).to_le_bytes()].concat()));
    }
    Ok(image)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (image, checksum) = bytes.split_last_chunk()?;
    (xxh3_64(image).to_le_bytes() == *checksum).then(|| image.to_vec())
}

/// In one step, since the ranks of a job compile the same kernels at the same time.
fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("it is in the cache");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}
