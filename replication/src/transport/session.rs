//! What a node knows about one peer.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_types::RaftGroup;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::connection::PeerConnection;
use crate::ReplicaId;
use crate::message::Claim;

pub struct Peer {
    pub address: String,
    /// Present while the peer is live.
    pub session: Option<Session>,
    pub redial: Arc<Notify>,
    pub task: AbortHandle,
}

pub struct Session {
    pub id: ReplicaId,
    pub control: Arc<PeerConnection>,
    pub bulk: Arc<PeerConnection>,
    pub since: Instant,
    /// When the last ping that was answered went out.
    pub asked_at: Instant,
    pub leaving: bool,
    pub room_bytes: i64,
    /// What the peer's clock showed in its last pong, and when that pong arrived.
    pub clock: Option<(i64, Instant)>,
    pub claims: BTreeMap<RaftGroup, Claim>,
}
