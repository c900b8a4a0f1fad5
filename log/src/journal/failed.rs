//! Files whose sync has failed.
//!
//! After a failed sync, Linux keeps the pages in its cache and marks them clean. They can be read,
//! but no later sync writes them. Writing the same bytes again makes them dirty, so the next sync
//! either stores them or fails too. The replica then keeps every entry that it had acknowledged,
//! and needs no peer. If the kernel has dropped a page meanwhile that the journal lacks, the file
//! is found damaged.
//!
//! Until then the journal may have the only durable copy of such bytes, so it keeps its copies.
//!
//! The cache outlives the process, so the failure is also recorded in an empty marker file beside
//! the file. The marker needs no sync, since a power cut empties the cache too.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_host::disk::{Disk, lacks_descriptors};

use super::{Journal, TrackedFile, redo};
use crate::files::{if_exists, open_if_exists};

const PIECE_BYTES: u64 = 1 << 20;

fn marker_of(path: &Path) -> PathBuf {
    path.with_added_extension("sync-failed")
}

/// A disk that has just failed may refuse this write too. Then only this process knows of the failure.
pub(super) fn leave_marker(disk: &dyn Disk, path: &Path) {
    disk.create(&marker_of(path)).ok();
}

impl Journal {
    /// Syncs `file` in place, and records a failure.
    pub(crate) fn sync_and_record(&self, file: &Arc<TrackedFile>) -> io::Result<()> {
        let _running = file.running_sync.lock();
        // A handle of a closed log must not record again what has been written again since.
        if file.has_failed() || self.failed.lock().contains(&file.path) {
            return Err(io::Error::other("an earlier sync of it has failed"));
        }
        self.syncing.lock().push(file.clone());
        let result = self.counted(|| file.sync_in_place(&*self.disk));
        if result.as_ref().is_err_and(|error| !lacks_descriptors(error)) {
            self.failed.lock().insert(file.path.clone());
            leave_marker(&*self.disk, &file.path);
        }
        self.syncing.lock().retain(|other| !Arc::ptr_eq(other, file));
        result
    }

    /// Nobody waits for this sync, so a failure is kept for the file's next one, and for
    /// [`Journal::take_logs_to_reopen`].
    pub(super) fn sync_before_closing(&self, file: &Arc<TrackedFile>) {
        if !file.has_failed()
            && let Err(error) = self.sync_and_record(file)
            && !lacks_descriptors(&error)
        {
            tracing::error!(%error, "can't sync {} before closing it", file.path.display());
            file.fail(&error);
            let log = file.path.parent().and_then(|it| it.strip_prefix(&self.root).ok());
            self.logs_to_reopen.lock().extend(log.map(Path::to_owned));
        }
    }

    /// The names of the logs in which a sync that nobody waited for has failed since the last call.
    /// Such a log may never sync that file again, and only opening it writes the file again.
    pub fn take_logs_to_reopen(&self) -> BTreeSet<PathBuf> {
        std::mem::take(&mut *self.logs_to_reopen.lock())
    }

    /// Syncs the files that a journal file has copies for. Returns whether the copies may go. If not,
    /// a later call can succeed.
    pub(super) fn sync_covered(&self, covered: &BTreeSet<PathBuf>) -> io::Result<bool> {
        let sync = || {
            // This first check spares a retry its syncs.
            if self.has_failed_file(covered)? {
                return Ok(false);
            }
            redo::sync_paths(&*self.disk, covered)?;
            // Another thread's sync may have been given the error, and not have recorded it yet.
            let running = self.syncing.lock().clone();
            let running = running.iter().filter(|file| covered.contains(&file.path));
            running.for_each(|file| drop(file.running_sync.lock()));
            Ok(!self.has_failed_file(covered)?)
        };
        sync().or_else(|error| if lacks_descriptors(&error) { Ok(false) } else { Err(error) })
    }

    fn has_failed_file(&self, paths: &BTreeSet<PathBuf>) -> io::Result<bool> {
        let failed = &*self.failed.lock() & paths;
        for path in failed {
            if open_if_exists(&*self.disk, &path)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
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
        // The kernel may have dropped a page whose only durable copy is in the journal.
        let journal_files = self.redo.lock().files();
        let replayed = redo::replay_into(&*self.disk, &self.root, &journal_files, path);
        let tracked = TrackedFile::new(self.disk.open(path)?, path.to_owned());
        let size_bytes = tracked.file.size_bytes();
        let written = (0..size_bytes).step_by(PIECE_BYTES as usize).try_for_each(|position| {
            let mut piece = vec![0; PIECE_BYTES.min(size_bytes - position) as usize];
            tracked.file.read_at(&mut piece, position)?;
            tracked.file.write_at(&mut [IoSlice::new(&piece)], position)
        });
        match replayed.and(written).and_then(|()| tracked.sync_in_place(&*self.disk)) {
            Ok(()) => self.forget_failure(path).map(|()| true),
            Err(error) if lacks_descriptors(&error) => Err(error),
            Err(error) => {
                tracing::warn!(%error, "can't write {} again after a failed sync", path.display());
                Ok(false)
            }
        }
    }
}
