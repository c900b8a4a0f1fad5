//! Finding damage on this node's disk, and making it good.
//!
//! | Module | Job |
//! |---|---|
//! | `scrub` | reads every file, slowly, for ever |
//! | `mend` | writes good entries over those that a read or the scrub has failed on |
//! | `revive` | brings back a replica whose log does not open |

mod mend;
mod revive;
mod scrub;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use esker_replication::{GroupId, Replica};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

pub use revive::{revive, revive_catalog};

use crate::node::Node;

/// Which replicas are damaged. Each is counted once, from its first damage until it has none.
#[derive(Default)]
pub struct Repairs {
    pub found: Counter,
    pub repaired: Counter,
    /// With what was last said of why each is not repaired yet.
    damaged: Mutex<BTreeMap<GroupId, String>>,
    suspected: Mutex<BTreeSet<GroupId>>,
}

impl Repairs {
    /// Has the replica mended, if a read of it has failed.
    pub fn look_at(&self, group: GroupId, replica: &Replica) {
        if replica.log().has_met_damage() {
            self.suspected.lock().insert(group);
        }
    }

    fn take_patients(&self) -> BTreeSet<GroupId> {
        let mut groups = std::mem::take(&mut *self.suspected.lock());
        groups.extend(self.damaged.lock().keys());
        groups
    }

    pub fn damaged_replicas(&self) -> usize {
        self.damaged.lock().len()
    }

    pub fn note_damage(&self, group: GroupId, damage: &impl Display) {
        self.damaged.lock().entry(group).or_insert_with(|| {
            self.found.inc();
            tracing::warn!(log = %group, "{damage}");
            String::new()
        });
    }

    pub fn note_repair(&self, group: GroupId) {
        if self.damaged.lock().remove(&group).is_some() {
            self.repaired.inc();
            tracing::warn!(log = %group, "the damage is repaired");
        }
    }

    fn note_loss(&self, group: GroupId, message: String) {
        if let Some(said) = self.damaged.lock().get_mut(&group).filter(|said| **said != message) {
            tracing::error!(log = %group, "{message}");
            *said = message;
        }
    }

    /// Forgets the replicas that are no longer this node's.
    pub fn retain(&self, is_held: impl Fn(GroupId) -> bool) {
        self.damaged.lock().retain(|group, _| is_held(*group));
    }
}

/// Both read the disk, so they keep off the threads that serve requests.
pub fn start(node: &Arc<Node>) {
    node.spawn_in_background(scrub::run(node.clone()));
    node.spawn_in_background(mend::run(node.clone()));
}
