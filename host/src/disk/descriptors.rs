//! The budget of descriptors for files, and the choice of which file gives up its own.
//!
//! Files that have a descriptor wait in a queue. While there are too many, the first in the queue
//! closes its descriptor, or goes to the back if it was used since its last turn (the CLOCK
//! algorithm). Only opening a file takes the queue's lock. Using one sets a flag of that file.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::handle::FileHandle;
use super::lacks_descriptors;

/// After this many files in a row were used lately, the next one is closed even if it was too.
const SECOND_CHANCES_MAX: usize = 16;
/// A descriptor can't be closed during a call that uses it. After this many tries, the budget is
/// exceeded until a later open.
const TRIES_MAX: usize = 64;

/// Files get half of the limit that the process has when it opens its first file. The other half is
/// left for sockets, directories and the object store.
pub(super) static DESCRIPTORS: LazyLock<DescriptorCache> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    DescriptorCache::new(usize::try_from(limit / 2).unwrap_or(usize::MAX))
});

pub(super) struct DescriptorCache {
    budget: usize,
    open: AtomicUsize,
    /// Each handle that has a descriptor, and some that have been dropped.
    queue: Mutex<VecDeque<Weak<FileHandle>>>,
}

impl DescriptorCache {
    pub fn new(budget: usize) -> DescriptorCache {
        DescriptorCache { budget, open: AtomicUsize::new(0), queue: Mutex::default() }
    }

    /// Calls `open`. If sockets have taken more than their share, another file makes room.
    pub fn with_room<T>(&self, open: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match open() {
            Err(error) if lacks_descriptors(&error) && self.close_one() => open(),
            opened => opened,
        }
    }

    /// Counts the descriptor that `handle` has just got, and closes others to keep the budget.
    pub fn admit(&self, handle: &Arc<FileHandle>) {
        let open = self.open.fetch_add(1, Relaxed) + 1;
        let mut queue = self.queue.lock();
        // This pass removes at least half of the queue, so its cost for each open is constant.
        if queue.len() > 2 * open {
            queue.retain(|handle| handle.strong_count() > 0);
        }
        queue.push_back(Arc::downgrade(handle));
        drop(queue);
        while self.open.load(Relaxed) > self.budget && self.close_one() {}
    }

    /// Stops counting a descriptor that was admitted.
    pub fn release(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    fn close_one(&self) -> bool {
        for tries in 0..TRIES_MAX {
            let Some(handle) = self.pop() else { break };
            let is_spared = handle.take_was_used() && tries < SECOND_CHANCES_MAX;
            if !is_spared && handle.close_descriptor() {
                return true;
            }
            self.queue.lock().push_back(Arc::downgrade(&handle));
        }
        false
    }

    fn pop(&self) -> Option<Arc<FileHandle>> {
        let mut queue = self.queue.lock();
        std::iter::from_fn(|| queue.pop_front()).find_map(|handle| handle.upgrade())
    }
}

#[cfg(test)]
mod tests;
