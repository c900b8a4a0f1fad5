//! What a store has been asked, for metrics and `tier status`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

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
