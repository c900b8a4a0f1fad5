//! A partition's replicas on full disks. The catalog and the shards are small, and use the reserve.
//!
//! A leader [withholds](super::withholding) entries from a full follower. But the trims, uploads and
//! compactions that would free the follower's space are entries too, behind the records that it has
//! no room for. So whenever the leader has released more, it sends that follower its state instead.
//!
//! A follower whose log holds the leader's base keeps its entries, and only takes the state. As after
//! a snapshot, its machine is then ahead of its log. Any other follower installs the state as a
//! snapshot. Raft would not always send one, since a leader learns that a follower needs a snapshot
//! only by sending it entries.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use esker_segment::Position;
use esker_types::{NodeId, RaftGroup, Term};
use openraft::RaftMetrics;
use tokio::time::{Instant, timeout};

use super::handle::Replica;
use super::leadership::Leadership;
use super::withholding::LiveMember;
use crate::ReplicaId;
use crate::marker::{RaftMembers, SnapshotState};
use crate::message::{RaftRequest, Response};
use crate::raft::{Ballot, Types};

const ANSWER_WAIT_MAX: Duration = Duration::from_secs(10);
/// A follower is asked again after this long, in case it has lost the state or never got it.
const REPORT_AGE_MAX: Duration = Duration::from_secs(30);

/// What a leader's driver has decided about full followers, and what those have answered.
#[derive(Default)]
pub(super) struct FullFollowers {
    pub withheld: BTreeSet<ReplicaId>,
    needed: Option<ReplicaId>,
    reports: BTreeMap<ReplicaId, Report>,
}

#[derive(Clone, Copy)]
struct Report {
    end_index: u64,
    /// The leader's base when it asked, and its term if it served by then.
    base: Position,
    leading: Option<Term>,
    at: Instant,
}

impl Replica {
    /// On a leader: a node that is full, and without which nothing commits. Records that are proposed
    /// now would take it further past its limit.
    ///
    /// A full leader names itself unless it is alone. It may send entries to a full follower, on the
    /// grounds that it takes no records.
    pub fn needed_full_node(&self) -> Option<NodeId> {
        let (me, view) = (self.transport.me(), self.membership.lock());
        let leader = || (self.is_full(me) && !view.members.is_only(me)).then_some(me);
        view.full_followers.needed.or_else(leader).map(|id| id.node)
    }

    /// On a leader: the least room among the followers that a new entry would be sent to.
    pub fn least_follower_room_bytes(&self) -> Option<i64> {
        let receivers = {
            let view = self.membership.lock();
            &view.members.all() - &view.full_followers.withheld
        };
        let followers = receivers.into_iter().filter(|id| *id != self.transport.me());
        followers.filter_map(|id| self.transport.room_bytes_of(id)).min()
    }

    pub(super) fn is_partition(&self) -> bool {
        matches!(self.group, RaftGroup::Partition(_))
    }

    /// Whether the member is live, and has no room for this Raft group's entries.
    pub(super) fn is_full(&self, id: ReplicaId) -> bool {
        self.is_partition() && self.transport.is_full(id)
    }

    /// Decides whom to withhold entries from. Returns whether to decide again soon, because a commit
    /// is waiting for the followers that stand in for a full one.
    pub(super) fn update_withholding(
        &self,
        leadership: &mut Leadership,
        metrics: &RaftMetrics<Types>,
        members: &RaftMembers,
        now: Instant,
    ) -> bool {
        let (applied, end) = {
            let state = self.core.state.lock();
            (state.applied, state.log.end())
        };
        let (me, reports) =
            (self.transport.me(), self.membership.lock().full_followers.reports.clone());
        let observe = |id: ReplicaId| {
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
            let reported_index = reports.get(&id).map_or(0, |report| report.end_index);
            LiveMember {
                id,
                is_full: self.is_full(id),
                keeps_pace: leadership.keeps_pace(id, now),
                end_index: matched.map_or(0, |last| last.index + 1).max(reported_index),
            }
        };
        let live = members.all().into_iter().filter(|&id| id != me && self.transport.is_live(id));
        let followers = Vec::from_iter(live.map(observe));
        let leader = LiveMember {
            id: me,
            is_full: self.is_full(me),
            keeps_pace: true,
            end_index: end.index,
        };

        let withholding = &mut leadership.withholding;
        withholding.decide(now, members, leader, &followers);
        let mut view = self.membership.lock();
        for id in withholding.withheld.difference(&view.full_followers.withheld) {
            tracing::debug!(log = %self.group, node = %id.node, "withholding entries from a full follower");
        }
        view.full_followers.withheld.clone_from(&withholding.withheld);
        if view.full_followers.needed != withholding.needed {
            view.full_followers.needed = withholding.needed;
            // Uploads are hurried for a needed follower, which may have been full for long.
            self.core.machine.request_maintenance();
        }
        !withholding.withheld.is_empty() && applied != end
    }

