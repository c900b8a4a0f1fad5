//! The budget of memory mappings for files.
//!
//! A file may have to be synced before it can give up its mapping. So that work is done by threads
//! of its own, which start before the budget is used up. A caller waits for them only when they
//! have fallen behind.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::{Condvar, Mutex};

use super::eviction::EvictionQueue;
use super::handle::FileHandle;
use crate::blocking::block_in_place;

/// Linux's default `vm.max_map_count`.
const LIMIT_DEFAULT: usize = 65_530;
/// A mapping takes at least 256 MiB of addresses, and these take a quarter of all that there are.
const BUDGET_MAX: usize = 1 << 17;
/// Syncs that run at the same time share the flushes of the disk's cache.
const WORKERS_MAX: usize = 16;
/// A caller may hold a lock that a worker's sync needs, so its wait has a limit.
const WAIT_MAX: Duration = Duration::from_secs(1);

/// How many mappings the process's files may have: half of `vm.max_map_count`. The other half is
/// left for threads, buffers and the allocator.
pub fn mapping_budget() -> usize {
    static BUDGET: LazyLock<usize> = LazyLock::new(|| {
        let text = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let limit = text.trim().parse().unwrap_or(LIMIT_DEFAULT);
        BUDGET_MAX.min(limit / 2)
    });
    *BUDGET
}

pub(super) struct MappingCache {
    budget: usize,
    /// It includes the mappings that only their readers still hold.
    live: AtomicUsize,
    /// Each handle that has a mapping.
    queue: EvictionQueue,
    workers: Mutex<usize>,
    progress: Condvar,
}

impl MappingCache {
    pub fn new(budget: usize) -> MappingCache {
        MappingCache {
            budget,
            live: AtomicUsize::new(0),
            queue: EvictionQueue::default(),
            workers: Mutex::new(0),
            progress: Condvar::new(),
        }
    }

    /// Counts a new mapping of `handle`. Call [`MappingCache::make_room`] once its lock is released.
    pub fn admit(&self, handle: &Arc<FileHandle>, is_queued: bool) {
        let live = self.live.fetch_add(1, Relaxed) + 1;
        if !is_queued {
            self.queue.push(handle, live);
        }
    }

    /// Stops counting a mapping that was admitted.
    pub fn release(&self) {
        self.live.fetch_sub(1, Relaxed);
    }

    pub fn is_nearly_full(&self) -> bool {
        self.exceeds(self.high_mark())
    }

    /// Starts to evict if the cache is nearly full, and waits while it is over its budget.
    pub fn make_room(&'static self) {
        self.evict_and_wait_above(self.budget);
    }

    /// For work that is not urgent. It waits sooner, so that it makes no other caller wait.
    pub fn make_spare_room(&'static self) {
        self.evict_and_wait_above(self.high_mark());
    }

    fn evict_and_wait_above(&'static self, count: usize) {
        if !self.is_nearly_full() {
            return;
        }
        let mut workers = self.workers.lock();
        let spawn = || thread::Builder::new().name("unmap".to_owned()).spawn(move || self.work());
        if *workers < WORKERS_MAX && spawn().is_ok() {
            *workers += 1;
        }
        drop(workers);
        if self.exceeds(count) {
            let must_wait = |workers: &mut usize| *workers > 0 && self.exceeds(count);
            block_in_place(|| {
                self.progress.wait_while_for(&mut self.workers.lock(), must_wait, WAIT_MAX);
            });
        }
    }

    fn work(&self) {
        let low_mark = self.budget - self.budget / 4;
        while self.exceeds(low_mark)
            && self.queue.evict_one(FileHandle::take_mapping_was_used, |handle| handle.unmap())
        {
            // With the lock, no waiter is between its check and its sleep.
            let _workers = self.workers.lock();
            self.progress.notify_all();
        }
        *self.workers.lock() -= 1;
        self.progress.notify_all();
    }

    fn high_mark(&self) -> usize {
        self.budget - self.budget / 8
    }

    fn exceeds(&self, count: usize) -> bool {
        self.live.load(Relaxed) > count
    }
}
