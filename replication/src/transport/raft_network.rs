//! Adapts the transport to openraft's network traits, for one Raft group.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use esker_segment::{Payload, Position};
use esker_types::RaftGroup;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::connection::PeerConnection;
use super::handlers::LocalReplica;
use super::state::Transport;
use crate::ReplicaId;
use crate::marker::SnapshotState;
use crate::message::{RaftRequest, Request, Response};
use crate::raft::{self, Ballot, Snapshot, Types, Vote};

/// How many appends of one Raft group to one follower may await their answers. Entries that arrive
/// meanwhile are sent as one append.
const APPENDS_IN_FLIGHT_MAX: usize = 8;
/// How long a partition's new commit index waits for the next append, which would carry it. In a
/// busy partition, that halves the number of messages.
const COMMIT_DELAY: Duration = Duration::from_millis(10);
/// How long a request waits for its response. A live peer that takes longer has a stuck disk. The
/// timeout that openraft offers (`soft_ttl`) can't be used: it is derived from the election
/// timeout, which is set to a century.
pub(super) const RESPONSE_TIME_MAX: Duration = Duration::from_secs(30);
/// How long a stream of appends waits for a peer that is down or full. openraft purges no entry that
/// an open stream may still send, so an endless wait would keep those entries on the disk.
const PEER_WAIT: Duration = Duration::from_secs(1);
/// How often an append that waits for a throttle checks whether it still has to.
const THROTTLED_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The pause between probes grows from 2 ms to about half a second.
const PROBE_DOUBLINGS_MAX: u32 = 8;

pub struct RaftNetwork {
    pub transport: Arc<Transport>,
    pub group: RaftGroup,
}

impl RaftNetwork {
    /// Heartbeats must not wait behind entries, so their client is not `bulk`.
    pub fn client(&self, to: ReplicaId, bulk: bool) -> PeerClient {
        PeerClient {
            transport: self.transport.clone(),
            group: self.group,
            to,
            bulk,
            is_probed: AtomicBool::new(false),
            may_be_throttled: AtomicBool::new(matches!(self.group, RaftGroup::Partition(_))),
            failed_probes: AtomicU32::new(0),
        }
    }
}

pub struct PeerClient {
    transport: Arc<Transport>,
    group: RaftGroup,
    to: ReplicaId,
    /// Whether appends go by the bulk connection.
    bulk: bool,
    /// The replica has answered a probe since the last failure, so the next stream needs no probe.
    is_probed: AtomicBool,
    /// The replica is a partition's, and has not been seen to be a voter.
    may_be_throttled: AtomicBool,
    failed_probes: AtomicU32,
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&error))
}

fn absent() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the replica is not running")
}

fn withheld() -> io::Error {
    io::Error::new(io::ErrorKind::StorageFull, "the follower's disk is full")
}

impl PeerClient {
    fn connection(&self, bulk: bool) -> io::Result<Arc<PeerConnection>> {
        let connection = self.transport.session(self.to, |it| {
            if bulk { it.bulk_for(self.group).clone() } else { it.control.clone() }
        });
        connection.ok_or_else(absent)
    }

    async fn ask(&self, bulk: bool, request: RaftRequest) -> io::Result<Response> {
        let (connection, request) =
            (self.connection(bulk)?, Request::Raft(self.group, self.to, request));
        timeout(RESPONSE_TIME_MAX, connection.ask(&request)).await?
    }

    /// This node's replica, if it withholds entries from the peer.
    fn withholding_leader(&self) -> Option<Arc<dyn LocalReplica>> {
        if !self.transport.is_full(self.to) {
            return None;
        }
        self.transport.replica(self.group).filter(|leader| leader.withholds_from(self.to))
    }

