//! `esker cluster`: the nodes' state, and moving replicas between them.

use std::time::Duration;

use esker_api_types::operator::Outcome;
use esker_cluster::ApiError;
use esker_metadata::catalog::placement::{plan_drain, plan_rebalance};
use esker_metadata::catalog::{Applied, Command, Reassignment};
use esker_security::Principal;
use esker_types::{NodeId, RaftGroup};
use tokio::time::timeout;

use crate::admin::Admin;
use crate::error::OperationError;

/// A removal waits this long for its moves, and then tells the client to ask again.
const REMOVAL_WAIT: Duration = Duration::from_secs(5);

async fn start(
    admin: &Admin,
    by: &Principal,
    plan: Vec<Reassignment>,
) -> Result<Outcome, OperationError> {
    let moves = plan.len() as u64;
    if let Applied::Reassigned(results) =
        admin.security.change_catalog(by, Command::Reassign(plan), false).await?
    {
        results.into_iter().collect::<Result<(), _>>().map_err(ApiError::from)?;
    }
    Ok(Outcome::Moving { moves })
}

/// Plans the moves that empty a node. Replicas go to live nodes if there are enough of them.
fn plan(admin: &Admin, id: NodeId) -> Result<Vec<Reassignment>, OperationError> {
    let catalog = admin.cluster.catalog();
    let anywhere = plan_drain(&catalog, id).map_err(ApiError::from)?;
    for Reassignment { unit, .. } in &anywhere {
        let replicas =
            Vec::from_iter(catalog.placement(*unit).into_iter().flat_map(|it| it.voters()));
        let has_majority =
            2 * replicas.iter().filter(|it| admin.cluster.transport.live(**it).is_some()).count()
                > replicas.len();
        if let (RaftGroup::Partition(partition), None) =
            (unit, admin.cluster.transport.leader(*unit))
        {
            let topic = catalog.placed_topic(partition.topic).map_or("", |topic| &topic.name);
            let remedy = match catalog.recoverable.by_id(partition.topic) {
                Some(_) => "purge the deleted topic with `esker topic purge`",
                None => "delete the topic and purge it",
            };
            let message = format!(
                "partition {} of {topic:?} has no leader, so it can't move: start its nodes, or \
                 {remedy}",
                partition.index
            );
            return Err(OperationError { message, retry: has_majority });
        }
    }
    let copies =
        |plan: &[Reassignment]| plan.iter().flat_map(|it| it.target.iter().flatten()).count();
    let on_live = plan_drain(&catalog.without(&admin.cluster.absent_nodes()), id).ok();
    Ok(on_live.filter(|plan| copies(plan) == copies(&anywhere)).unwrap_or(anywhere))
}

pub async fn drain(admin: &Admin, by: &Principal, id: i32) -> Result<Outcome, OperationError> {
    // A drain that can't be carried out must not leave the node marked.
    plan(admin, NodeId(id))?;
    admin
        .security
        .change_catalog(by, Command::Drain { node: NodeId(id), draining: true }, false)
        .await?;
    start(admin, by, plan(admin, NodeId(id))?).await
}

pub async fn resume(admin: &Admin, by: &Principal, id: i32) -> Result<Outcome, OperationError> {
    admin
        .security
        .change_catalog(by, Command::Drain { node: NodeId(id), draining: false }, false)
        .await?;
    Ok(Outcome::Moving { moves: 0 })
}

pub async fn remove(admin: &Admin, by: &Principal, id: i32) -> Result<Outcome, OperationError> {
    let started = drain(admin, by, id).await?;
    let removal = Command::Remove { node: NodeId(id) };
    let mut changes = admin.cluster.catalog_group.watch();
    let emptied =
        timeout(REMOVAL_WAIT, changes.wait_for(|catalog| catalog.check(&removal).is_ok())).await;
    emptied.map(drop).map_err(|_| {
        OperationError::retriable(format!("replicas are still moving off node {id}"))
    })?;
    // No peer talks to a removed node, so the catalog's Raft group must not need it.
    let is_needed =
        admin.cluster.transport.leader(RaftGroup::Catalog).is_none_or(|it| it.node.0 == id)
            || admin
                .cluster
                .catalog_group
                .replica()
                .voters()
                .is_none_or(|voters| voters.iter().any(|it| it.node.0 == id));
    if is_needed {
        return Err(OperationError::retriable(format!("node {id} still votes on the catalog")));
    }
    admin.security.change_catalog(by, removal, false).await?;
    Ok(started)
}

pub async fn rebalance(admin: &Admin, by: &Principal) -> Result<Outcome, OperationError> {
    let catalog = admin.cluster.catalog();
    if let Some(id) = catalog
        .nodes
        .iter()
        .find(|(id, it)| !it.draining && admin.cluster.transport.live(**id).is_none())
        .map(|it| it.0)
    {
        return Err(OperationError::permanent(format!(
            "node {id} is down: start it, or drain it first"
        )));
    }
    start(admin, by, plan_rebalance(&catalog)).await
}
