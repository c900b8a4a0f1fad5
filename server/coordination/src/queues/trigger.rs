//! Starts a round of queue maintenance early.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Lets a queue's first worker start a round. It would otherwise hear of no new record until the next.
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
