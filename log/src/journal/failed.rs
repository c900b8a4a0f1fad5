//! Files whose sync has failed.
//!
//! After a failed sync, Linux keeps the pages in its cache and marks them clean. They can be read,
//! but no later sync writes them. Writing the same bytes again makes them dirty, so the next sync
//! either stores them or fails too. The replica then keeps every entry that it had acknowledged,
//! and needs no peer. If the kernel has dropped such a page meanwhile, the file is found damaged.
//!
//! The cache outlives the process, so the failure is also recorded in an empty marker file beside
//! the file. The marker needs no sync, since a power cut empties the cache too.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};

use esker_host::disk::lacks_descriptors;

use super::{Journal, TrackedFile};
use crate::files::if_exists;

const PIECE_BYTES: u64 = 1 << 20;

fn marker_of(path: &Path) -> PathBuf {
    path.with_added_extension("sync-failed")
}

impl Journal {
    pub(super) fn record_failure(&self, path: &Path) {
        self.failed.lock().insert(path.to_owned());
        // A disk that has just failed may refuse this write too. Then only this process knows of
        // the failure.
        self.disk.create(&marker_of(path)).ok();
    }

    /// Call it once the file has been written again or removed.
    pub(crate) fn forget_failure(&self, path: &Path) -> io::Result<()> {
        self.failed.lock().remove(path);
        self.remove(&marker_of(path))
    }

    /// The files in `directory` that have failed a sync, and are still there.
    pub(crate) fn failed_in(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let names = if_exists(self.disk.list(directory))?.unwrap_or_default();
        let paths: BTreeSet<_> = names.iter().map(|name| directory.join(name)).collect();
        let failed = self.failed.lock();
        let has_failed =
            |path: &&PathBuf| failed.contains(*path) || paths.contains(&marker_of(path));
        Ok(paths.iter().filter(has_failed).cloned().collect())
    }

    /// Writes all of a file that has failed a sync again, and syncs it. Returns whether that
    /// worked. No open log may hold the file.
    pub(crate) fn rewrite_failed(&self, path: &Path) -> io::Result<bool> {
        let tracked = TrackedFile::new(self.disk.open(path)?, path.to_owned());
        let size_bytes = tracked.file.size_bytes();
        let written = (0..size_bytes).step_by(PIECE_BYTES as usize).try_for_each(|position| {
            let mut piece = vec![0; PIECE_BYTES.min(size_bytes - position) as usize];
            tracked.file.read_at(&mut piece, position)?;
            tracked.file.write_at(&mut [IoSlice::new(&piece)], position)
        });
        match written.and_then(|()| tracked.sync_in_place(&*self.disk)) {
            Ok(()) => self.forget_failure(path).map(|()| true),
            Err(error) if lacks_descriptors(&error) => Err(error),
            Err(error) => {
                tracing::warn!(%error, "can't write {} again after a failed sync", path.display());
                Ok(false)
            }
        }
    }
}
