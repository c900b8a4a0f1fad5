//! The memory that clients' requests and answers share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use esker_host::network::Buffers;

use crate::decoded_memory::DecodedMemory;

pub struct Memory {
    pub requests: Arc<Buffers>,
    /// What large requests take besides their buffers.
    pub decoded: DecodedMemory,
    /// Fetches that wait for records, which are far larger than the requests that they came in.
    pub fetches: Budget,
    /// Answers that their clients have yet to read.
    pub answers: Budget,
}

impl Memory {
    pub fn new(request_bytes_max: usize, memory_bytes_max: usize) -> Memory {
        let budget = || Budget { used_bytes: 0.into(), size_bytes: memory_bytes_max };
        let requests = Buffers::new(request_bytes_max, memory_bytes_max);
        let decoded = DecodedMemory::new(memory_bytes_max);

        Memory { requests, decoded, fetches: budget(), answers: budget() }
    }
}

/// Counts memory that is already allocated. Holders check the budget to see whether they must
/// release theirs.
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
    /// Whether this charge is not zero, and the other holders have used up the budget.
    pub fn is_over_budget(&self) -> bool {
        self.is_beyond(1)
    }

    /// Whether the other holders have taken `times` times the budget. A single holder may exceed
    /// it.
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
