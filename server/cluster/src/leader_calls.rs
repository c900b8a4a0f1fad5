//! The one routine that finds a Raft group's leader and calls it.

use std::time::Duration;

use esker_types::RaftGroup;
use tokio::time::{Instant, timeout};

use crate::cluster::Cluster;
use crate::peers::PeerCall;

/// The pause between attempts doubles from the first of these to the second.
const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(50);

/// A call that only the leader of a Raft group can answer.
pub trait LeaderCall: PeerCall + Clone {
    fn group(&self) -> RaftGroup;

    /// Whether the response says that its sender is not the leader, and that the call may be repeated.
    fn is_not_leader(response: &Self::Response) -> bool;

    /// Whether the call may be repeated after its response is lost.
    fn is_idempotent(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaderCallError {
    /// No leader answered in time, or the partition has been deleted.
    NoLeader,
    /// The response was lost, so the call may or may not have had its effect.
    Unknown,
}

impl Cluster {
    /// Repeats the call until a leader answers. No attempt begins once `retry_timeout` has passed, but
    /// an attempt that has begun is waited for.
    ///
    /// While no leader is known, the call goes to this node. That is how a read-only node, whose
    /// partitions have no leaders, comes to answer for all of them.
    pub async fn call_leader<C: LeaderCall>(
        &self,
        request: C,
        retry_timeout: Duration,
    ) -> Result<C::Response, LeaderCallError> {
        let group = request.group();
        let deadline = Instant::now() + retry_timeout;
        let mut pause = PAUSE_MIN;
        loop {
            let asked = self.transport.leader(group).map_or(self.id(), |leader| leader.node);
            match self.peers.call(asked, request.clone()).await {
                Ok(response) if !C::is_not_leader(&response) => return Ok(response),
                Err(_) if !request.is_idempotent() => return Err(LeaderCallError::Unknown),
                _ => {}
            }
            if Instant::now() >= deadline || self.is_deleted(group) {
                return Err(LeaderCallError::NoLeader);
            }
            let other_leader = self.transport.wait_for_leader(group, |leader| leader.node != asked);
            timeout(pause, other_leader).await.ok();
            pause = PAUSE_MAX.min(2 * pause);
        }
    }

    fn is_deleted(&self, group: RaftGroup) -> bool {
        matches!(group, RaftGroup::Partition(id) if self.catalog().topics.by_id(id.topic).is_none())
    }
}
