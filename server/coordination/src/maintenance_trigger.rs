//! Starts a round of queue maintenance early.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Lets a queue's first worker start a round. Otherwise the worker would hear of no new record
/// until the next round.
#[derive(Default)]
pub struct MaintenanceTrigger {
    /// The queues whose partitions the feed follows.
    pub(crate) followed: Mutex<BTreeSet<String>>,
    pub(crate) wanted: Notify,
}

impl MaintenanceTrigger {
    pub fn follow(&self, queue: &str) {
        if !self.followed.lock().contains(queue) {
            self.wanted.notify_one();
        }
    }
}
