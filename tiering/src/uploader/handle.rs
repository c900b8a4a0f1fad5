//! How the server talks to a running uploader.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use esker_manifest::Root;
use esker_segment::OpenTransactions;
use esker_types::Offset;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::Error;
use crate::error::Result;

pub const REQUESTS_MAX: usize = 64;

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Request {
    Flush(Offset, Reply<()>),
    Repair(Offset, Reply<bool>),
    CheckRoot(Reply<bool>),
    Recover { start: Offset, restores_originals: bool, reply: Reply<()> },
    EraseTrimmed(Reply<()>),
}

pub struct SweepRequest {
    pub dry_run: bool,
    pub reply: Reply<SweepReport>,
}

/// What a sweep removed, or would have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SweepReport {
    /// The key and size of each object, up to the first 100,000.
    pub objects: Vec<(String, u64)>,
}

/// How an uploader is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The end of the last root that it published, or `None` before the first.
    pub published_end: Option<Offset>,
    /// How long the oldest record that is yet to go up has waited, under this uploader.
    pub lag: Duration,
    /// The error that is blocking the uploader, if any.
    pub last_error: Option<Error>,
}

/// A published root, and how many objects this uploader had named when it was published. Each of
/// those objects is either committed or never will be.
#[derive(Clone)]
pub struct Settled {
    pub root: Arc<Root>,
    /// The transactions that are open at the root's end.
    pub open: OpenTransactions,
    pub names_allocated: u64,
}

pub struct Signals {
    changes: watch::Sender<()>,
    /// The smallest backlog that a loop is waiting for.
    awaited_bytes: AtomicU64,
    pub settled: watch::Sender<Option<Settled>>,
    /// Notified when orphaned objects are known to exist.
    pub has_orphans: Notify,
    /// A sweep has not found the published root in the bucket.
    pub needs_root_check: AtomicBool,
    /// Set once the bucket has shown a root that the replicas do not know.
    pub rolled_back: watch::Sender<Option<Error>>,
    pub backlog_since: Mutex<Option<Instant>>,
    pub last_error: Mutex<Option<Error>>,
}

/// A handle to one uploader. Cheap to clone. It holds no reference to the partition.
#[derive(Clone)]
pub struct Uploader {
    pub(super) signals: Arc<Signals>,
    requests: mpsc::Sender<Request>,
    sweeps: mpsc::Sender<SweepRequest>,
}

impl Uploader {
    pub(super) fn new() -> (Uploader, mpsc::Receiver<Request>, mpsc::Receiver<SweepRequest>) {
        let (requests, request_queue) = mpsc::channel(REQUESTS_MAX);
        let (sweeps, sweep_queue) = mpsc::channel(REQUESTS_MAX);
        let signals = Arc::new(Signals {
            changes: watch::Sender::new(()),
            awaited_bytes: AtomicU64::new(u64::MAX),
            settled: watch::Sender::new(None),
            has_orphans: Notify::new(),
            needs_root_check: AtomicBool::new(false),
            rolled_back: watch::Sender::new(None),
            backlog_since: Mutex::default(),
            last_error: Mutex::default(),
        });
        (Uploader { signals, requests, sweeps }, request_queue, sweep_queue)
    }

    /// Call this after committed records have entered the view. It is one atomic load, unless the
    /// uploader is waiting for a backlog of that size.
    pub fn appended(&self, backlog_bytes: u64) {
        if backlog_bytes >= self.signals.awaited_bytes.load(SeqCst) {
            self.changed();
        }
    }

    /// Call this after the view's log start or settings have changed.
    pub fn changed(&self) {
        self.signals.wake();
    }

    pub fn status(&self) -> Status {
        let settled = self.signals.settled.borrow();
        let published_end = settled.as_ref().map(|settled| settled.root.end_offset());
        let lag = self.signals.backlog_since.lock().map_or(Duration::ZERO, |since| since.elapsed());
        Status { published_end, lag, last_error: self.signals.last_error.lock().clone() }
    }

    /// The end of the last root that it published, and the transactions that are open there.
    pub fn published_end(&self) -> Option<(Offset, OpenTransactions)> {
        let settled = self.signals.settled.borrow();
        settled.as_ref().map(|settled| (settled.root.end_offset(), settled.open.clone()))
    }

    /// Returns once the committed records below `until` are published, with a root that has the
    /// present log start and keeps no more for undo than the partition does.
    /// It waits through an outage, and fails if uploads are off or the store is misconfigured.
    pub async fn flush(&self, until: Offset) -> Result<()> {
        ask(&self.requests, |reply| Request::Flush(until, reply)).await
    }

    /// Moves the log start back to `start`, and perhaps takes compaction back. Flush up to the log
    /// start first.
    pub async fn recover(&self, start: Offset, restores_originals: bool) -> Result<()> {
        ask(&self.requests, |reply| Request::Recover { start, restores_originals, reply }).await
    }

    /// Removes from the first fragment the records that can no longer be read or recovered. Flush
    /// first.
    pub async fn erase_trimmed(&self) -> Result<()> {
        ask(&self.requests, Request::EraseTrimmed).await
    }

    /// Removes the partition's orphans and old roots, or with `dry_run` only lists them.
    pub async fn sweep(&self, dry_run: bool) -> Result<SweepReport> {
        ask(&self.sweeps, |reply| SweepRequest { dry_run, reply }).await
    }

    /// Uploads the fragment that holds `offset` again. Says whether a replica still had it.
    pub async fn repair(&self, offset: Offset) -> Result<bool> {
        ask(&self.requests, |reply| Request::Repair(offset, reply)).await
    }

    /// Looks for the published root in the bucket, and publishes it again if it is missing. Returns
    /// whether it was missing.
    pub async fn check_root(&self) -> Result<bool> {
        ask(&self.requests, Request::CheckRoot).await
    }

    /// Returns only if the bucket turns out to have history that the replicas have forgotten.
    pub async fn rolled_back(&self) -> Error {
        let mut changes = self.signals.rolled_back.subscribe();
        let found = changes.wait_for(Option::is_some).await;
        found.ok().and_then(|error| error.clone()).unwrap_or(Error::Stopped)
    }
}

async fn ask<R, T>(queue: &mpsc::Sender<R>, request: impl FnOnce(Reply<T>) -> R) -> Result<T> {
    let (reply, answer) = oneshot::channel();
    queue.send(request(reply)).await.map_err(|_| Error::Stopped)?;
    answer.await.map_err(|_| Error::Stopped)?
}

impl Signals {
    /// Wakes every loop. Each loop then registers again the backlog that it waits for.
    pub fn wake(&self) {
        self.awaited_bytes.store(u64::MAX, SeqCst);
        self.changes.send_replace(());
    }

    /// Asks for a wake-up once the backlog reaches `backlog_bytes`.
    pub fn wake_at_backlog(&self, backlog_bytes: u64) {
        self.awaited_bytes.fetch_min(backlog_bytes, SeqCst);
    }

    /// Subscribe before taking the view that a wait is based on, so that no change is missed.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }
}
