//! A file that only grows, with how much of it is durable and who waits for more.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use esker_host::disk::{Disk, File};
use esker_host::rig::planted;
use parking_lot::Mutex;

use super::if_kept;

pub(crate) struct Tracked {
    pub file: Arc<dyn File>,
    pub path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` until the file's name is known to be durable too.
    durable_bytes: Option<u64>,
    /// In a lane, or being synced. One turn at a time keeps a file's waiters in order.
    queued: bool,
    waiters: Vec<Arc<Completion>>,
    failure: Option<String>,
}

impl Tracked {
    pub fn new(file: Arc<dyn File>, path: PathBuf) -> Arc<Tracked> {
        Arc::new(Tracked { file, path, state: Mutex::default() })
    }

    /// For a file that a checkpoint vouches for.
    pub fn assume_durable(&self) {
        self.state.lock().durable_bytes = Some(self.file.size_bytes());
    }

    /// Whether the file has been synced at least once.
    pub fn is_named(&self) -> bool {
        self.unsynced_bytes().is_some()
    }

    pub fn is_durable(&self) -> bool {
        self.unsynced_bytes() == Some(0)
    }

    pub(super) fn unsynced_bytes(&self) -> Option<u64> {
        self.state.lock().durable_bytes.map(|durable| self.file.size_bytes() - durable)
    }

    /// Makes `completion` wait for the file as it is now. Returns whether to put it in a lane.
    pub(super) fn enlist(&self, completion: &Arc<Completion>) -> bool {
        let mut state = self.state.lock();
        if state.durable_bytes == Some(self.file.size_bytes()) {
            return false;
        }
        state.waiters.push(completion.clone());
        !std::mem::replace(&mut state.queued, true)
    }

    pub(super) fn take_turn(self: Arc<Self>) -> Turn {
        let mut state = self.state.lock();
        let range = state.durable_bytes.unwrap_or(0)..self.file.size_bytes();
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        Turn { file: self, range, waiters }
    }

    pub fn sync_in_place(&self, disk: &dyn Disk) -> io::Result<()> {
        let state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(io::Error::other(failure.clone()));
        }
        let named = state.durable_bytes.is_some() || planted("name-not-synced");
        drop(state);
        self.file.sync()?;
        // The directory may be as new as the file. One that has gone holds nothing to keep.
        for directory in self.path.ancestors().skip(1).take(if named { 0 } else { 2 }) {
            if_kept(disk.sync_directory(directory))?;
        }
        Ok(())
    }
}

/// One attempt to make `range` durable, for those who waited when it began.
pub(super) struct Turn {
    pub file: Arc<Tracked>,
    pub range: Range<u64>,
    waiters: Vec<Arc<Completion>>,
}

impl Turn {
    /// Leaves the waiters to the other lane.
    pub fn give_back(self) -> Arc<Tracked> {
        self.file.state.lock().waiters.splice(..0, self.waiters);
        self.file
    }

    /// Answers the waiters. Returns the file if more have come since, and it needs another turn.
    pub fn finish(self, result: io::Result<()>) -> Option<Arc<Tracked>> {
        let mut state = self.file.state.lock();
        match result {
            Ok(()) => {
                assert!(state.durable_bytes <= Some(self.range.end), "a durable length went back");
                state.durable_bytes = Some(self.range.end);
            }
            Err(error) => {
                let failure = (state.failure)
                    .get_or_insert(format!("can't sync {}: {error}", self.file.path.display()));
                self.waiters.iter().for_each(|waiter| waiter.fail(failure));
                state.durable_bytes = None;
            }
        }
        state.queued = !state.waiters.is_empty();
        let again = state.queued;
        drop(state);
        again.then_some(self.file)
    }
}

type Callback = Box<dyn FnOnce(io::Result<()>) + Send>;

/// Calls back when the last file that it waits for lets go of it.
pub(super) struct Completion(Mutex<(Option<Callback>, io::Result<()>)>);

impl Completion {
    pub fn new(done: impl FnOnce(io::Result<()>) + Send + 'static) -> Completion {
        Completion(Mutex::new((Some(Box::new(done)), Ok(()))))
    }

    fn fail(&self, failure: &str) {
        self.0.lock().1 = Err(io::Error::other(failure));
    }
}

impl Drop for State {
    /// Only a journal that stops with work in its lanes leaves waiters.
    fn drop(&mut self) {
        self.waiters.iter().for_each(|waiter| waiter.fail("the journal has stopped"));
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let (Some(done), result) = std::mem::replace(self.0.get_mut(), (None, Ok(()))) {
            done(result);
        }
    }
}
