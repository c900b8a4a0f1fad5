//! The budget of descriptors for files.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use rustix::process::{Resource, getrlimit};

use super::eviction::EvictionQueue;
use super::handle::FileHandle;
use super::lacks_descriptors;
use super::mapping_cache::{MappingCache, mapping_budget};

/// Files get half of the limit that the process has when it opens its first file. The other half is
/// left for sockets, directories and the object store.
pub(super) static DESCRIPTORS: LazyLock<DescriptorCache> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let budget = usize::try_from(limit / 2).unwrap_or(usize::MAX);
    DescriptorCache::new(budget, MappingCache::new(mapping_budget()))
});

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

    fn close_one(&self) -> bool {
        self.queue.evict_one(FileHandle::take_was_used, FileHandle::close_descriptor)
    }
}

#[cfg(test)]
mod tests;