    /// Asks a full follower how far its log goes, and sends it the state if that lets it free space.
    pub(super) async fn send_state_if_due(&self, follower: ReplicaId) {
        let base = self.core.state.lock().base;
        let last = self.membership.lock().full_followers.reports.get(&follower).copied();
        let leading = *self.leading.borrow();
        let is_current = |last: Report| {
            (last.base, last.leading) == (base, leading) && last.at.elapsed() < REPORT_AGE_MAX
        };
        if last.is_some_and(is_current) {
            return;
        }
        let Some(Response::Extent { base: their_base, end }) =
            self.ask_follower(follower, RaftRequest::GetExtent).await
        else {
            return;
        };
        let report = Report { end_index: end.index, base, leading, at: Instant::now() };
        self.membership.lock().full_followers.reports.insert(follower, report);
        self.wake_driver();
        // A leader that serves has applied an entry of its own term. No log that lacks that entry
        // compares as later, so the follower can tell that the state is ahead of its log.
        if let Some(term) = leading
            && has_released_more(base, their_base)
            && let Some((vote, base, image)) = self.state_to_send()
            && self.make_state_durable(term).await
        {
            let request = move |image, chunks| RaftRequest::State { vote, base, image, chunks };
            self.transport.send_image((self.group, follower), vote.0, image, request).await.ok();
        }
    }

    /// `None` unless this replica has won its term, and so may send Raft's messages in it.
    fn state_to_send(&self) -> Option<(Ballot, Position, SnapshotState)> {
        let state = self.core.state.lock();
        let vote = state.vote.filter(|it| it.committed && it.leader_id.voted_for == state.me)?;
        Some((Ballot::from(vote), state.base, self.core.image(&state)))
    }

    async fn ask_follower(&self, follower: ReplicaId, request: RaftRequest) -> Option<Response> {
        let answer = self.transport.ask_replica(self.group, follower, request);
        timeout(ANSWER_WAIT_MAX, answer).await.ok()?.ok()
    }

    pub(super) fn extent(&self) -> Response {
        let state = self.core.state.lock();
        Response::Extent { base: state.base, end: state.log.end() }
    }

    /// Takes the leader's state, and keeps the log. Raft must know that `base` is committed here.
    ///
    /// The state need not be durable yet: the checkpoint that comes before any eviction has it.
    pub(super) async fn adopt_state(&self, base: Position, image: SnapshotState) -> io::Result<()> {
        // The image lacks the memberships that were replaced before its base.
        if !self.await_raft_applied(base).await {
            return Ok(());
        }
        let state = &mut *self.core.state.lock();
        let through = state.through;
        if image.through > through {
            tracing::debug!(log = %self.group, "taking the leader's state without its entries");
            self.core.machine.restore(&image.machine)?;
            self.core.machine.advance(state.applied);
            let later = image.memberships.into_iter().filter(|(id, _)| Some(*id) > through);
            state.memberships.extend(later);
            state.through = image.through;
        }
        Ok(())
    }
}

/// Whether the leader's state may let a follower free space. Offsets don't tell, because compacted
/// blocks take none.
fn has_released_more(leader_base: Position, follower_base: Position) -> bool {
    follower_base.index < leader_base.index
}

#[cfg(test)]
mod tests;