    /// Makes sure that the replica runs and has room, before megabytes are sent to it.
    async fn probe(&self) -> io::Result<()> {
        let (mut changes, is_live) = (self.transport.watch(), || self.transport.is_live(self.to));
        if !is_live() {
            // Fail even if the peer returns, so that Raft decides again what to send: by then a
            // snapshot may be enough.
            self.is_probed.store(false, Relaxed);
            timeout(PEER_WAIT, changes.wait_for(|()| is_live()).map(drop)).await.ok();
            return Err(absent());
        }
        if !self.is_probed.load(Relaxed) {
            let Ok(Response::Present) = self.ask(false, RaftRequest::Probe).await else {
                // openraft applies its back-off when its stream of appends is polled, which happens
                // only after a probe has succeeded. So a failed probe has to sleep here.
                let doublings = self.failed_probes.fetch_add(1, Relaxed).min(PROBE_DOUBLINGS_MAX);
                sleep(Duration::from_millis(2 << doublings)).await;
                return Err(absent());
            };
            self.failed_probes.store(0, Relaxed);
            self.is_probed.store(true, Relaxed);
        }
        if let Some(leader) = self.withholding_leader() {
            leader.update_full_follower(self.to).await;
            sleep(PEER_WAIT).await;
            return Err(withheld());
        }
        Ok(())
    }

    /// The machine is encoded only once the replica is known to run, because openraft tries a
    /// follower that is down again and again.
    async fn send_snapshot(&self, vote: Ballot, base: Position) -> io::Result<Ballot> {
        self.is_probed.store(false, Relaxed);
        self.probe().await?;
        let _permit = match self.group {
            RaftGroup::Shard(_) => self.transport.shard_snapshots.acquire().await.ok(),
            _ => None,
        };
        let replica = self.transport.replica(self.group).ok_or_else(absent)?;
        let image = replica.snapshot(self.to, vote.0, base).await?;
        let request = move |image, chunks| RaftRequest::Snapshot { vote, base, image, chunks };
        match self.transport.send_image((self.group, self.to), vote.0, image, request).await? {
            Response::CurrentVote(vote) => Ok(vote),
            _ => Err(absent()),
        }
    }

    async fn ask_vote(
        &self,
        request: VoteRequest<Types>,
        pre: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let request = RaftRequest::Vote {
            vote: request.vote.into(),
            last: request.last_log_id.map(Into::into),
            pre,
        };
        let response = self.ask(false, request).await;
        if !matches!(response, Ok(Response::Voted { granted: true, .. }))
            && let Some(candidate) = self.transport.replica(self.group)
        {
            candidate.on_vote_refused(self.to);
        }
        match response.map_err(unreachable)? {
            Response::Voted { vote, last, granted } => {
                Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), granted))
            }
            _ => Err(unreachable(absent())),
        }
    }

    /// Waits for both nodes' throttles. Only a learner is throttled, and the wait ends if it becomes
    /// a voter, because commits may need it from then on.
    ///
    /// openraft purges no entry that an open stream may still send. So the wait fails once the
    /// append's first entry is released, and the learner then gets a snapshot.
    async fn await_throttles(&self, first_index: u64, size_bytes: u32) -> io::Result<()> {
        let replica = self.transport.replica(self.group).ok_or_else(absent)?;
        if replica.is_voter(self.to) {
            self.may_be_throttled.store(false, Relaxed);
            return Ok(());
        }
        let admitted = async {
            self.transport.leader_throttle.admit(size_bytes).await;
            let request = Request::Admit(size_bytes);
            while !matches!(self.connection(false)?.ask(&request).await?, Response::Admitted) {}
            Ok(())
        };
        let exempted = async {
            loop {
                sleep(THROTTLED_POLL_INTERVAL).await;
                if replica.is_voter(self.to) {
                    return Ok(());
                }
                if replica.is_released(first_index) {
                    return Err(io::Error::other("the entries were released meanwhile"));
                }
            }
        };
        tokio::select! {
            biased;
            admitted = admitted => admitted,
            exempted = exempted => exempted,
        }
    }

    async fn send_append(
        &self,
        append: AppendEntriesRequest<Types>,
    ) -> io::Result<impl Future<Output = io::Result<StreamAppendResult<Types>>> + use<>> {
        let (after, last) = (append.prev_log_id, append.entries.last().map(|entry| entry.log_id));
        let (entries, payloads): (Vec<_>, _) =
            (append.entries.into_iter().map(|entry| raft::stored(entry).0))
                .map(|entry| {
                    let (is_batch, bytes) =
                        (matches!(entry.payload, Payload::Batch(_)), entry.payload.bytes());
                    ((entry.term, is_batch, bytes.len() as u32), bytes.clone())
                })
                .unzip();
        let first_index = after.map_or(0, |after| after.index + 1);
        // openraft would keep a stream that is stuck at damage open for good, and send no snapshot.
        if self.bulk
            && entries.is_empty()
            && let Some(replica) = self.transport.replica(self.group)
            && replica.is_unsendable(first_index)
            && replica.is_released(first_index)
        {
            return Err(io::Error::other("the next entry is damaged, and has been released"));
        }
        // The wait for room is in `probe`, where the stream holds no entries in memory.
        if !entries.is_empty() && self.withholding_leader().is_some() {
            return Err(withheld());
        }
        if self.may_be_throttled.load(Relaxed) && !entries.is_empty() {
            let size_bytes = entries.iter().map(|(_, _, size_bytes)| size_bytes).sum();
            Box::pin(self.await_throttles(first_index, size_bytes)).await?;
        }
        let (vote, commit) = (append.vote.into(), append.leader_commit.map(Into::into));
        let request = RaftRequest::Append { vote, after: after.map(Into::into), commit, entries };
        let (connection, request) =
            (self.connection(self.bulk)?, Request::Raft(self.group, self.to, request));
        // Other Raft groups' unanswered appends can leave the connection without room for this one.
        let response = timeout(RESPONSE_TIME_MAX, connection.send(&request, payloads)).await??;
        Ok(async move {
            match (timeout(RESPONSE_TIME_MAX, response).await??, after) {
                (Response::Appended, _) => Ok(Ok(last.or(after))),
                (Response::Conflict, Some(after)) => Ok(Err(StreamAppendError::Conflict(after))),
                (Response::CurrentVote(vote), _) => {
                    Ok(Err(StreamAppendError::HigherVote(vote.into())))
                }
                _ => Err(absent()),
            }
        })
    }
}

