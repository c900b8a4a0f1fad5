//! File operations for which a missing file is not an error.

use std::io;
use std::path::Path;
use std::sync::Arc;

use esker_host::disk::{Disk, File};

/// Turns a `NotFound` error into `None`.
pub(crate) fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn open_if_exists(disk: &dyn Disk, path: &Path) -> io::Result<Option<Arc<dyn File>>> {
    if_exists(disk.open(path))
}

pub(crate) fn read_if_exists(disk: &dyn Disk, path: &Path) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = open_if_exists(disk, path)? else { return Ok(None) };
    let mut bytes = vec![0; file.size_bytes() as usize];
    // A file that the disk can't read is treated as if it were empty.
    Ok(Some(file.read_at(&mut bytes, 0).map_or(Vec::new(), |()| bytes)))
}
