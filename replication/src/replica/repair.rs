//! How replicas help a replica whose disk has failed.
//!
//! Entries that are only unreadable are copied from a peer, without involving Raft. That is safe
//! because two logs that contain the same position agree on every entry before it.
//!
//! A replica that has lost entries or its vote has forgotten what it acknowledged, and must not
//! vote as if it had acknowledged nothing. But each acknowledgement went to another member, which
//! remembers it. So, while offline, the replica asks every member for its term and the end of its
//! log. It restarts as if it had voted in the highest term, with the highest end as its
//! [`CatchUpTarget`]. Until its log reaches that target, it does not campaign, and votes only for
//! candidates whose logs have reached it. It is then at least as strict as it would have been
//! without the loss.
//!
//! A replica on a disk that was rolled back does the same, but while it runs, so that several such
//! replicas can answer each other. It takes no entries and gives no vote until it has their
//! answers.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_log::CatchUpTarget;
use esker_segment::{Entry, FileExtent, Payload, Position, batch};
use esker_types::{RaftGroup, Term};
use futures::future::join_all;
use openraft::raft::VoteRequest;
use tokio::time::timeout;

use super::handle::Replica;
use crate::marker::{EntryId, RaftMembers};
use crate::message::{RaftRequest, RecoveryInfo, Response};
use crate::{ReplicaId, Transport, raft};

/// A peer that takes longer is asked again at the next try.
const WAIT_MAX: Duration = Duration::from_secs(2);
/// A copy ends with the entry that passes this size.
const COPY_BYTES: usize = 1 << 20;

async fn ask(
    transport: &Transport,
    group: RaftGroup,
    to: ReplicaId,
    request: RaftRequest,
) -> Option<Response> {
    timeout(WAIT_MAX, transport.ask_replica(group, to, request)).await.ok()?.ok()
}

/// What the live peers' replicas of `group` know.
pub(super) async fn query_peers(
    transport: &Transport,
    group: RaftGroup,
) -> BTreeMap<ReplicaId, RecoveryInfo> {
    let asking = transport.live_peers().into_iter().map(|peer| async move {
        match ask(transport, group, peer, RaftRequest::GetRecoveryInfo).await? {
            Response::RecoveryInfo(info) => Some((peer, info)),
            _ => None,
        }
    });
    join_all(asking).await.into_iter().flatten().collect()
}

