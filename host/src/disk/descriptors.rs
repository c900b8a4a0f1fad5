//! The budget of descriptors for files, and the closing of those that are idle.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{io, thread};

use rustix::process::{Resource, getrlimit};

use super::eviction::EvictionQueue;
use super::handle::FileHandle;
use super::lacks_descriptors;
use super::mapping_cache::{MappingCache, mapping_budget};

/// A file gives up its descriptor once it has not been used for one whole interval.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
/// This many stay open even if they are idle. If sockets take all other descriptors, files can still
/// take these from each other.
const RESERVE: usize = 32;

/// Files get half of the limit that the process has when it opens its first file. The other half is
/// left for sockets, directories and the object store.
pub(super) static DESCRIPTORS: LazyLock<DescriptorCache> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let budget = usize::try_from(limit / 2).unwrap_or(usize::MAX);
    let closer = thread::Builder::new().name("close-idle".to_owned());
    if let Err(error) = closer.spawn(keep_closing_idle_files) {
        tracing::warn!(%error, "can't start a thread, so idle files will keep their descriptors");
    }
    DescriptorCache::new(budget, MappingCache::new(mapping_budget()))
});

fn keep_closing_idle_files() {
    loop {
        thread::sleep(IDLE_INTERVAL);
        DESCRIPTORS.close_idle();
    }
}

pub(super) struct DescriptorCache {
    budget: usize,
    open: AtomicUsize,
    /// Each handle that has a descriptor.
    queue: EvictionQueue,
    /// A file that gives up its descriptor mostly takes a mapping instead.
    pub mappings: MappingCache,
}

impl DescriptorCache {
    pub fn new(budget: usize, mappings: MappingCache) -> DescriptorCache {
        let (open, queue) = (AtomicUsize::new(0), EvictionQueue::default());
        DescriptorCache { budget, open, queue, mappings }
    }

    /// Calls `open`. If sockets have taken more than their share, another file makes room.
    pub fn with_room<T>(&self, open: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match open() {
            Err(error) if lacks_descriptors(&error) && self.close_one() => open(),
            opened => opened,
        }
    }

    /// Counts the descriptor that `handle` has just got, and closes others to keep the budget.
    pub fn admit(&'static self, handle: &Arc<FileHandle>) {
        self.queue.push(handle, self.open.fetch_add(1, Relaxed) + 1);
        while self.open.load(Relaxed) > self.budget && self.close_one() {}
        self.mappings.make_room();
    }

    /// Stops counting a descriptor that was admitted.
    pub fn release(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    /// Closes the descriptors that have not been used since the last call.
    fn close_idle(&'static self) {
        for _ in 0..self.queue.count_live() {
            if self.open.load(Relaxed) <= RESERVE {
                return;
            }
            self.queue.offer_first(|handle| !handle.take_was_used() && handle.close_descriptor());
            self.mappings.make_spare_room();
        }
    }

    fn close_one(&self) -> bool {
        self.queue.evict_one(FileHandle::take_was_used, FileHandle::close_descriptor)
    }
}

#[cfg(test)]
mod tests;
