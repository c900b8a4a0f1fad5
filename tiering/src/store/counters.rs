//! What a store has been asked, for metrics and `tier status`.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A bucket's expiry rules run about once a day, so a loss is shown for that long.
const REWRITE_SHOWN: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Put,
    Get,
    List,
    Delete,
}

/// Totals since the store was opened.
#[derive(Debug, Default)]
pub struct Counters {
    pub put: OperationCounters,
    pub get: OperationCounters,
    pub list: OperationCounters,
    pub delete: OperationCounters,
    /// Remote reads that were answered from memory.
    pub cache_hits: AtomicU64,
    /// Remote reads that had to wait for the store.
    pub cache_misses: AtomicU64,
    /// Slow requests that were sent a second time.
    pub hedges: AtomicU64,
    /// Attempts to write that the store answered with Slow Down, even if a retry succeeded.
    pub slow_downs: AtomicU64,
    /// Objects that had vanished from the store, and were written again.
    pub rewritten: AtomicU64,
    last_rewritten: Mutex<Option<(String, Instant)>>,
}

#[derive(Debug, Default)]
pub struct OperationCounters {
    pub requests: AtomicU64,
    pub errors: AtomicU64,
    pub bytes: AtomicU64,
}

impl Counters {
    /// Each operation's counters, under its name.
    pub fn operations(&self) -> [(&'static str, &OperationCounters); 4] {
        [("put", &self.put), ("get", &self.get), ("list", &self.list), ("delete", &self.delete)]
    }

    /// Logs and counts an object that had vanished from the store, and has been written again.
    pub fn rewrote(&self, key: &impl Display) {
        tracing::warn!(
            "the object {key} was missing from the store, and has been written again: find what \
             deletes objects there, such as an expiry rule"
        );
        self.rewritten.fetch_add(1, Relaxed);
        *self.last_rewritten.lock() = Some((key.to_string(), Instant::now()));
    }

    /// The key of the last object that was written again, if that was within a day.
    pub fn recently_rewritten(&self) -> Option<String> {
        let (key, at) = self.last_rewritten.lock().clone()?;
        (at.elapsed() < REWRITE_SHOWN).then_some(key)
    }

    pub(super) fn of(&self, operation: Operation) -> &OperationCounters {
        match operation {
            Operation::Put => &self.put,
            Operation::Get => &self.get,
            Operation::List => &self.list,
            Operation::Delete => &self.delete,
        }
    }
}

impl OperationCounters {
    pub(super) fn began(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub(super) fn failed(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    pub(super) fn moved(&self, size_bytes: u64) {
        self.bytes.fetch_add(size_bytes, Relaxed);
    }
}