impl Replica {
    /// Overwrites the first entries of `damaged` with a peer's copy. Returns whether any peer had a
    /// copy.
    pub async fn repair(&self, damaged: &FileExtent) -> io::Result<bool> {
        let members = self.membership.lock().members.all();
        for peer in members.into_iter().filter(|id| *id != self.transport.me()) {
            let request = RaftRequest::Copy { from: damaged.start().index, until: damaged.end() };
            if let Some(Response::Copied(copy)) =
                ask(&self.transport, self.group, peer, request).await
                && let Some(entries) = copy.into_iter().map(checked).collect::<Option<Vec<_>>>()
            {
                return damaged.repair(&entries).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Whether it leads, and can commit nothing until it has sent entry `index`.
    pub fn is_blocked_by_entry(&self, index: u64) -> bool {
        let leads =
            self.transport.leader(self.group).is_some_and(|it| it.node == self.transport.me().node);
        leads && index >= self.core.state.lock().applied.index
    }

    /// Whether the replica has yet to apply all that it may have applied before it was damaged.
    pub fn is_recovering(&self) -> bool {
        let state = self.core.state.lock();
        state.log.catch_up_target_at(state.applied).is_some()
    }

    /// Whether the replica may vote for a candidate whose log ends with `last`. `None` is an empty
    /// log, which gets a vote only if the replica has no catch-up target.
    pub(crate) fn may_vote_for(&self, last: Option<EntryId>) -> bool {
        let end =
            last.map(|EntryId(term, index)| CatchUpTarget { term, index: index.saturating_add(1) });
        let target = self.transport.catch_up_target(self.group);
        let log = self.log();
        let target = target.filter(|target| CatchUpTarget::from(log.end()) < *target);
        !self.transport.must_query_peers(self.group) && end >= log.catch_up_target().max(target)
    }

    /// Whether the replica may be a candidate: it has no catch-up target left to reach or to learn,
    /// and is not known to lack committed entries.
    pub(crate) fn is_fit_to_lead(&self) -> bool {
        self.may_vote_for(None) && !self.lacks_committed_entries()
    }

    /// Whether a partition's state shows that its log lacks committed entries. It can win an election
    /// only after a majority has lost them, by a rollback or with write caching. It would then take new
    /// records for the ones that its state reflects, which may count as uploaded or aborted.
    pub(super) fn lacks_committed_entries(&self) -> bool {
        let state = self.core.state.lock();
        self.is_partition() && state.is_state_ahead_of(state.log.end())
    }

    /// Whether the node's disk was rolled back, and this replica has yet to catch up.
    pub fn is_behind_peers(&self) -> bool {
        self.transport.is_rolled_back() && self.leading().is_none() && !self.may_vote_for(None)
    }

    /// Asks the other members for the term and the log's end that cover all that this replica may
    /// have promised before its disk was rolled back. It changes nothing unless all have answered.
    pub(super) async fn query_peers_after_rollback(self: Arc<Self>) {
        let (me, mut infos) = (self.transport.me(), query_peers(&self.transport, self.group).await);
        let Some(Response::RecoveryInfo(own)) = self.recovery_info().await else { return };
        let (own_term, own_end) = (own.term, own.end);
        let is_latest = infos.values().all(|it| CatchUpTarget::from(it.end) <= own_end.into());
        let is_only_voter = is_latest && own.members.voters.contains(&[me].into());
        infos.insert(me, own);
        let (term, target) = match recovery_target(me, &infos) {
            Ok(settled) => settled,
            Err(_) if is_only_voter => (own_term, own_end.into()),
            Err(_) => return,
        };
        if term > own_term {
            // It may have voted in that term, so it must not vote there again.
            let request = VoteRequest {
                vote: raft::Vote::new(term.0, u64::MAX.into()),
                last_log_id: raft::log_id_before(own_end),
                leadership_transfer: true,
            };
            let Some(instance) = self.awake().await else { return };
            if !instance.raft.vote(request).await.is_ok_and(|it| it.vote.leader_id.term >= term.0) {
                return;
            }
        }
        self.transport.set_catch_up_target(self.group, target);
        self.probe_leader();
        self.wake_driver();
    }

    pub(crate) fn copy(&self, from: u64, until: Position) -> Option<Response> {
        let log = self.log();
        log.position_at(until.index).ok().filter(|own| *own == until && from < until.index)?;
        let entries = log.entries(from..until.index, COPY_BYTES);
        let entries = entries.inspect_err(|_| self.core.machine.request_maintenance());
        let entries = entries.ok()?.into_iter().map(|entry| {
            (entry.term, matches!(entry.payload, Payload::Batch(_)), entry.payload.bytes().clone())
        });
        Some(Response::Copied(entries.collect()))
    }

    pub(crate) async fn recovery_info(&self) -> Option<Response> {
        let instance = self.awake().await?;
        let members = || {
            instance.raft.with_raft_state(|it| it.membership_state.effective().membership().into())
        };
        let before: RaftMembers = members().await.ok()?;
        let (term, end, catch_up_target) = {
            let log = self.log();
            (log.vote().unwrap_or_default().term, log.end(), log.catch_up_target())
        };
        // Sync before answering. If a crash then lost the entry that became the peer's catch-up
        // target, the Raft group might never elect a leader.
        self.sync().await.ok()?;
        let members = members().await.ok().filter(|after| *after == before)?;
        Some(Response::RecoveryInfo(RecoveryInfo { term, end, members, catch_up_target }))
    }

    /// Asks the leader for a heartbeat. In an idle Raft group, the leader assumes that a follower
    /// still has what it once acknowledged.
    pub(super) fn probe_leader(&self) {
        let (transport, group) = (self.transport.clone(), self.group);
        if let Some(leader) = transport.leader(group).and_then(|leader| transport.live(leader.node))
        {
            tokio::spawn(async move { ask(&transport, group, leader, RaftRequest::Probe).await });
        }
    }
}

fn checked((term, is_batch, bytes): (Term, bool, Bytes)) -> Option<Entry> {
    let payload = match is_batch {
        true => batch::verify(&bytes).ok().map(|_| Payload::Batch(bytes))?,
        false => Payload::Marker(bytes),
    };
    Some(Entry { term, payload })
}

/// The term and the catch-up target that cover everything `me` may have acknowledged, or the reason
/// why they can't be known yet.
pub(super) fn recovery_target(
    me: ReplicaId,
    infos: &BTreeMap<ReplicaId, RecoveryInfo>,
) -> Result<(Term, CatchUpTarget), String> {
    let latest = infos.values().max_by_key(|info| CatchUpTarget::from(info.end));
    let latest = latest.filter(|latest| !latest.members.voters.is_empty());
    let latest = latest.ok_or("no other replica answers")?;
    if latest.members.voters.contains(&[me].into()) {
        return Err("it was the only voter".to_owned());
    }
    // A learner may have become a candidate by an entry that nobody else has.
    // This node's lost disk may still be listed. Nothing was promised to that, and it can't answer.
    let mut members = latest.members.all().into_iter().filter(|id| id.node != me.node);
    // A peer that is itself catching up counts only if the latest log already contains every entry
    // that the peer lost.
    let has_answered =
        |id: &_| infos.get(id).is_some_and(|it| it.catch_up_target <= Some(latest.end.into()));
    if let Some(silent) = members.find(|id| !has_answered(id)) {
        return Err(format!("it waits for the replica on node {}", silent.node));
    }
    let term = infos.values().map(|info| info.term).max().unwrap_or_default();
    Ok((term, latest.end.into()))
}

#[cfg(test)]
mod tests {
    use esker_types::{NodeId, Offset};

    use super::*;

    fn id(node: &i32) -> ReplicaId {
        ReplicaId { node: NodeId(*node), incarnation: 0 }
    }

    /// A peer's node, term, last term, end index and voters.
    type Answer<'a> = (i32, u64, u64, u64, &'a [i32]);

    fn infos(answers: &[Answer<'_>]) -> BTreeMap<ReplicaId, RecoveryInfo> {
        let infos = answers.iter().map(|&(node, term, last_term, index, voters)| {
            let end = Position { index, term: Term(last_term), offset: Offset(0) };
            let voters = vec![voters.iter().map(id).collect()];
            let members = RaftMembers { voters, ..RaftMembers::default() };
            (id(&node), RecoveryInfo { term: Term(term), end, members, catch_up_target: None })
        });
        infos.collect()
    }

    fn settled(answers: &[Answer<'_>]) -> Result<(u64, u64, u64), String> {
        recovery_target(id(&1), &infos(answers))
            .map(|(term, catch_up_target)| (term.0, catch_up_target.term.0, catch_up_target.index))
    }

    #[test]
    fn a_peer_that_is_catching_up_counts_only_if_the_latest_log_reaches_its_target() {
        let mut infos = infos(&[(2, 4, 4, 50, &[1, 2, 3]), (3, 6, 0, 0, &[])]);
        let mut with_target = |index| {
            infos.get_mut(&id(&3)).unwrap().catch_up_target =
                Some(CatchUpTarget { term: Term(4), index });
            recovery_target(id(&1), &infos)
        };
        assert_eq!(with_target(50), Ok((Term(6), CatchUpTarget { term: Term(4), index: 50 })));
        assert_eq!(with_target(51), Err("it waits for the replica on node 3".into()));
    }

    #[test]
    fn a_replica_does_not_wait_for_its_own_nodes_lost_disk() {
        let replacement = ReplicaId { incarnation: 1, ..id(&1) };
        let infos = infos(&[(2, 4, 4, 50, &[1, 2, 3]), (3, 4, 4, 50, &[1, 2, 3])]);
        assert_eq!(
            recovery_target(replacement, &infos),
            Ok((Term(4), CatchUpTarget { term: Term(4), index: 50 }))
        );
    }

    #[test]
    fn a_catch_up_target_needs_an_answer_from_every_member_in_the_latest_log() {
        let (two, three) = ((2, 9, 4, 50, &[1, 2, 3][..]), (3, 5, 5, 40, &[1, 2, 3][..]));
        assert_eq!(settled(&[two, three]), Ok((9, 5, 40)));
        assert_eq!(settled(&[two]), Err("it waits for the replica on node 3".into()));
        let moved = (3, 5, 5, 41, &[1, 3, 4][..]);
        assert_eq!(settled(&[two, moved]), Err("it waits for the replica on node 4".into()));
        assert_eq!(settled(&[(2, 3, 3, 7, &[1, 2])]), Ok((3, 3, 7)));
        assert_eq!(settled(&[(2, 3, 3, 7, &[1])]), Err("it was the only voter".into()));
        assert_eq!(settled(&[]), Err("no other replica answers".into()));
    }
}
