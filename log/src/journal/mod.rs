//! The journal, which makes all of a node's logs durable, and shares one sync among all waiting
//! writers.
//!
//! A disk completes few syncs a second, however small they are. So small appends, to any number of
//! files, are copied into a journal file and synced together there. The next start replays (redoes)
//! those copies. Large appends are written once, and their own file is synced, which is called a
//! sync in place.
//!
//! There are two journal files, which take turns. When one is full, the files that it holds copies
//! for are synced in place, and it can then be overwritten.
//!
//! Redo is safe to repeat because tracked files only grow, and their names are never used twice.

mod failed;
mod redo;
mod tracked;

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use esker_host::disk::{Disk, File};
use esker_host::{Clock, Random};
use parking_lot::{Condvar, Mutex};

use crate::files::if_exists;
use crate::unreadable::UnreadableLogs;
use redo::Redo;
use tracked::{Completion, SyncAttempt};

pub(crate) use tracked::TrackedFile;

/// A file is queued for the journal if it has up to this many new bytes, which are cheaper to copy
/// than to sync in place.
const SMALL_APPEND_BYTES_MAX: u64 = 128 << 10;
/// The most bytes of one file that are copied at once. A file can grow while it waits in the queue,
/// and is synced in place after all if it grows past this size.
const COPIED_BYTES_MAX: u64 = 4 * SMALL_APPEND_BYTES_MAX;
/// A file whose appends are copied to the journal is also written back to the disk, in steps of
/// this size. Otherwise all its bytes would be written when the journal file is full, and every
/// commit would queue behind them.
const WRITE_BEHIND_BYTES: u64 = 256 << 10;
/// Syncs of separate files overlap a little, and a slow one must not hold up the rest. There is
/// a thread for them for each core, within these limits.
const IN_PLACE_THREADS_MIN: usize = 4;
const IN_PLACE_THREADS_MAX: usize = 32;

/// Makes the files under one directory durable.
pub struct Journal {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) random: Random,
    pub(crate) root: PathBuf,
    redo: Mutex<Redo>,
    /// The files whose new bytes wait to be copied to the journal.
    to_copy: WorkQueue<Arc<TrackedFile>>,
    /// The files that wait to be synced in place.
    in_place: WorkQueue<Job>,
    /// The files whose sync has failed. For these, the page cache may show bytes that the disk will
    /// never have.
    failed: Mutex<BTreeSet<PathBuf>>,
    /// See [`Journal::take_logs_to_reopen`].
    logs_to_reopen: Mutex<BTreeSet<PathBuf>>,
    /// The files that are being synced in place.
    syncing: Mutex<Vec<Arc<TrackedFile>>>,
    pub(crate) unreadable_logs: UnreadableLogs,
    syncs: AtomicU64,
    observer: OnceLock<Box<dyn Fn(Duration) + Send + Sync>>,
    this: Weak<Journal>,
}

enum Job {
    Sync(Arc<TrackedFile>),
    /// Sync the files that the full journal file holds copies for, so that it can be overwritten.
    FreeJournalFile(BTreeSet<PathBuf>),
}

struct WorkQueue<T> {
    queue: Mutex<VecDeque<T>>,
    work: Condvar,
}

impl<T> WorkQueue<T> {
    fn new() -> WorkQueue<T> {
        WorkQueue { queue: Mutex::default(), work: Condvar::new() }
    }

    fn push(&self, item: T) {
        self.queue.lock().push_back(item);
        self.work.notify_one();
    }

    fn wait(&self) {
        self.work.wait_while(&mut self.queue.lock(), |queue| queue.is_empty());
    }
}

impl Journal {
    /// Redoes what the last process left in `root`. Nothing is synced afterwards until
    /// [`Journal::spawn_threads`] or [`Journal::run_pending`] is called.
    pub fn open(
        disk: Arc<dyn Disk>,
        clock: Arc<dyn Clock>,
        random: Random,
        root: &Path,
    ) -> io::Result<Arc<Journal>> {
        let redo = Mutex::new(Redo::recover(&*disk, &random, root)?);
        let (to_copy, in_place) = (WorkQueue::new(), WorkQueue::new());
        let (root, failed, syncs) = (root.to_owned(), Mutex::default(), AtomicU64::new(0));
        Ok(Arc::new_cyclic(|this| Journal {
            disk,
            clock,
            random,
            root,
            redo,
            to_copy,
            in_place,
            failed,
            logs_to_reopen: Mutex::default(),
            syncing: Mutex::default(),
            unreadable_logs: UnreadableLogs::default(),
            syncs,
            observer: OnceLock::new(),
            this: this.clone(),
        }))
    }

