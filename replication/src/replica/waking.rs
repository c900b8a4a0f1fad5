//! What a dormant replica keeps of its Raft instance, and how a new instance gets back to that state.
//!
//! A leader goes on in its term. After a restart that would be unsafe, because the log may lack
//! entries that the followers have. A dormant replica's log has stayed open, and lacks none.
//!
//! A new instance does not know what its followers hold, and refuses writes until a majority has
//! answered. It would find out by a binary search, with a read of the disk and a round trip for each
//! step. So while a leader wakes, its probes are answered here, for the followers that had
//! acknowledged the whole log. That tells Raft nothing that the old instance did not know, because:
//!
//! - No caller gets the instance until waking is over. So no new entry is acknowledged here, and each
//!   probe that is answered here is older than any read that it could confirm.
//! - Nothing is sent to a peer until waking is over. So the placeholders that the log store gives for
//!   the probes' entries go nowhere.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use esker_segment::Position;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, Stream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::LogIdListOf;
use openraft::{EntryPayload, RaftMetrics, RaftNetworkFactory};
use tokio::sync::watch;

use crate::ReplicaId;
use crate::marker::SnapshotState;
use crate::raft::{Content, Entry, Proposal, Snapshot, Types, Vote};
use crate::transport::{PeerClient, RaftNetwork};

/// The last state of an instance that had applied its whole log.
pub struct Dormant {
    pub metrics: RaftMetrics<Types>,
    /// The term of each entry, so that waking reads no file.
    pub log_ids: LogIdListOf<Types>,
}

pub struct Waking {
    pub dormant: Dormant,
    /// Its sender is dropped if the instance stops first.
    pub is_over: watch::Receiver<bool>,
}

/// Whether a leader knows that `member` holds all that the leader has applied.
pub fn holds_all(metrics: &RaftMetrics<Types>, member: ReplicaId) -> bool {
    let matched = metrics.replication.as_ref().and_then(|all| *all.get(&member)?);
    matched >= metrics.last_applied
}

impl Waking {
    pub fn is_over(&self) -> bool {
        *self.is_over.borrow()
    }

    /// Returns false if the instance has stopped instead.
    pub async fn wait(&self) -> bool {
        let mut is_over = self.is_over.clone();
        is_over.wait_for(|is_over| *is_over).await.is_ok()
    }

    /// Whether the new instance, which reports `metrics`, knows all that the old one did.
    pub fn is_restored_in(&self, metrics: &RaftMetrics<Types>) -> bool {
        let old = &self.dormant.metrics;
        let mut members = old.replication.iter().flat_map(|all| all.keys());
        metrics.last_applied >= old.last_applied
            && members.all(|&id| !holds_all(old, id) || holds_all(metrics, id))
    }

    /// Entries with the right ids and no content. They can be neither stored nor sent.
    pub fn placeholders(&self, indexes: Range<u64>) -> Vec<Entry> {
        let placeholder = |log_id| {
            let proposal = Proposal { content: Content::Announcement, reply: None, pause: None };
            Entry { log_id, payload: EntryPayload::Normal(proposal) }
        };
        indexes.map_while(|index| self.dormant.log_ids.get(index)).map(placeholder).collect()
    }
}

/// The network of an instance that may have to wake first.
pub struct WakingNetwork {
    pub network: RaftNetwork,
    pub waking: Option<Arc<Waking>>,
}

pub struct WakingClient {
    client: PeerClient,
    to: ReplicaId,
    waking: Option<Arc<Waking>>,
}

impl RaftNetworkFactory<Types> for WakingNetwork {
    type Network = WakingClient;

    async fn new_client(&mut self, to: ReplicaId, (): &()) -> WakingClient {
        WakingClient { client: self.network.client(to, true), to, waking: self.waking.clone() }
    }

    async fn new_heartbeat_client(&mut self, to: ReplicaId, (): &()) -> WakingClient {
        WakingClient { client: self.network.client(to, false), to, waking: self.waking.clone() }
    }
}

impl WakingClient {
    fn waking(&self) -> Option<Arc<Waking>> {
        self.waking.clone().filter(|waking| !waking.is_over())
    }
}

fn stopped() -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&io::Error::other("the replica has stopped")))
}

impl NetStreamAppend<Types> for WakingClient {
    fn stream_append<'s, S>(
        &'s mut self,
        mut appends: S,
        option: RPCOption,
    ) -> BoxFuture<
        's,
        Result<BoxStream<'s, Result<StreamAppendResult<Types>, RPCError<Types>>>, RPCError<Types>>,
    >
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let Some(waking) = self.waking() else {
            return self.client.stream_append(appends, option);
        };
        Box::pin(async move {
            let mut unsent = None;
            if holds_all(&waking.dormant.metrics, self.to) {
                let next = tokio::select! {
                    biased;
                    _ = waking.wait() => None,
                    append = appends.next() => Some(append),
                };
                match next {
                    Some(None) => return Ok(stream::empty().boxed()),
                    // Checked after Raft has noted when it sent the append.
                    Some(Some(append)) if !waking.is_over() => {
                        let last = append.entries.last().map(|it| it.log_id).or(append.prev_log_id);
                        let acknowledged = waking.dormant.metrics.last_applied;
                        assert!(last <= acknowledged, "an entry was proposed to a waking leader");
                        return Ok(stream::iter([Ok(Ok(last))]).boxed());
                    }
                    next => unsent = next.flatten(),
                }
            }
            if !waking.wait().await {
                return Err(stopped());
            }
            self.client.stream_append(stream::iter(unsent).chain(appends), option).await
        })
    }
}

impl NetSnapshot<Types> for WakingClient {
    type SnapshotData = (Position, SnapshotState);

    /// A leader that has released its whole log has no entry to probe with, and sends a snapshot.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        if let Some(waking) = self.waking() {
            if holds_all(&waking.dormant.metrics, self.to) {
                return Ok(SnapshotResponse::new(vote));
            }
            if !waking.wait().await {
                return Err(stopped().into());
            }
        }
        self.client.full_snapshot(vote, snapshot, cancel, option).await
    }
}

impl NetVote<Types> for WakingClient {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.client.vote(request, option).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.client.pre_vote(request, option).await
    }
}

impl NetTransferLeader<Types> for WakingClient {
    async fn transfer_leader(
        &mut self,
        transfer: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        self.client.transfer_leader(transfer, option).await
    }
}

impl NetBackoff<Types> for WakingClient {
    fn backoff(&self) -> Option<Backoff> {
        self.client.backoff()
    }
}
