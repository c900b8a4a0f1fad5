//! The permits that bound the number and the memory of a node's uploads. They are given out in the
//! order in which they were asked for.

use std::sync::atomic::Ordering::Relaxed;

use esker_host::rig::scaled;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::width::{Began, Outcome, Width};
use crate::Store;

/// Memory is counted in KiB, because one request to a semaphore takes at most 2^32 permits.
const KIB: u64 = 1024;

/// What a node's uploads of fragments may take.
#[derive(Clone, Copy, Debug)]
pub struct UploadLimits {
    /// This many uploads may run at once, however the store behaves.
    pub in_flight_min: usize,
    pub in_flight_max: usize,
    /// The size of all the fragments in flight. A fragment that is larger goes alone.
    pub memory_bytes: u64,
}

impl Default for UploadLimits {
    fn default() -> UploadLimits {
        UploadLimits { in_flight_min: scaled(4, 2), in_flight_max: 64, memory_bytes: 1 << 30 }
    }
}

pub struct UploadPermits {
    store: Store,
    /// The permits here and those of the uploads in flight add up to the width and the surplus.
    slots: Semaphore,
    memory: Semaphore,
    memory_kib: u32,
    state: Mutex<PermitState>,
}

struct PermitState {
    width: Width,
    /// The slots that were in use when the width fell, and that are not given out again.
    surplus_slots: usize,
    slow_downs_seen: u64,
}

pub struct UploadPermit<'a> {
    permits: &'a UploadPermits,
    began: Began,
    outcome: Outcome,
    _memory: SemaphorePermit<'a>,
}

impl UploadPermits {
    pub fn new(store: Store, limits: UploadLimits) -> UploadPermits {
        let in_flight_min = limits.in_flight_min.max(1);
        let range = in_flight_min..=limits.in_flight_max.max(in_flight_min);
        let memory_kib = (limits.memory_bytes / KIB).clamp(1, u32::MAX.into()) as u32;
        let state = PermitState {
            width: Width::new(range, Instant::now()),
            surplus_slots: 0,
            slow_downs_seen: store.counters().slow_downs.load(Relaxed),
        };
        UploadPermits {
            store,
            slots: Semaphore::new(in_flight_min),
            memory: Semaphore::new(memory_kib as usize),
            memory_kib,
            state: Mutex::new(state),
        }
    }

    /// How many uploads may run at once now.
    pub fn width(&self) -> usize {
        self.state.lock().width.get()
    }

    /// Waits for the turn of an upload that holds about `size_bytes` in memory.
    pub async fn acquire(&self, size_bytes: u64) -> UploadPermit<'_> {
        let size_kib = size_bytes.div_ceil(KIB).clamp(1, self.memory_kib.into()) as u32;
        let must_wait = self.slots.available_permits() == 0
            || self.memory.available_permits() < size_kib as usize;
        if must_wait {
            self.state.lock().width.note_wait();
        }
        // Memory comes first, so that every slot in use is an upload in flight.
        let memory = self.memory.acquire_many(size_kib).await.expect("it is never closed");
        self.slots.acquire().await.expect("it is never closed").forget();
        let mut state = self.state.lock();
        // The wait may have lasted into another round.
        if must_wait {
            state.width.note_wait();
        }
        let began = state.width.begin(Instant::now());
        UploadPermit { permits: self, began, outcome: Outcome::Unmeasured, _memory: memory }
    }

    fn release(&self, began: Began, mut outcome: Outcome) {
        let mut state = self.state.lock();
        let slow_downs = self.store.counters().slow_downs.load(Relaxed);
        if slow_downs != state.slow_downs_seen {
            state.slow_downs_seen = slow_downs;
            outcome = Outcome::Overloaded;
        }
        let slots = state.width.get() + state.surplus_slots;
        state.width.end(began, outcome, Instant::now());
        // The released slot is one of `slots`, and exists again only if it is added here.
        let (kept, width) = (slots - 1, state.width.get());
        if kept <= width {
            state.surplus_slots = 0;
            self.slots.add_permits(width - kept);
        } else {
            state.surplus_slots = kept - width - self.slots.forget_permits(kept - width);
        }
    }
}

impl UploadPermit<'_> {
    /// Ends the upload, and lets its outcome steer the width. A permit that is only dropped is not
    /// measured.
    pub fn finish(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for UploadPermit<'_> {
    fn drop(&mut self) {
        self.permits.release(self.began, self.outcome);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::Arc;
    use std::time::Duration;

    use futures::FutureExt;
    use futures::future::join_all;
    use object_store::memory::InMemory;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn permits(memory_bytes: u64) -> UploadPermits {
        let store = Store::wrap(Arc::new(InMemory::new()), "memory");
        UploadPermits::new(store, UploadLimits { memory_bytes, ..UploadLimits::default() })
    }

    /// Has 1,000 partitions each upload a fragment, which takes a second. `meanwhile` is called
    /// during each upload. Returns the most uploads that ran at once.
    async fn burst(permits: &UploadPermits, size_bytes: u64, meanwhile: impl Fn()) -> usize {
        let (in_flight, most) = (&Cell::new(0), &Cell::new(0));
        let meanwhile = &meanwhile;
        let uploads = (0..1000).map(|_| async move {
            let permit = permits.acquire(size_bytes).await;
            in_flight.set(in_flight.get() + 1);
            most.set(in_flight.get().max(most.get()));
            tokio::time::sleep(Duration::from_secs(1)).await;
            meanwhile();
            in_flight.set(in_flight.get() - 1);
            permit.finish(Outcome::Stored(size_bytes));
        });
        join_all(uploads).await;
        assert_eq!(permits.slots.available_permits(), permits.width());
        assert_eq!(permits.memory.available_permits(), permits.memory_kib as usize);
        most.get()
    }

    #[tokio::test(start_paused = true)]
    async fn many_partitions_widen_uploads_as_far_as_the_memory_allows() {
        assert_eq!(burst(&permits(1024 * MIB), MIB, || {}).await, 64);
        assert_eq!(burst(&permits(1024 * MIB), 64 * MIB, || {}).await, 16);
        assert_eq!(burst(&permits(MIB), 64 * MIB, || {}).await, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_down_narrows_uploads_even_if_their_retries_succeed() {
        let permits = permits(1024 * MIB);
        burst(&permits, MIB, || {}).await;
        assert!(permits.width() > 16);
        burst(&permits, MIB, || _ = permits.store.counters().slow_downs.fetch_add(1, Relaxed))
            .await;
        assert_eq!(permits.width(), 4);
    }

    #[tokio::test(start_paused = true)]
    async fn a_cancelled_wait_gives_back_its_memory() {
        let permits = permits(5 * MIB);
        let held = join_all((0..4).map(|_| permits.acquire(MIB))).await;
        assert!(permits.acquire(MIB).now_or_never().is_none());
        drop(held);
        assert!(permits.acquire(5 * MIB).now_or_never().is_some());
    }
}
