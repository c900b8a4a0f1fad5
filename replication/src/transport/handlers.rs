//! What the transport hands incoming requests to.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_segment::Position;
use esker_types::Term;
use futures::future::BoxFuture;

use crate::ReplicaId;
use crate::marker::SnapshotState;
use crate::message::{Hello, RaftRequest, Response};

/// Answers the calls that the layer above makes between nodes. It is also called for nodes that are
/// not members, which is how they join.
pub trait Service: Send + Sync + 'static {
    fn call(self: Arc<Self>, from: Hello, request: Bytes) -> BoxFuture<'static, Bytes>;
}

/// A replica that runs on this node, as the transport sees it.
pub trait LocalReplica: Send + Sync + 'static {
    /// Answers a peer's request. `payload` holds an append's entries, or a chunk of a snapshot. An
    /// error closes the connection.
    fn answer(&self, request: RaftRequest, payload: Bytes) -> BoxFuture<'_, io::Result<Response>>;

    /// Called when a peer starts, changes or withdraws its claim to lead the replica's Raft group.
    fn on_claim_changed(&self);

    /// Called when a voter has not granted this replica's vote or pre-vote, or could not be asked.
    fn on_vote_refused(&self, voter: ReplicaId);

    /// Called on a leader when some node's disk has filled up, or has room again.
    fn on_room_changed(&self);

    /// Whether the replica leads, and sends no entries to this follower because its disk is full.
    fn withholds_from(&self, follower: ReplicaId) -> bool;

    /// Tells such a follower what it may remove from its disk, unless it has been told already.
    fn update_full_follower(&self, follower: ReplicaId) -> BoxFuture<'_, ()>;

    fn is_voter(&self, member: ReplicaId) -> bool;

    /// Whether a snapshot can stand for the entry with this index.
    fn is_released(&self, index: u64) -> bool;

    /// Whether the last read for a follower that met damage began at this index.
    fn is_unsendable(&self, index: u64) -> bool;

    /// The state that the leader of `term` sends `follower` in a snapshot at `base`. It fails if the
    /// base has moved on.
    fn snapshot(
        &self,
        follower: ReplicaId,
        term: Term,
        base: Position,
    ) -> BoxFuture<'_, io::Result<SnapshotState>>;
}
