//! The memory that large requests take while they are served.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Room for several requests that list what the cluster stores.
const BUDGET_BYTES_MIN: usize = 16 << 20;
/// The budget has room for at least this many requests. One that needs more than its part is
/// oversize.
const REQUESTS_MIN: usize = 4;
/// An oversize request takes two permits of three. So only one is served at a time, and the next one
/// shows that it waits by taking the third.
const OVERSIZE_PERMITS: u32 = 2;

/// Oversize requests have a queue of their own, so that they delay only each other.
pub struct DecodedMemory {
    /// One permit for each byte.
    ordinary: Arc<Semaphore>,
    ordinary_bytes_max: usize,
    oversize: Arc<Semaphore>,
}

impl DecodedMemory {
    pub fn new(budget_bytes: usize) -> DecodedMemory {
        let budget_bytes = budget_bytes.max(BUDGET_BYTES_MIN);
        DecodedMemory {
            ordinary: Arc::new(Semaphore::new(budget_bytes)),
            ordinary_bytes_max: (budget_bytes / REQUESTS_MIN).min(u32::MAX as usize),
            oversize: Arc::new(Semaphore::new(OVERSIZE_PERMITS as usize + 1)),
        }
    }
}

/// What one connection holds of a [`DecodedMemory`]. Clones share it, and the last one releases it.
#[derive(Clone, Default)]
pub struct MemoryShare(Arc<Mutex<Option<OwnedSemaphorePermit>>>);

impl MemoryShare {
    /// Any earlier share must have been released.
    pub async fn acquire(&self, memory: &DecodedMemory, size_bytes: usize) {
        let (permits, count) = match size_bytes <= memory.ordinary_bytes_max {
            true => (&memory.ordinary, size_bytes as u32),
            false => (&memory.oversize, OVERSIZE_PERMITS),
        };
        let permit = permits.clone().acquire_many_owned(count).await;
        *self.0.lock() = permit.ok();
    }

    pub fn release(&self) {
        *self.0.lock() = None;
    }

    /// Whether other requests may be waiting for this share. A waiter takes all the free permits.
    pub fn is_wanted(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|permit| permit.semaphore().available_permits() == 0)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn each_kind_of_request_waits_only_for_its_own_kind() {
        let memory = DecodedMemory::new(0);
        let ordinary_bytes = BUDGET_BYTES_MIN / REQUESTS_MIN;
        // The first round's shares are still held during the second.
        let mut held = Vec::new();
        for (size_bytes, count) in [(ordinary_bytes + 1, 1), (ordinary_bytes - 1, REQUESTS_MIN)] {
            for _ in 0..count {
                let share = MemoryShare::default();
                assert!(share.acquire(&memory, size_bytes).now_or_never().is_some());
                assert!(!share.is_wanted());
                held.push(share);
            }
            let (holder, next) = (held.pop().unwrap(), MemoryShare::default());
            let mut waiting = Box::pin(next.acquire(&memory, size_bytes));
            assert!(waiting.as_mut().now_or_never().is_none());
            assert!(holder.is_wanted());
            holder.release();
            assert!(waiting.as_mut().now_or_never().is_some());
            held.push(next.clone());
        }
    }
}
