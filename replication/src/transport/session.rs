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
    /// One for each thread of this node, up to a limit.
    pub bulk: Vec<Arc<PeerConnection>>,
    pub since: Instant,
    /// When the last ping that was answered went out.
    pub asked_at: Instant,
    pub leaving: bool,
    pub starting: bool,
    /// When the peer last reported a [backlog](super::backlog).
    pub backlog_at: Option<Instant>,
    pub room_bytes: i64,
    /// What the peer's clock showed in its last pong, and when that pong arrived.
    pub clock: Option<(i64, Instant)>,
    pub claims: BTreeMap<RaftGroup, Claim>,
}

impl Session {
    /// The connection that is driven by the thread that runs `group`.
    pub fn bulk_for(&self, group: RaftGroup) -> &Arc<PeerConnection> {
        &self.bulk[thread_number(group) % self.bulk.len()]
    }
}

/// Which thread runs a Raft group: see [`esker_host::Threads::get`]. It is the same on every node.
pub fn thread_number(group: RaftGroup) -> usize {
    match group {
        RaftGroup::Catalog => 0,
        RaftGroup::Shard(index) => index.into(),
        RaftGroup::Partition(id) => {
            usize::from(id.topic.0.as_u128() as u16) + id.index as u32 as usize
        }
    }
}
