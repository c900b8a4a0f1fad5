//! Which of this node's replicas are damaged, or may be.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use esker_replication::Replica;
use esker_types::RaftGroup;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Notify;

/// A replica is counted once, from its first damage until it has none.
#[derive(Default)]
pub struct DamageTracker {
    pub found: Counter,
    pub repaired: Counter,
    /// Notified when a replica has stopped, so that it is opened again.
    pub replica_stopped: Notify,
    /// Each damaged replica, with the last logged reason why it is not repaired yet.
    damaged: Mutex<BTreeMap<RaftGroup, String>>,
    suspected: Mutex<BTreeSet<RaftGroup>>,
}

impl DamageTracker {
    /// Schedules a repair of the replica, if a read of its log has failed.
    pub fn suspect_if_read_failed(&self, group: RaftGroup, replica: &Replica) {
        if replica.log().has_found_damage() {
            self.suspected.lock().insert(group);
        }
    }

    /// The replicas that are damaged or suspected. Suspicions are forgotten.
    pub fn take_due(&self) -> BTreeSet<RaftGroup> {
        let mut groups = std::mem::take(&mut *self.suspected.lock());
        groups.extend(self.damaged.lock().keys());
        groups
    }

    pub fn damaged_replicas(&self) -> usize {
        self.damaged.lock().len()
    }

    pub fn note_damage(&self, group: RaftGroup, damage: &impl Display) {
        self.damaged.lock().entry(group).or_insert_with(|| {
            self.found.inc();
            tracing::warn!(log = %group, "{damage}");
            String::new()
        });
    }

    pub fn note_repair(&self, group: RaftGroup) {
        if self.damaged.lock().remove(&group).is_some() {
            self.repaired.inc();
            tracing::warn!(log = %group, "the damage is repaired");
        }
    }

    pub fn note_loss(&self, group: RaftGroup, message: String) {
        if let Some(logged) =
            self.damaged.lock().get_mut(&group).filter(|logged| **logged != message)
        {
            tracing::error!(log = %group, "{message}");
            *logged = message;
        }
    }

    /// Forgets the replicas that are no longer this node's.
    pub fn retain(&self, is_held: impl Fn(RaftGroup) -> bool) {
        self.damaged.lock().retain(|group, _| is_held(*group));
    }
}
