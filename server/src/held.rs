//! Which logs this node has: an empty file for each, under `held/`.
//!
//! A voter whose log has vanished would come back with no memory of what it promised, and could
//! help to elect a leader that lacks committed records. So such a replica stays offline.

use std::io;
use std::path::{Path, PathBuf};

use esker_host::disk::Disk;
use esker_replication::GroupId;

fn marker(directory: &Path, name: &str) -> PathBuf {
    directory.join("held").join(name)
}

/// Runs `open`, unless the group's log was here and has gone.
pub async fn guard<T>(
    disk: &dyn Disk,
    directory: &Path,
    group: GroupId,
    open: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let (marker, log) = (marker(directory, &group.to_string()), directory.join(group.directory()));
    let was_here = disk.open(&marker).is_ok();
    let is_gone = || match disk.list(&log) {
        Ok(names) => names.is_empty(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    if was_here && is_gone() {
        return Err(io::Error::other(format!(
            "{} has gone: put it back, or empty the whole data directory and rejoin",
            log.display()
        )));
    }
    let named =
        |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", log.display()));
    let opened = open.await.map_err(named)?;
    if !was_here {
        // Where this fails the log is only unguarded, until the next start.
        disk.create_directory(&directory.join("held")).and_then(|()| disk.create(&marker)).ok();
    }
    Ok(opened)
}

/// Call this before the log named `name` is removed.
pub fn forget(disk: &dyn Disk, directory: &Path, name: &str) {
    disk.remove(&marker(directory, name)).ok();
}
