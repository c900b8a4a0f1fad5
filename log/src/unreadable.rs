//! What a node knows about logs that the disk could not read in full.
//!
//! Unreadable bytes may have been synced and acknowledged, even past the durable watermark. So a
//! log with any unreadable bytes does not open, even where they look like a torn tail. It opens
//! without them only after [`crate::DamagedLog`] has permitted that, which happens once the replica
//! has asked its peers what it may have acknowledged. The permission is kept only in memory, so
//! after a crash the replica asks again.
//!
//! An unreadable part of the journal may have held the last writes of any log. Before the journal
//! is reused, each log's directory therefore gets an empty file that records the possible loss.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use esker_host::disk::Disk;
use parking_lot::Mutex;

/// The file that says that the journal may have lost some of a log's writes.
pub(crate) const JOURNAL_LOSS: &str = "journal-loss";
/// Logs lie at most this many directories below the journal.
const DEPTH_MAX: usize = 2;

#[derive(Clone, Copy, Default)]
pub(crate) struct Unreadable {
    /// A segment can't be read past the end that is known to have been synced, so the log may have
    /// had more entries than that.
    pub may_end_later: bool,
    /// The log may open with what can be read of its state files.
    /// [`crate::DamagedLog::rely_on_watermark`] sets this.
    pub may_skip_state: bool,
    /// The log may open with what can be read of its segments. [`crate::DamagedLog::clear`] sets
    /// this.
    pub may_skip_entries: bool,
}

/// By the log's directory, until that log has opened.
#[derive(Default)]
pub(crate) struct UnreadableLogs(Mutex<BTreeMap<PathBuf, Unreadable>>);

impl UnreadableLogs {
    pub fn get(&self, directory: &Path) -> Unreadable {
        self.0.lock().get(directory).copied().unwrap_or_default()
    }

    pub fn update(&self, directory: &Path, change: impl FnOnce(&mut Unreadable)) {
        change(self.0.lock().entry(directory.to_owned()).or_default());
    }

    pub fn forget(&self, directory: &Path) {
        self.0.lock().remove(directory);
    }
}

/// Records, durably, that the log in `directory` may have lost writes.
pub(crate) fn note_journal_loss(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
    match disk.create(&directory.join(JOURNAL_LOSS)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => disk.sync_directory(directory),
    }
}

/// Does [`note_journal_loss`] for every log under `root`.
pub(crate) fn note_journal_loss_in_all(disk: &dyn Disk, root: &Path) -> io::Result<()> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let mut unvisited = vec![(root.to_owned(), 0)];
    while let Some((directory, depth)) = unvisited.pop() {
        let names = match disk.list(&directory) {
            Err(error) if matches!(error.kind(), NotADirectory | NotFound | PermissionDenied) => {
                continue;
            }
            listed => listed?,
        };
        let paths: Vec<_> = names.iter().map(|name| directory.join(name)).collect();
        let is_of_a_log =
            |path: &PathBuf| path.extension().is_some_and(|it| it == "segment" || it == "state");
        if paths.iter().any(is_of_a_log) {
            note_journal_loss(disk, &directory)?;
        }
        if depth < DEPTH_MAX {
            unvisited.extend(paths.into_iter().map(|path| (path, depth + 1)));
        }
    }
    Ok(())
}

pub(crate) fn has_journal_loss(disk: &dyn Disk, directory: &Path) -> io::Result<bool> {
    Ok(crate::files::open_if_exists(disk, &directory.join(JOURNAL_LOSS))?.is_some())
}
