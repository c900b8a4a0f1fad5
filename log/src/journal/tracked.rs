//! A file that only grows, with how much of it is durable and who waits for more.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use esker_host::disk::{Disk, File};
use esker_host::rig::planted;
use esker_segment::FileExtent;
use parking_lot::Mutex;

use crate::files::if_exists;

pub(crate) struct TrackedFile {
    pub file: Arc<dyn File>,
    pub path: PathBuf,
    /// Held from the start of a sync in place until its failure is recorded.
    pub(super) running_sync: Mutex<()>,
    state: Mutex<SyncState>,
}

#[derive(Default)]
struct SyncState {
    /// `None` until the file's name is known to be durable too.
    durable_bytes: Option<u64>,
    /// The file is in a queue, or is being synced. Only one attempt runs at a time, which keeps the
    /// file's waiters in order.
    queued: bool,
    waiters: Vec<Arc<Completion>>,
    failure: Option<String>,
    /// Entries that may be unsynced, and that recovery has not read.
    unverified: Option<Box<FileExtent>>,
}

impl TrackedFile {
    pub fn new(file: Arc<dyn File>, path: PathBuf) -> Arc<TrackedFile> {
        Arc::new(TrackedFile {
            file,
            path,
            running_sync: Mutex::default(),
            state: Mutex::default(),
        })
    }

    /// Marks the whole file as durable, when that is known without a sync, as it is below a
    /// checkpoint.
    pub fn assume_durable(&self) {
        self.state.lock().durable_bytes = Some(self.file.size_bytes());
    }

    /// Makes the first sync that anybody waits for fail unless `entries` are whole. That sync is
    /// always in place, because the journal serves only files that have been synced before.
    pub fn verify_at_first_sync(&self, entries: FileExtent) {
        self.state.lock().unverified = Some(Box::new(entries));
    }

    /// To be called after a sync, so that no page can be lost in between without an error.
    pub(super) fn verify_synced_entries(&self) -> io::Result<()> {
        let unverified = self.state.lock().unverified.take();
        unverified.map_or(Ok(()), |entries| entries.verified().map(drop))
    }

    /// Whether the file has been synced at least once.
    pub fn has_durable_name(&self) -> bool {
        self.unsynced_bytes().is_some()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// Makes later syncs of the file fail, even those that the journal could have served.
    pub(super) fn fail(&self, error: &io::Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(format!("can't sync {}: {error}", self.path.display()));
        state.durable_bytes = None;
    }

    pub fn is_durable(&self) -> bool {
        self.unsynced_bytes() == Some(0)
    }

    pub(super) fn unsynced_bytes(&self) -> Option<u64> {
        self.state.lock().durable_bytes.map(|durable| self.file.size_bytes() - durable)
    }

    /// Makes `completion` wait until the file's present content is durable. Returns whether the
    /// caller must queue the file.
    pub(super) fn add_waiter(&self, completion: &Arc<Completion>) -> bool {
        let mut state = self.state.lock();
        if state.durable_bytes == Some(self.file.size_bytes()) {
            return false;
        }
        state.waiters.push(completion.clone());
        let was_queued = state.queued;
        state.queued = true;
        !was_queued
    }

    pub(super) fn begin_attempt(self: Arc<Self>) -> SyncAttempt {
        let mut state = self.state.lock();
        let range = state.durable_bytes.unwrap_or(0)..self.file.size_bytes();
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        SyncAttempt { file: self, range, waiters }
    }

    pub fn sync_in_place(&self, disk: &dyn Disk) -> io::Result<()> {
        let state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(io::Error::other(failure.clone()));
        }
        let named = state.durable_bytes.is_some() || planted("name-not-synced");
        drop(state);
        self.file.sync()?;
        // The directory may be as new as the file, so its parent is synced too. A directory that
        // has been removed needs no sync.
        for directory in self.path.ancestors().skip(1).take(if named { 0 } else { 2 }) {
            if_exists(disk.sync_directory(directory))?;
        }
        Ok(())
    }
}

/// One attempt to make `range` durable, for those who waited when it began.
pub(super) struct SyncAttempt {
    pub file: Arc<TrackedFile>,
    pub range: Range<u64>,
    waiters: Vec<Arc<Completion>>,
}

impl SyncAttempt {
    /// Returns the waiters to the file, so that an in-place sync can serve them.
    pub fn give_back(self) -> Arc<TrackedFile> {
        self.file.state.lock().waiters.splice(..0, self.waiters);
        self.file
    }

    /// Answers the waiters. Returns the file if new waiters have arrived, so that it needs another
    /// attempt.
    pub fn finish(self, result: io::Result<()>) -> Option<Arc<TrackedFile>> {
        let mut state = self.file.state.lock();
        if let Err(error) = result {
            let path = self.file.path.display();
            state.failure.get_or_insert(format!("can't sync {path}: {error}"));
        }
        // Another sync of the file may have failed while this attempt was queued or under way.
        if let Some(failure) = state.failure.clone() {
            self.waiters.iter().for_each(|waiter| waiter.fail(&failure));
            state.durable_bytes = None;
        } else {
            assert!(state.durable_bytes <= Some(self.range.end), "a durable length went back");
            state.durable_bytes = Some(self.range.end);
        }
        state.queued = !state.waiters.is_empty();
        let again = state.queued;
        drop(state);
        again.then_some(self.file)
    }
}

type Callback = Box<dyn FnOnce(io::Result<()>) + Send>;

/// Runs its callback when it is dropped, which is when the last file that it waits for has been
/// synced.
pub(super) struct Completion {
    done: Mutex<Option<Callback>>,
    failure: Mutex<Option<io::Error>>,
}

impl Completion {
    pub fn new(done: impl FnOnce(io::Result<()>) + Send + 'static) -> Completion {
        Completion { done: Mutex::new(Some(Box::new(done))), failure: Mutex::new(None) }
    }

    fn fail(&self, failure: &str) {
        *self.failure.lock() = Some(io::Error::other(failure));
    }
}

impl Drop for SyncState {
    /// Waiters remain only if the journal has stopped with work in its queues.
    fn drop(&mut self) {
        self.waiters.iter().for_each(|waiter| waiter.fail("the journal has stopped"));
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(done) = self.done.get_mut().take() {
            done(self.failure.get_mut().take().map_or(Ok(()), Err));
        }
    }
}
