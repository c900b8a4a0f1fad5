//! Finds the leaders of Raft groups, and calls them.

use std::collections::BTreeMap;
use std::time::Duration;

use esker_host::Backoff;
use esker_types::{NodeId, RaftGroup};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::cluster::Cluster;
use crate::peers::PeerCall;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));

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

/// Asks a node to hand these Raft groups over to their preferred leaders now, if it leads them.
#[derive(Serialize, Deserialize)]
pub struct HandOver(pub Vec<RaftGroup>);

impl PeerCall for HandOver {
    const NAME: &str = "hand-over";
    type Response = ();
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
        let mut backoff = BACKOFF;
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
            timeout(backoff.next_delay(), other_leader).await.ok();
        }
    }

    /// The node that answers for a Raft group, if one is known. A read-only node answers for all of
    /// its partitions, which have no leaders.
    pub fn serving_node(&self, group: RaftGroup) -> Option<NodeId> {
        match group {
            RaftGroup::Partition(_) if self.config.read_only => Some(self.id()),
            _ => self.transport.leader(group).map(|leader| leader.node),
        }
    }

    /// Sorts items by the [`Cluster::serving_node`] of their Raft groups.
    pub fn by_leader<T>(
        &self,
        items: impl IntoIterator<Item = (RaftGroup, T)>,
    ) -> BTreeMap<Option<NodeId>, Vec<T>> {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (group, item) in items {
            by_leader.entry(self.serving_node(group)).or_default().push(item);
        }
        by_leader
    }

    /// Makes one call to each leader, for all of its items, and does not retry. Returns each leader's
    /// items with its response. There is none if the leader is unknown or did not answer in time.
    pub async fn call_leaders<T, C: PeerCall>(
        &self,
        items: Vec<(RaftGroup, T)>,
        time_limit: Duration,
        request: impl Fn(&[T]) -> C,
    ) -> Vec<(Vec<T>, Option<C::Response>)> {
        let calls = self.by_leader(items).into_iter().map(|(leader, items)| {
            let call = leader.map(|leader| self.peers.call(leader, request(&items)));
            async move {
                let Some(call) = call else { return (items, None) };
                (items, timeout(time_limit, call).await.ok().and_then(Result::ok))
            }
        });
        join_all(Vec::from_iter(calls)).await
    }

    fn is_deleted(&self, group: RaftGroup) -> bool {
        matches!(group, RaftGroup::Partition(id) if self.catalog().topics.by_id(id.topic).is_none())
    }
}