/// The next append, skipping any empty append that another one follows within [`COMMIT_DELAY`].
async fn next_worth_sending<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin>(
    mut appends: S,
) -> Option<(S::Item, S)> {
    let mut append = appends.next().await?;
    let deadline = Instant::now() + COMMIT_DELAY;
    while append.entries.is_empty()
        && let Ok(Some(next)) = timeout_at(deadline, appends.next()).await
    {
        append = next;
    }
    Some((append, appends))
}

impl NetStreamAppend<Types> for PeerClient {
    fn stream_append<'s, S>(
        &'s mut self,
        appends: S,
        _: RPCOption,
    ) -> BoxFuture<
        's,
        Result<BoxStream<'s, Result<StreamAppendResult<Types>, RPCError<Types>>>, RPCError<Types>>,
    >
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let client = &*self;
        let responses = async move {
            let reachable = if client.bulk { client.probe().await } else { Ok(()) };
            if let Err(error) = reachable {
                return stream::iter([Err(unreachable(error))]).left_stream();
            }
            let appends = match client.bulk && matches!(client.group, RaftGroup::Partition(_)) {
                true => stream::unfold(appends.fuse(), next_worth_sending).left_stream(),
                false => appends.right_stream(),
            };
            let sent = appends.then(move |append| client.send_append(append));
            let require_probe = |_: &io::Error| client.is_probed.store(false, Relaxed);
            let answered = sent.map(move |sent| {
                async move { sent?.await }.inspect_err(require_probe).map_err(unreachable)
            });
            answered.buffered(APPENDS_IN_FLIGHT_MAX).right_stream()
        };
        std::future::ready(Ok(responses.flatten_stream().boxed())).boxed()
    }
}

impl NetVote<Types> for PeerClient {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, true).await
    }
}

impl NetSnapshot<Types> for PeerClient {
    type SnapshotData = (Position, SnapshotState);

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (base, _) = snapshot.snapshot;
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot(vote.into(), base) => {
                let vote = sent.map_err(unreachable)?;
                Ok(SnapshotResponse::new(vote.into()))
            }
        }
    }
}

impl NetTransferLeader<Types> for PeerClient {
    async fn transfer_leader(
        &mut self,
        transfer: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (vote, to) = ((*transfer.from_leader()).into(), *transfer.to_node_id());
        let request =
            RaftRequest::Transfer { vote, to, last: transfer.last_log_id().map(|&id| id.into()) };
        match self.ask(false, request).await.map_err(unreachable)? {
            Response::Transferred => Ok(Ok(())),
            _ => Err(unreachable(absent())),
        }
    }
}

impl NetBackoff<Types> for PeerClient {
    fn backoff(&self) -> Option<openraft::network::Backoff> {
        // openraft then uses the back-off in its `Config`.
        None
    }
}
