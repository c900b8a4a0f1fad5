//! How a node learns from its peers that its disk was rolled back.
//!
//! By its own files, a disk that was put back to a snapshot looks like one whose node crashed at
//! that moment. So each node saves a counter that rises while its logs are written, and sends the
//! saved value in its pongs. Peers remember the highest value, and repeat it in every hello. A node
//! that is told of a higher value than it has, has forgotten something. The hello comes before any
//! other message, so the node knows that before it answers a vote or an append from that peer.

use std::collections::BTreeMap;

use esker_log::Debt;
use esker_segment::NodeId;
use serde::{Deserialize, Serialize};

use super::{Hello, Mesh};
use crate::{GroupId, ReplicaId};

/// What a node keeps on its disk to detect rollbacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub counter: u64,
    /// Each peer's incarnation, and the highest counter that was heard from it.
    pub peers: BTreeMap<NodeId, (u32, u64)>,
    /// Some replicas may have forgotten votes or entries, and have not caught up yet.
    pub is_rolled_back: bool,
}

#[derive(Default)]
pub(super) struct Tracker {
    progress: Progress,
    saved_counter: u64,
    /// After a rollback, what each replica that has asked its peers has to catch up with.
    targets: BTreeMap<GroupId, Debt>,
}

impl Mesh {
    /// Goes on from what the disk holds. Call it before the mesh has any connection.
    pub fn resume_progress(&self, progress: Progress) {
        let saved_counter = progress.counter;
        *self.progress.lock() = Tracker { progress, saved_counter, targets: BTreeMap::new() };
    }

    /// What to save next. `has_written` says whether any log has been synced since the last call.
    pub fn advance_progress(&self, has_written: bool) -> Progress {
        // A node without peers has promised them nothing.
        let rises = has_written && !self.live_peers().is_empty();
        let progress = &mut self.progress.lock().progress;
        progress.counter = progress.counter.saturating_add(rises.into());
        progress.clone()
    }

    /// Says that `progress` is durable, so that peers may hear of it.
    pub fn progress_saved(&self, progress: &Progress) {
        self.progress.lock().saved_counter = progress.counter;
    }

    pub fn is_rolled_back(&self) -> bool {
        self.progress.lock().progress.is_rolled_back
    }

    /// Says that every replica has caught up after a rollback.
    pub fn end_rollback(&self) {
        let tracker = &mut *self.progress.lock();
        tracker.progress.is_rolled_back = false;
        tracker.targets.clear();
    }

    /// Whether the group's replica has yet to ask its peers what it may have forgotten.
    pub(crate) fn must_recall(&self, group: GroupId) -> bool {
        let tracker = self.progress.lock();
        tracker.progress.is_rolled_back && !tracker.targets.contains_key(&group)
    }

    pub(crate) fn catch_up_target(&self, group: GroupId) -> Option<Debt> {
        self.progress.lock().targets.get(&group).copied()
    }

    pub(crate) fn set_catch_up_target(&self, group: GroupId, target: Debt) {
        let tracker = &mut *self.progress.lock();
        if tracker.progress.is_rolled_back {
            tracker.targets.insert(group, target);
        }
    }

    pub(super) fn saved_counter(&self) -> u64 {
        self.progress.lock().saved_counter
    }

    pub(super) fn counters_heard(&self) -> Vec<(ReplicaId, u64)> {
        let tracker = self.progress.lock();
        let peers = tracker.progress.peers.iter();
        peers
            .map(|(&node, &(incarnation, counter))| (ReplicaId { node, incarnation }, counter))
            .collect()
    }

    pub(super) fn hear_counter(&self, from: ReplicaId, counter: u64) {
        let peers = &mut self.progress.lock().progress.peers;
        let known = peers.entry(from.node).or_insert((from.incarnation, 0));
        let highest = if known.0 == from.incarnation { known.1.max(counter) } else { counter };
        *known = (from.incarnation, highest);
    }

    /// Compares this node's counter with the one that a peer remembers.
    pub(super) fn check_for_rollback(&self, hello: &Hello) {
        let remembered = hello.counters.iter().find(|(id, _)| *id == self.me);
        let Some(&(_, remembered)) = remembered.filter(|_| self.is_member(hello)) else { return };
        let progress = &mut self.progress.lock().progress;
        if remembered > progress.counter {
            progress.counter = remembered;
            progress.is_rolled_back = true;
        }
    }
}
