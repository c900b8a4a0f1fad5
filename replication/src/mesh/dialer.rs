//! The mesh, as one group's openraft network.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use esker_segment::{Payload, Position};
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

use super::Mesh;
use super::line::Line;
use super::message::{RaftRequest, Request, Response};
use crate::marker::Image;
use crate::raft::{self, Snapshot, Types, Vote};
use crate::{GroupId, ReplicaId};

/// Appends of one group to one follower that may await their answers. What comes meanwhile is
/// sent as one.
const APPENDS_IN_FLIGHT_MAX: usize = 8;
/// How long the news of a partition's commit waits for the next append, which would carry it. In a
/// busy group that spares every other message.
const COMMIT_DELAY: Duration = Duration::from_millis(10);
/// A live peer that takes longer has a stuck disk. This stands in for openraft's `soft_ttl`, which
/// follows from an election timeout that is set never to pass.
const RESPONSE_TIME_MAX: Duration = Duration::from_secs(30);
/// Raft keeps the entries that a stream may still send, so a stream can't wait for a peer for ever.
const PEER_WAIT: Duration = Duration::from_secs(1);
/// The pause between knocks grows from 2 ms to about half a second.
const KNOCK_DOUBLINGS_MAX: u32 = 8;

pub struct Dialer {
    pub mesh: Arc<Mesh>,
    pub group: GroupId,
}

impl Dialer {
    fn route(&self, to: ReplicaId, bulk: bool) -> Route {
        Route {
            mesh: self.mesh.clone(),
            group: self.group,
            to,
            bulk,
            is_known: AtomicBool::new(false),
            vain_knocks: AtomicU32::new(0),
        }
    }
}

impl openraft::RaftNetworkFactory<Types> for Dialer {
    type Network = Route;

    async fn new_client(&mut self, to: ReplicaId, (): &()) -> Route {
        self.route(to, true)
    }

    async fn new_heartbeat_client(&mut self, to: ReplicaId, (): &()) -> Route {
        self.route(to, false)
    }
}

pub struct Route {
    mesh: Arc<Mesh>,
    group: GroupId,
    to: ReplicaId,
    /// Whether appends go by the bulk line.
    bulk: bool,
    /// The replica has answered since the last failure.
    is_known: AtomicBool,
    vain_knocks: AtomicU32,
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&error))
}

fn absent() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the replica is not running")
}

impl Route {
    fn line(&self, bulk: bool) -> io::Result<Arc<Line>> {
        let line = self
            .mesh
            .session(self.to, |it| if bulk { it.bulk.clone() } else { it.control.clone() });
        line.ok_or_else(absent)
    }

    async fn ask(&self, bulk: bool, request: RaftRequest) -> io::Result<Response> {
        let (line, request) = (self.line(bulk)?, Request::Raft(self.group, self.to, request));
        timeout(RESPONSE_TIME_MAX, line.ask(&request)).await?
    }

    /// Makes sure that the replica runs, before megabytes are sent to it.
    async fn knock(&self) -> io::Result<()> {
        let (mut changes, is_live) = (self.mesh.watch(), || self.mesh.is_live(self.to));
        if !is_live() {
            // Even if it comes back, Raft has to choose anew: by then a snapshot may do.
            self.is_known.store(false, Relaxed);
            timeout(PEER_WAIT, changes.wait_for(|()| is_live()).map(drop)).await.ok();
            return Err(absent());
        }
        if !self.is_known.load(Relaxed) {
            let Ok(Response::Present) = self.ask(false, RaftRequest::Knock).await else {
                // openraft backs off inside the stream of appends, which is not polled before this.
                let doublings = self.vain_knocks.fetch_add(1, Relaxed).min(KNOCK_DOUBLINGS_MAX);
                sleep(Duration::from_millis(2 << doublings)).await;
                return Err(absent());
            };
            self.vain_knocks.store(0, Relaxed);
            self.is_known.store(true, Relaxed);
        }
        Ok(())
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
        match self.ask(false, request).await.map_err(unreachable)? {
            Response::Voted { vote, last, granted } => {
                Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), granted))
            }
            _ => Err(unreachable(absent())),
        }
    }

    async fn send_append(
        &self,
        append: AppendEntriesRequest<Types>,
    ) -> io::Result<impl Future<Output = io::Result<StreamAppendResult<Types>>> + use<>> {
        let (after, last) = (append.prev_log_id, append.entries.last().map(|entry| entry.log_id));
        let (entries, payloads) = (append.entries.into_iter().map(|entry| raft::stored(entry).0))
            .map(|entry| {
                let (is_batch, bytes) =
                    (matches!(entry.payload, Payload::Batch(_)), entry.payload.bytes());
                ((entry.term, is_batch, bytes.len() as u32), bytes.clone())
            })
            .unzip();
        let (vote, commit) = (append.vote.into(), append.leader_commit.map(Into::into));
        let request = RaftRequest::Append { vote, after: after.map(Into::into), commit, entries };
        let (line, request) = (self.line(self.bulk)?, Request::Raft(self.group, self.to, request));
        // Other groups' unanswered appends can leave the connection without room for this one.
        let response = timeout(RESPONSE_TIME_MAX, line.send(&request, payloads)).await??;
        Ok(async move {
            match (timeout(RESPONSE_TIME_MAX, response).await??, after) {
                (Response::Appended, _) => Ok(Ok(last.or(after))),
                (Response::Conflict, Some(after)) => Ok(Err(StreamAppendError::Conflict(after))),
                (Response::Ballot(vote), _) => Ok(Err(StreamAppendError::HigherVote(vote.into()))),
                _ => Err(absent()),
            }
        })
    }
}

/// An append without entries says nothing that the next one does not.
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

impl NetStreamAppend<Types> for Route {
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
        let route = &*self;
        let responses = async move {
            let reachable = if route.bulk { route.knock().await } else { Ok(()) };
            if let Err(error) = reachable {
                return stream::iter([Err(unreachable(error))]).left_stream();
            }
            let appends = match route.bulk && matches!(route.group, GroupId::Partition(_)) {
                true => stream::unfold(appends.fuse(), next_worth_sending).left_stream(),
                false => appends.right_stream(),
            };
            let sent = appends.then(move |append| route.send_append(append));
            let doubt = |_: &io::Error| route.is_known.store(false, Relaxed);
            let answered = sent.map(move |sent| {
                async move { sent?.await }.inspect_err(doubt).map_err(unreachable)
            });
            answered.buffered(APPENDS_IN_FLIGHT_MAX).right_stream()
        };
        std::future::ready(Ok(responses.flatten_stream().boxed())).boxed()
    }
}

impl NetVote<Types> for Route {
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

impl NetSnapshot<Types> for Route {
    type SnapshotData = (Position, Image);

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (base, image) = snapshot.snapshot;
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            response = self.ask(true, RaftRequest::Snapshot { vote: vote.into(), base, image }) => {
                match response.map_err(unreachable)? {
                    Response::Ballot(vote) => Ok(SnapshotResponse::new(vote.into())),
                    _ => Err(unreachable(absent()).into()),
                }
            }
        }
    }
}

impl NetTransferLeader<Types> for Route {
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

impl NetBackoff<Types> for Route {
    fn backoff(&self) -> Option<openraft::network::Backoff> {
        None
    }
}
