//! How a node learns from its peers that its disk was rolled back.
//!
//! From its own files alone, a disk that was restored from a snapshot looks like the disk of a node
//! that crashed at that moment. So each node saves a counter that rises while its logs are written,
//! and sends the saved value in its pongs. Peers remember the highest value, and repeat it in every
//! hello. A node that is told a higher value than its own has lost writes. The hello precedes every
//! other message, so the node knows this before it answers a vote or an append from that peer.

use std::collections::BTreeMap;

use esker_log::CatchUpTarget;
use esker_types::RaftGroup;

use super::progress_record::{Progress, ProgressTracker};
use super::state::Transport;
use crate::ReplicaId;
use crate::message::Hello;

impl Transport {
    /// Resumes from the stored record. Call it before the transport has any connection.
    pub fn resume_progress(&self, progress: Progress) {
        let saved_counter = progress.counter;
        *self.progress.lock() =
            ProgressTracker { progress, saved_counter, targets: BTreeMap::new() };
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

    /// Whether the Raft group's replica has yet to ask its peers what it may have forgotten.
    pub(crate) fn must_query_peers(&self, group: RaftGroup) -> bool {
        let tracker = self.progress.lock();
        tracker.progress.is_rolled_back && !tracker.targets.contains_key(&group)
    }

    pub(crate) fn catch_up_target(&self, group: RaftGroup) -> Option<CatchUpTarget> {
        self.progress.lock().targets.get(&group).copied()
    }

    pub(crate) fn set_catch_up_target(&self, group: RaftGroup, target: CatchUpTarget) {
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

    pub(super) fn record_peer_counter(&self, from: ReplicaId, counter: u64) {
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
