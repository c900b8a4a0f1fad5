//! Finds out whether a partition has lost its majority, and what it would go on from.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{Cluster, PeerCall};
use esker_metadata::catalog::{Catalog, Command, Placement, Restart};
use esker_partition::{EPOCH_LEAP, restart_point_of};
use esker_replication::{ReplicaReport, Survey};
use esker_types::{NodeId, Offset, PartitionId, RaftGroup, Term};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::replicas::Replicas;

const CALL_TIME_MAX: Duration = Duration::from_secs(10);

/// Asks what a node has of a partition, once it has placed its replicas for this catalog version.
#[derive(Serialize, Deserialize)]
struct DescribeReplica(PartitionId, u64);

#[derive(Serialize, Deserialize)]
pub(super) enum Holding {
    Replica(ReplicaReport),
    /// It has no log, or one that does not open.
    Nothing,
    /// It can't tell at the moment.
    Unknown,
}

impl PeerCall for DescribeReplica {
    const NAME: &str = "describe-replica";
    type Response = Holding;
}

pub fn register_calls(replicas: &Arc<Replicas>) {
    replicas.cluster.peers.register(
        replicas,
        |replicas, DescribeReplica(id, version)| async move {
            if timeout(CALL_TIME_MAX, replicas.cluster.await_placed(version)).await.is_err() {
                return Holding::Unknown;
            }
            match replicas.replica(RaftGroup::Partition(id)) {
                Some(replica) => replica.report().await.map_or(Holding::Unknown, Holding::Replica),
                None => Holding::Nothing,
            }
        },
    );
}

pub(super) async fn ask(cluster: &Cluster, node: NodeId, id: PartitionId, version: u64) -> Holding {
    let asking = cluster.peers.call(node, DescribeReplica(id, version));
    timeout(CALL_TIME_MAX, asking).await.ok().and_then(Result::ok).unwrap_or(Holding::Unknown)
}

/// How a partition would be restarted.
pub struct RestartPlan {
    /// The node whose replica has more than the bucket, if any.
    pub survivor: Option<NodeId>,
    /// Any records from this offset on are lost.
    pub end: Offset,
    /// The nodes that held the partition, and do not answer.
    pub absent: Vec<NodeId>,
    pub next_replicas: Vec<NodeId>,
    pub command: Command,
}

impl Replicas {
    /// `None` if the partition can still elect a leader. An error is a sentence for the operator.
    pub async fn plan_restart(&self, id: PartitionId) -> Result<Option<RestartPlan>, String> {
        let (cluster, catalog) = (&*self.cluster, self.cluster.catalog());
        let Some(placement) = catalog.placement(RaftGroup::Partition(id)) else { return Ok(None) };
        let live = Vec::from_iter(cluster.live_nodes(&catalog).map(|(node, _)| node));
        let (present, absent): (Vec<_>, Vec<_>) =
            placement.holders().partition(|it| live.contains(it));
        let asking = present.iter().map(|node| ask(cluster, *node, id, catalog.version));
        let mut reports = Vec::new();
        for (node, holding) in present.iter().zip(join_all(Vec::from_iter(asking)).await) {
            match holding {
                Holding::Replica(report) => reports.push(report),
                Holding::Nothing => {}
                Holding::Unknown => {
                    return Err(format!(
                        "node {node} can't yet say what it has of partition {}",
                        id.index
                    ));
                }
            }
        }
        let Survey { best, has_majority, highest_term } = Survey::of(reports);
        if has_majority || cluster.leader(id).is_some() {
            return Ok(None);
        }
        let history = self.read_history(id).await.map_err(|error| error.to_string())?;
        let next_replicas = next_replicas(&catalog, placement, &live);
        let chosen = best.map(|(replica, _)| replica.node).or(next_replicas.first().copied());
        let chosen = chosen.unwrap_or(cluster.id());
        let replica = catalog.nodes.get(&chosen).map(|node| (chosen, node.incarnation));

        let last_term = placement.restart.as_ref().map(|it| it.term);
        let known_term = highest_term.max(last_term.unwrap_or_default());
        let (published_term, ..) = restart_point_of(&history.state, cluster.membership.owner);
        let term = published_term.max(Term(known_term.0 + EPOCH_LEAP));
        let restart = Restart { term, replica, next_replicas: next_replicas.clone() };
        let longer = best.filter(|(_, end)| *end > history.end());
        Ok(Some(RestartPlan {
            survivor: longer.map(|(replica, _)| replica.node),
            end: longer.map_or(history.end(), |(_, end)| end),
            absent,
            next_replicas,
            command: Command::RestartPartition { partition: id, last_term, restart },
        }))
    }
}

/// The partition's replicas, with another live node in place of each that is absent, while there is one.
fn next_replicas(catalog: &Catalog, placement: &Placement, live: &[NodeId]) -> Vec<NodeId> {
    let wanted = match placement.restart.as_ref().filter(|it| it.replica.is_some()) {
        Some(unfinished) => &unfinished.next_replicas[..],
        None => placement.destination(),
    };
    let takes_replicas = |node: &NodeId| catalog.nodes.get(node).is_some_and(|it| !it.draining);
    let mut spare =
        live.iter().copied().filter(|node| !wanted.contains(node) && takes_replicas(node));
    wanted
        .iter()
        .filter_map(|node| if live.contains(node) { Some(*node) } else { spare.next() })
        .collect()
}
