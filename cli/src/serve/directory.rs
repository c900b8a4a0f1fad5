//! Creates a node's directories, and locks its data directory.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Result, bail};

/// Creates a directory that other local users can't read, since it will hold records, password
/// hashes or the audit log. An existing directory keeps its permissions.
pub fn make_private(directory: &Path) -> std::io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Makes the data directory if need be, and holds it for as long as the result lives.
pub fn lock(directory: &Path) -> Result<File> {
    let place = directory.display();
    let opened = make_private(directory).and_then(|()| {
        File::open(directory.join(".."))?.sync_all()?;
        File::create(directory.join("lock"))
    });
    match opened.map_err(TryLockError::Error).and_then(|file| file.try_lock().map(|()| file)) {
        Ok(file) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "{place} is in use by another esker: stop that one, or name another with --data-dir"
            )
        }
        Err(TryLockError::Error(error)) => {
            bail!("can't write to {place} ({error}): name another directory with --data-dir")
        }
    }
}
