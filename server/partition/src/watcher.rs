//! Tells a waiting reader which of its partitions have changed.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use esker_types::PartitionId;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// A partition reports one change, and must then be watched again. A change is a new high
/// watermark, a new leader, new settings or the closing of the replica.
#[derive(Default)]
pub struct Watcher {
    sets: Mutex<Sets>,
    notify: Notify,
}

#[derive(Default)]
struct Sets {
    watched: BTreeSet<PartitionId>,
    changed: BTreeSet<PartitionId>,
}

impl Watcher {
    /// Returns once a partition has changed since this last returned.
    pub async fn notified(&self) {
        self.notify.notified().await;
    }

    /// The partitions that have changed since this was last called.
    pub fn take_changes(&self) -> BTreeSet<PartitionId> {
        std::mem::take(&mut self.sets.lock().changed)
    }
}

/// The watchers of one partition.
#[derive(Default)]
pub(crate) struct Watchers(Vec<(PartitionId, Weak<Watcher>)>);

impl Watchers {
    pub fn add(&mut self, id: PartitionId, watcher: &Arc<Watcher>) {
        if !watcher.sets.lock().watched.insert(id) {
            return;
        }
        // Dead watchers are pruned only when the list is full. Leaving room for as many again as
        // survive keeps the cost of a call constant on average.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, watcher)| watcher.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push((id, Arc::downgrade(watcher)));
    }

    pub fn wake(&mut self) {
        for (id, watcher) in self.0.drain(..) {
            let Some(watcher) = watcher.upgrade() else { continue };
            let mut sets = watcher.sets.lock();
            sets.watched.remove(&id);
            sets.changed.insert(id);
            watcher.notify.notify_one();
        }
    }
}

impl Drop for Watchers {
    /// A watcher that came after the replica was closed must be able to watch its successor.
    fn drop(&mut self) {
        self.wake();
    }
}

#[test]
fn a_watcher_hears_once_of_each_partition_that_changes() {
    let [first, second] = [0, 1].map(|index| PartitionId { topic: Default::default(), index });
    let (watcher, [mut of_first, mut of_second]) =
        (Arc::new(Watcher::default()), [(); 2].map(|()| Watchers::default()));
    (0..2).for_each(|_| of_first.add(first, &watcher));
    of_second.add(second, &watcher);
    assert_eq!(of_first.0.len(), 1);

    of_first.wake();
    assert_eq!(watcher.take_changes(), [first].into());
    of_first.wake();
    drop(of_second);
    assert_eq!(watcher.take_changes(), [second].into());
}
