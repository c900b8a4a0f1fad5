//! `esker cluster`: the nodes' state, and moving replicas between them.

use std::collections::BTreeMap;
use std::time::Duration;

use esker_coordinator::catalog::{Applied, Command, Reassignment, Unit};
use esker_coordinator::placement::{plan_drain, plan_rebalance};
use esker_replication::GroupId;
use esker_schema::operator::{self, ClusterStatus, Outcome};
use esker_segment::NodeId;
use tokio::time::timeout;

use super::Setback;
use crate::access::Visitor;
use crate::api::Problem;
use crate::api::describe_cluster::cluster_id;
use crate::node::Node;
use crate::replicas::group_of;

/// A removal waits this long for its moves, and then tells the client to ask again.
const REMOVAL_WAIT: Duration = Duration::from_secs(5);

pub fn status(node: &Node) -> ClusterStatus {
    let catalog = node.catalog();
    let mut status = ClusterStatus { cluster_id: cluster_id(node), ..ClusterStatus::default() };
    let mut leaders = BTreeMap::<NodeId, u64>::new();
    for (unit, placement) in catalog.units() {
        status.moving += u64::from(placement.target.is_some());
        let (Unit::Partition(id), false) = (unit, node.config.read_only) else { continue };
        match node.leader(id) {
            Some(leader) => {
                *leaders.entry(leader.node).or_default() += 1;
                status.under_replicated +=
                    u64::from(leader.in_sync.len() < placement.replicas.len());
            }
            None => status.leaderless += 1,
        }
    }
    let nodes = catalog.nodes.iter().map(|(id, entry)| operator::Node {
        id: id.0,
        address: format!("{}:{}", entry.host, entry.port),
        rack: entry.rack.clone(),
        live: node.mesh.live(*id).is_some(),
        draining: entry.draining,
        replicas: catalog.topics.load(*id).held as u64,
        leaders: leaders.get(id).copied().unwrap_or(0),
    });
    ClusterStatus {
        nodes: nodes.collect(),
        feature_level: catalog.feature_level.0,
        feature_level_held_by: catalog.nodes_holding_level_back().iter().map(|id| id.0).collect(),
        ..status
    }
}

async fn start(node: &Node, by: &Visitor, plan: Vec<Reassignment>) -> Result<Outcome, Setback> {
    let moves = plan.len() as u64;
    if let Applied::Reassigned(results) = node.change(by, Command::Reassign(plan), false).await? {
        results.into_iter().collect::<Result<(), _>>().map_err(Problem::from)?;
    }
    Ok(Outcome::Moving { moves })
}

/// The moves that empty a node, onto live ones where there are enough of those.
fn plan(node: &Node, id: NodeId) -> Result<Vec<Reassignment>, Setback> {
    let catalog = node.catalog();
    let anywhere = plan_drain(&catalog, id).map_err(Problem::from)?;
    for Reassignment { unit, .. } in &anywhere {
        let replicas = catalog.placement(*unit).map_or(&[][..], |it| &it.replicas);
        let has_majority = 2 * replicas.iter().filter(|it| node.mesh.live(**it).is_some()).count()
            > replicas.len();
        if let (Unit::Partition(partition), None) = (unit, node.mesh.leader(group_of(*unit))) {
            let topic = catalog.topics.by_id(partition.topic).map_or("", |topic| &topic.name);
            let message = format!(
                "partition {} of {topic:?} has no leader, so it can't move: start its nodes, or \
                 delete the topic",
                partition.index
            );
            return Err(Setback { message, retry: has_majority });
        }
    }
    let copies =
        |plan: &[Reassignment]| plan.iter().flat_map(|it| it.target.iter().flatten()).count();
    let on_live = plan_drain(&catalog.without(&node.absent_nodes()), id).ok();
    Ok(on_live.filter(|plan| copies(plan) == copies(&anywhere)).unwrap_or(anywhere))
}

pub async fn drain(node: &Node, by: &Visitor, id: i32) -> Result<Outcome, Setback> {
    // A drain that can't be carried out must not leave the node marked.
    plan(node, NodeId(id))?;
    node.change(by, Command::Drain { node: NodeId(id), draining: true }, false).await?;
    start(node, by, plan(node, NodeId(id))?).await
}

pub async fn resume(node: &Node, by: &Visitor, id: i32) -> Result<Outcome, Setback> {
    node.change(by, Command::Drain { node: NodeId(id), draining: false }, false).await?;
    Ok(Outcome::Moving { moves: 0 })
}

pub async fn remove(node: &Node, by: &Visitor, id: i32) -> Result<Outcome, Setback> {
    let started = drain(node, by, id).await?;
    let removal = Command::Remove { node: NodeId(id) };
    let mut changes = node.cluster.watch();
    let emptied =
        timeout(REMOVAL_WAIT, changes.wait_for(|catalog| catalog.check(&removal).is_ok())).await;
    emptied
        .map(drop)
        .map_err(|_| Setback::passing(format!("replicas are still moving off node {id}")))?;
    // Once it is removed nobody talks to the node, so it must not be needed for the catalog.
    let is_needed = node.mesh.leader(GroupId::Catalog).is_none_or(|it| it.node.0 == id)
        || node
            .cluster
            .replica()
            .voters()
            .is_none_or(|voters| voters.iter().any(|it| it.node.0 == id));
    if is_needed {
        return Err(Setback::passing(format!("node {id} still votes on the catalog")));
    }
    node.change(by, removal, false).await?;
    Ok(started)
}

pub async fn rebalance(node: &Node, by: &Visitor) -> Result<Outcome, Setback> {
    let catalog = node.catalog();
    if let Some(id) = catalog
        .nodes
        .iter()
        .find(|(id, it)| !it.draining && node.mesh.live(**id).is_none())
        .map(|it| it.0)
    {
        return Err(Setback::lasting(format!("node {id} is down: start it, or drain it first")));
    }
    start(node, by, plan_rebalance(&catalog)).await
}