    /// Serves syncs on threads of their own, for as long as the process lives.
    pub fn spawn_threads(self: &Arc<Self>) -> io::Result<()> {
        let spawn = |name: &str, work: fn(&Journal)| {
            let journal = self.clone();
            std::thread::Builder::new().name(name.to_owned()).spawn(move || {
                loop {
                    work(&journal);
                }
            })
        };
        spawn("journal", |journal| {
            journal.to_copy.wait();
            journal.run_copies();
        })?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cores.clamp(IN_PLACE_THREADS_MIN, IN_PLACE_THREADS_MAX) {
            spawn("sync", |journal| {
                journal.in_place.wait();
                journal.run_in_place();
            })?;
        }
        Ok(())
    }

    /// Serves all waiting syncs on this thread.
    pub fn run_pending(&self) {
        while self.run_copies() | self.run_in_place() {}
    }

    /// Whether no sync waits to be served.
    pub fn is_idle(&self) -> bool {
        self.to_copy.queue.lock().is_empty() && self.in_place.queue.lock().is_empty()
    }

    /// How many times the disk was asked to sync on behalf of a waiter.
    pub fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }

    /// Registers a function that is told how long each of those syncs takes. Only the first call
    /// has an effect.
    pub fn observe(&self, observer: impl Fn(Duration) + Send + Sync + 'static) {
        self.observer.get_or_init(|| Box::new(observer));
    }

    /// Calls `done`, on any thread, once all that `files` hold now is durable.
    pub(crate) fn sync<'a>(
        &self,
        files: impl IntoIterator<Item = &'a Arc<TrackedFile>>,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        let completion = Arc::new(Completion::new(done));
        for file in files {
            if file.add_waiter(&completion) {
                self.queue(file.clone());
            }
        }
    }

    /// Makes a file whose name starts with `serial`, and that no earlier file had.
    pub(crate) fn create(
        &self,
        directory: &Path,
        serial: u64,
        kind: &str,
    ) -> io::Result<Arc<TrackedFile>> {
        let path = directory.join(format!("{serial:012}-{:016x}.{kind}", self.random.u64()));
        Ok(self.track(self.disk.create(&path)?, path))
    }

    /// Tracks a log's file, and syncs it whenever the disk wants to close it.
    pub(crate) fn track(&self, file: Arc<dyn File>, path: PathBuf) -> Arc<TrackedFile> {
        let tracked = TrackedFile::new(file, path);
        let (journal, file) = (self.this.clone(), Arc::downgrade(&tracked));
        tracked.file.set_sync_hook(Box::new(move || {
            if let (Some(journal), Some(file)) = (journal.upgrade(), file.upgrade()) {
                journal.sync_before_closing(&file);
            }
        }));
        tracked
    }

    /// Opens the files of one `kind` that [`Journal::create`] made, with their serials, in order.
    pub(crate) fn open_all(
        &self,
        directory: &Path,
        kind: &str,
    ) -> io::Result<Vec<(u64, Arc<TrackedFile>)>> {
        let mut files = Vec::new();
        for name in if_exists(self.disk.list(directory))?.unwrap_or_default() {
            let path = directory.join(&name);
            let serial = name.split_once('-').and_then(|(serial, _)| serial.parse().ok());
            if let Some(serial) = serial.filter(|_| path.extension() == Some(kind.as_ref())) {
                files.push((serial, self.track(self.disk.open(&path)?, path)));
            }
        }
        Ok(files)
    }

    /// Overwrites the journal's copies of records with zeros, once their own files are synced. No other
    /// sync waits for it. Returns false if it has to be tried again later.
    pub fn erase_copies(&self) -> io::Result<bool> {
        let erase = |file: &dyn File| {
            file.write_at(&mut [IoSlice::new(&vec![0; file.size_bytes() as usize])], 0)?;
            file.sync()
        };
        let Some(older) = self.redo.lock().reserve_other_file() else {
            // An idle node has no commit that would start the retry.
            let covered = self.redo.lock().take_syncs_to_retry();
            covered.into_iter().for_each(|it| self.in_place.push(Job::FreeJournalFile(it)));
            return Ok(false);
        };
        erase(&*older).inspect_err(|_| self.redo.lock().free_other_file())?;
        let (newer, covered) = self.redo.lock().switch_files(&self.random);
        // After an error, the file may have the only durable copy, and so is never freed.
        if !self.sync_covered(&covered)? {
            self.redo.lock().retry_later(covered);
            return Ok(false);
        }
        let erased = erase(&*newer);
        self.redo.lock().free_other_file();
        erased.map(|()| true)
    }

    /// Removes a file, unless it has gone already.
    pub(crate) fn remove(&self, path: &Path) -> io::Result<()> {
        if_exists(self.disk.remove(path)).map(drop)
    }

    fn queue(&self, file: Arc<TrackedFile>) {
        match file.unsynced_bytes() {
            Some(..=SMALL_APPEND_BYTES_MAX) => self.to_copy.push(file),
            _ => self.in_place.push(Job::Sync(file)),
        }
    }

    /// Serves the small appends that wait, with one sync. Says whether there were any.
    pub fn run_copies(&self) -> bool {
        let files = std::mem::take(&mut *self.to_copy.queue.lock());
        if files.is_empty() {
            return false;
        }
        let mut redo = self.redo.lock();
        let mut attempts = Vec::with_capacity(files.len());
        for file in files {
            let attempt = file.begin_attempt();
            let is_small = attempt.range.end - attempt.range.start <= COPIED_BYTES_MAX;
            if is_small && redo.stage(&self.root, &attempt.file, attempt.range.clone()) {
                attempts.push(attempt);
            } else {
                self.in_place.push(Job::Sync(attempt.give_back()));
            }
        }
        let committed = attempts.is_empty() || self.counted(|| redo.commit()).is_ok();
        if let Some(covered) = redo.rotate(&self.random) {
            self.in_place.push(Job::FreeJournalFile(covered));
        }
        drop(redo);
        // Start the write-back of each step that these appends have completed.
        let round_down = |bytes: u64| bytes - bytes % WRITE_BEHIND_BYTES;
        let completed_steps: Vec<_> = (attempts.iter())
            .map(|attempt| {
                (
                    attempt.file.file.clone(),
                    round_down(attempt.range.start)..round_down(attempt.range.end),
                )
            })
            .filter(|(_, step)| !step.is_empty())
            .collect();
        for attempt in attempts {
            match committed {
                true => self.finish(attempt, Ok(())),
                // The journal's write or sync failed. The appended file may be fine, so try to sync
                // it in place.
                false => self.in_place.push(Job::Sync(attempt.give_back())),
            }
        }
        completed_steps.into_iter().for_each(|(file, step)| file.write_behind(step));
        true
    }

    /// Serves one job from the queue of in-place syncs. Returns whether there was one.
    pub fn run_in_place(&self) -> bool {
        self.run_in_place_where(|_| true)
    }

    /// Serves the first in-place sync whose files all pass `is_ready`. Returns whether there was
    /// one.
    ///
    /// Several threads serve these syncs, so they finish in any order. A test chooses the order
    /// here.
    pub fn run_in_place_where(&self, is_ready: impl Fn(&Path) -> bool) -> bool {
        let mut queue = self.in_place.queue.lock();
        let position = queue.iter().position(|job| match job {
            Job::Sync(file) => is_ready(&file.path),
            Job::FreeJournalFile(covered) => covered.iter().all(|path| is_ready(path)),
        });
        let job = position.and_then(|position| queue.remove(position));
        drop(queue);
        match job {
            None => return false,
            Some(Job::Sync(file)) => {
                let attempt = file.begin_attempt();
                let synced = self.sync_and_record(&attempt.file);
                let result = synced.and_then(|()| attempt.file.verify_synced_entries());
                self.finish(attempt, result);
            }
            Some(Job::FreeJournalFile(covered)) => match self.sync_covered(&covered) {
                Ok(true) => self.redo.lock().free_other_file(),
                Ok(false) => self.redo.lock().retry_later(covered),
                Err(error) => {
                    // The journal file may have the only durable copy of some bytes, so it is never
                    // freed, and the next start replays it. Once the other journal file is full
                    // too, every sync is done in place.
                    tracing::error!(%error, "can't sync the files that the journal covers")
                }
            },
        }
        true
    }

    fn finish(&self, attempt: SyncAttempt, result: io::Result<()>) {
        if let Some(file) = attempt.finish(result) {
            self.queue(file);
        }
    }

    fn counted(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let began = Instant::now();
        let result = sync();
        if let Some(observe) = self.observer.get() {
            observe(began.elapsed());
        }
        self.syncs.fetch_add(1, Ordering::Relaxed);
        result
    }
}
