//! Answering the Raft requests that other replicas send.

use std::io;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use esker_segment::{Entry, Payload, Position, batch};
use esker_types::Term;
use futures::future::BoxFuture;
use openraft::entry::RaftEntry;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest,
};

use super::handle::Replica;
use crate::ReplicaId;
use crate::marker::{EntryId, SnapshotState};
use crate::message::{RaftRequest, Response};
use crate::raft::{self, Ballot};
use crate::transport::LocalReplica;

impl LocalReplica for Replica {
    fn answer(&self, request: RaftRequest, payload: Bytes) -> BoxFuture<'_, io::Result<Response>> {
        Box::pin(self.answer_raft(request, payload))
    }

    fn on_claim_changed(&self) {
        self.wake_driver();
    }

    fn on_vote_refused(&self, voter: ReplicaId) {
        self.membership.lock().refusals.received_from.insert(voter);
        self.wake_driver();
    }

    fn on_room_changed(&self) {
        self.core.machine.request_maintenance();
        self.wake_driver();
    }

    fn withholds_from(&self, follower: ReplicaId) -> bool {
        self.membership.lock().full_followers.withheld.contains(&follower)
    }

    fn update_full_follower(&self, follower: ReplicaId) -> BoxFuture<'_, ()> {
        Box::pin(self.send_state_if_due(follower))
    }

    fn is_voter(&self, member: ReplicaId) -> bool {
        self.membership.lock().members.is_voter(member)
    }

    fn is_released(&self, index: u64) -> bool {
        index < self.core.state.lock().base.index
    }

    fn is_unsendable(&self, index: u64) -> bool {
        self.core.state.lock().unsendable_index == Some(index)
    }

    fn snapshot(
        &self,
        follower: ReplicaId,
        term: Term,
        base: Position,
    ) -> BoxFuture<'_, io::Result<SnapshotState>> {
        Box::pin(self.durable_snapshot(follower, term, base))
    }
}

impl Replica {
    async fn answer_raft(&self, request: RaftRequest, payload: Bytes) -> io::Result<Response> {
        let _pause = self.pause_direct_appends().await;
        let response = match request {
            RaftRequest::Probe => {
                self.send_heartbeat().await;
                (!self.has_stopped()).then_some(Response::Present)
            }
            RaftRequest::Copy { from, until } => self.copy(from, until),
            RaftRequest::GetRecoveryInfo => self.recovery_info().await,
            RaftRequest::GetExtent => Some(self.extent()),
            RaftRequest::State { vote, base, image, chunks } => {
                match self.transport.snapshot_chunks.complete(self.group, image, chunks) {
                    Some(image) => Box::pin(self.receive_state(vote, base, image)).await?,
                    None => None,
                }
            }
            // After a rollback, the sender may lead an old term that this replica had already left.
            RaftRequest::Append { .. }
            | RaftRequest::GetTerm
            | RaftRequest::SnapshotChunk { .. }
            | RaftRequest::Snapshot { .. }
                if self.transport.must_query_peers(self.group) =>
            {
                None
            }
            RaftRequest::GetTerm => self.current_term(),
            RaftRequest::Vote { last, .. } if !self.may_vote_for(last) => None,
            RaftRequest::Transfer { .. } if !self.is_fit_to_lead() => None,
            RaftRequest::Append { .. }
                if self.is_partition() && self.transport.lacks_space_for(payload.len()) =>
            {
                None
            }
            RaftRequest::Append { vote, after, commit, entries } => {
                if self.is_partition() {
                    self.transport.use_room(payload.len());
                }
                let entries = unpack_entries(vote.0, after, entries, payload)?;
                self.append(vote, after, commit, entries).await?
            }
            RaftRequest::Vote { vote, last, pre: true } => self.pre_vote(vote, last).await,
            RaftRequest::Vote { vote, last, pre: false } => self.vote(vote, last).await,
            RaftRequest::SnapshotChunk { snapshot, position } => {
                let chunks = &self.transport.snapshot_chunks;
                let is_taken = chunks.receive(self.group, snapshot, position, &payload);
                is_taken.then_some(Response::Appended)
            }
            RaftRequest::Snapshot { vote, base, image, chunks } => {
                match self.transport.snapshot_chunks.complete(self.group, image, chunks) {
                    Some(image) => self.install_snapshot(vote, base, image).await?,
                    None => None,
                }
            }
            RaftRequest::Transfer { vote, to, last } => {
                Box::pin(self.transfer(vote, to, last)).await?
            }
        };
        Ok(response.unwrap_or(Response::Absent))
    }

    async fn append(
        &self,
        vote: Ballot,
        after: Option<EntryId>,
        commit: Option<EntryId>,
        entries: Vec<raft::Entry>,
    ) -> io::Result<Option<Response>> {
        // openraft does not validate these ids, and would panic later.
        let named = after.into_iter().chain(entries.iter().map(|it| it.log_id().into()));
        if commit.is_some_and(|commit| named.clone().any(|id| id.displaces(commit))) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.stop_if_contradicted(vote.0, named.chain(commit)).await;
        let append = AppendEntriesRequest {
            vote: vote.into(),
            prev_log_id: after.map(Into::into),
            leader_commit: commit.map(Into::into),
            entries,
        };
        let Some(instance) = self.awake().await else { return Ok(None) };
        let response = instance.raft.append_entries(append).await;
        Ok(response.ok().map(|response| match response {
            AppendEntriesResponse::Success => {
                self.knows_commit_index.store(true, Ordering::Relaxed);
                Response::Appended
            }
            AppendEntriesResponse::HigherVote(vote) => Response::CurrentVote(vote.into()),
            _ => Response::Conflict,
        }))
    }

