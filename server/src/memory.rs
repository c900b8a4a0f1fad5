//! The memory that clients' requests and answers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use esker_host::network::Buffers;
use tokio::sync::Semaphore;

use crate::Limits;

pub struct Memory {
    pub requests: Arc<Buffers>,
    /// Fetches that wait for records, which are far larger than the requests that they came in.
    pub fetches: Budget,
    /// Answers that their clients have yet to read.
    pub answers: Budget,
    /// The bodies of HTTP requests and answers.
    pub http: Arc<Semaphore>,
    /// Batches that have been recompressed, and are not yet committed.
    pub recompressed: Arc<Semaphore>,
}

impl Memory {
    pub fn new(limits: &Limits) -> Memory {
        let budget = || Budget { used_bytes: 0.into(), size_bytes: limits.memory_bytes_max };
        let requests = Buffers::new(limits.request_bytes_max, limits.memory_bytes_max);
        let http = Arc::new(Semaphore::new(
            limits.memory_bytes_max.max(2 * crate::http::REQUEST_BYTES_MAX),
        ));
        let recompressed = Arc::new(Semaphore::new(limits.memory_bytes_max));
        Memory { requests, fetches: budget(), answers: budget(), http, recompressed }
    }
}

/// Counts memory that is already taken. Its holders look at it, to see whether to let go.
pub struct Budget {
    used_bytes: AtomicUsize,
    size_bytes: usize,
}

impl Budget {
    pub fn charge(&self, size_bytes: usize) -> Charge<'_> {
        self.used_bytes.fetch_add(size_bytes, Relaxed);
        Charge { budget: self, size_bytes }
    }

    pub fn is_spent(&self) -> bool {
        self.used_bytes.load(Relaxed) > self.size_bytes
    }
}

pub struct Charge<'a> {
    budget: &'a Budget,
    size_bytes: usize,
}

impl Charge<'_> {
    /// Whether the others have taken the budget that many times over. One alone may pass it.
    pub fn is_beyond(&self, times: usize) -> bool {
        let others_bytes = self.budget.used_bytes.load(Relaxed) - self.size_bytes;
        self.size_bytes > 0 && others_bytes > times * self.budget.size_bytes
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.budget.used_bytes.fetch_sub(self.size_bytes, Relaxed);
    }
}
