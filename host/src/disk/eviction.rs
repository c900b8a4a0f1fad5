//! The choice of which file gives up a descriptor or a mapping.
//!
//! The files that have one wait in a queue. The first in the queue gives it up, or goes to the back
//! if it was used since its last turn (the CLOCK algorithm). Using a file only sets a flag of that
//! file, and does not take the queue's lock.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::handle::FileHandle;

/// After this many files in a row were used lately, the next one is evicted even if it was too.
const SECOND_CHANCES_MAX: usize = 16;
/// A file can refuse, as it does during a call that uses its descriptor. After this many tries, the
/// budget is exceeded until a later attempt.
const TRIES_MAX: usize = 64;

/// It also holds some handles that have been dropped.
#[derive(Default)]
pub(super) struct EvictionQueue(pub Mutex<VecDeque<Weak<FileHandle>>>);

impl EvictionQueue {
    /// At most `live` of the queued handles have not been dropped.
    pub fn push(&self, handle: &Arc<FileHandle>, live: usize) {
        let mut queue = self.0.lock();
        // This pass removes at least half of the queue, so its cost for each push is constant.
        if queue.len() > 2 * live {
            queue.retain(|handle| handle.strong_count() > 0);
        }
        queue.push_back(Arc::downgrade(handle));
    }

    /// Forgets the handles that have been dropped, and counts the others.
    pub fn count_live(&self) -> usize {
        let mut queue = self.0.lock();
        queue.retain(|handle| handle.strong_count() > 0);
        queue.len()
    }

    /// Returns whether `evict` succeeded for some file.
    pub fn evict_one(
        &self,
        take_was_used: impl Fn(&FileHandle) -> bool,
        evict: impl Fn(&Arc<FileHandle>) -> bool,
    ) -> bool {
        let mut turns = (0..TRIES_MAX).map_while(|tries| {
            self.offer_first(|handle| {
                let is_spared = take_was_used(handle) && tries < SECOND_CHANCES_MAX;
                !is_spared && evict(handle)
            })
        });
        turns.any(|is_evicted| is_evicted)
    }

    /// Calls `evict` for the first file, and moves that file to the back if it returns false.
    /// Returns `None` if the queue is empty.
    pub fn offer_first(&self, evict: impl FnOnce(&Arc<FileHandle>) -> bool) -> Option<bool> {
        let handle = self.pop()?;
        let is_evicted = evict(&handle);
        if !is_evicted {
            self.0.lock().push_back(Arc::downgrade(&handle));
        }
        Some(is_evicted)
    }

    fn pop(&self) -> Option<Arc<FileHandle>> {
        let mut queue = self.0.lock();
        std::iter::from_fn(|| queue.pop_front()).find_map(|handle| handle.upgrade())
    }
}