    async fn install_snapshot(
        &self,
        vote: Ballot,
        base: Position,
        image: SnapshotState,
    ) -> io::Result<Option<Response>> {
        // No leader sends a snapshot from a later term than its own, and openraft would panic on
        // one.
        if base.term > vote.0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.stop_if_contradicted(vote.0, EntryId::before(base)).await;
        // If the log has another entry where the snapshot ends, openraft first drops all that it does
        // not know to be committed. A crash would then lose entries that this replica has
        // acknowledged. An append drops only the entries from the conflict on.
        let has_conflict = self.log().position_at(base.index).is_ok_and(|at| at.term != base.term);
        if has_conflict {
            self.append(vote, EntryId::before(base), None, Vec::new()).await?;
        }
        let Some(instance) = self.awake().await else { return Ok(None) };
        // The task keeps the replica awake until the snapshot is installed, even if this call is
        // cancelled.
        let installing = tokio::spawn(async move {
            instance.raft.install_full_snapshot(vote.into(), raft::snapshot(base, image)).await.ok()
        });
        let installed = installing.await.ok().flatten();
        Ok(installed.map(|response| Response::CurrentVote(response.vote.into())))
    }

    async fn transfer(
        &self,
        vote: Ballot,
        to: ReplicaId,
        last: Option<EntryId>,
    ) -> io::Result<Option<Response>> {
        let Some(instance) = self.awake().await else { return Ok(None) };
        // Raft campaigns only once an append of this leader has shown that the log reaches `last`. A
        // replica that has just woken or opened has had none, so this stands for a heartbeat.
        let (Ballot(_, _, has_won), own_last) = (vote, EntryId::before(self.log().end()));
        if self.is_partition() && to == self.transport.me() && has_won && last == own_last {
            self.append(vote, last, None, Vec::new()).await?;
        }
        let transfer = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
        let handled = instance.raft.handle_transfer_leader(transfer).await;
        Ok(handled.ok().map(|_| Response::Transferred))
    }

    /// See [`super::full_disks`].
    async fn receive_state(
        &self,
        vote: Ballot,
        base: Position,
        image: SnapshotState,
    ) -> io::Result<Option<Response>> {
        if base.term > vote.0 || base.index == 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if !self.is_partition() || self.transport.must_query_peers(self.group) {
            return Ok(None);
        }
        // With an empty append, Raft checks the sender's vote and that this log holds the base. It
        // also learns that the base is committed.
        let last = EntryId::before(base);
        match self.append(vote, last, last, Vec::new()).await? {
            Some(Response::Appended) => {
                self.adopt_state(base, image).await?;
                Ok(Some(Response::Appended))
            }
            Some(Response::Conflict) => self.install_snapshot(vote, base, image).await,
            refusal => Ok(refusal),
        }
    }

    async fn vote(&self, vote: Ballot, last: Option<EntryId>) -> Option<Response> {
        // The candidate has passed a pre-vote or was named by the leader: no lease applies.
        let request = VoteRequest {
            vote: vote.into(),
            last_log_id: last.map(Into::into),
            leadership_transfer: true,
        };
        let instance = self.awake().await?;
        instance.raft.vote(request).await.ok().map(|response| Response::Voted {
            vote: response.vote.into(),
            last: response.last_log_id.map(Into::into),
            granted: response.vote_granted,
        })
    }

    /// Grants what a real vote would, unless a live node already leads the Raft group.
    async fn pre_vote(&self, ballot: Ballot, their_last: Option<EntryId>) -> Option<Response> {
        let vote = Ballot::from(self.read_metrics(|it| it.vote)?);
        let last = EntryId::before(self.log().end());
        let leader = self
            .transport
            .leader(self.group)
            .filter(|leader| leader.term >= vote.0 && leader.node != ballot.1.node);
        if their_last < last {
            self.membership.lock().refusals.has_refused_shorter_log = true;
            self.wake_driver();
        }
        // If this replica leads, send a heartbeat. Either the candidate learns that there is a
        // leader, or its answer carries a later term and deposes this replica.
        self.send_heartbeat().await;
        let granted = leader.is_none() && ballot.0 > vote.0 && their_last >= last;
        Some(Response::Voted { vote, last, granted })
    }
}

/// Cuts an append's payload into entries, and checks all that Raft and the log take on trust.
fn unpack_entries(
    leader_term: Term,
    after: Option<EntryId>,
    layout: Vec<(Term, bool, u32)>,
    mut payload: Bytes,
) -> io::Result<Vec<raft::Entry>> {
    let (mut last_term, mut index) =
        after.map_or((Term(0), 0), |EntryId(term, index)| (term, index.saturating_add(1)));
    let unpack = |(term, is_batch, size_bytes): (Term, bool, u32)| {
        let in_order =
            (last_term..=leader_term).contains(&term) && (!is_batch || term == last_term);
        if !in_order || size_bytes as usize > payload.len() || index >= Position::INDEX_MAX {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let bytes = payload.split_to(size_bytes as usize);
        if is_batch && batch::verify(&bytes).map_err(io::Error::other)?.size_bytes != bytes.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        last_term = term;
        index += 1;
        let payload = if is_batch { Payload::Batch(bytes) } else { Payload::Marker(bytes) };
        raft::entry(index - 1, Entry { term, payload })
    };
    layout.into_iter().map(unpack).collect()
}
