//! `esker topic recover`, for partitions that have lost the majority of their replicas.

use std::collections::BTreeSet;
use std::time::Duration;

use esker_api_types::operator::{Outcome, PartitionRestart};
use esker_replicas::RestartPlan;
use esker_security::Principal;
use esker_types::PartitionId;
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use crate::admin::Admin;
use crate::error::OperationError;
use crate::undo::catch_up;

/// Each survey reads a partition's tail from the bucket.
const SURVEYS_MAX: usize = 4;
const LEADER_WAIT_MAX: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

type Plans = Vec<(PartitionId, RestartPlan)>;

pub async fn restart_partitions(
    admin: &Admin,
    by: &Principal,
    topic: &str,
    indexes: &[i32],
    dry_run: bool,
    confirmed_ends: &[(i32, i64)],
) -> Result<Outcome, OperationError> {
    admin.cluster.check_writable()?;
    catch_up(admin).await?;
    let (catalog, indexes) = (admin.cluster.catalog(), BTreeSet::from_iter(indexes));
    let topic = catalog.topics.by_name(topic).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let ids = Vec::from_iter(topic.partition_ids().filter(|id| indexes.contains(&id.index)));
    let mut plans = survey(admin, ids).await?;
    let mut partitions = rewind_groups(admin, &plans, true).await?;
    if !dry_run {
        refuse_greater_loss(&plans, confirmed_ends)?;
        if refuse_running_nodes(admin, &plans).await? {
            // A node may have come back during the wait, or gone.
            plans = survey(admin, plans.into_iter().map(|(id, _)| id).collect()).await?;
            refuse_greater_loss(&plans, confirmed_ends)?;
        }
        // No group is moved for a restart that the catalog would refuse.
        for (_, plan) in &plans {
            admin.security.change_catalog(by, plan.command.clone(), true).await?;
        }
        // The groups go back first. Once new records have the lost offsets, nothing shows who was
        // beyond the end.
        partitions = rewind_groups(admin, &plans, false).await?;
        for (_, plan) in &plans {
            admin.security.change_catalog(by, plan.command.clone(), false).await?;
        }
        await_leaders(admin, &plans).await?;
    }
    Ok(Outcome::Restarted { partitions })
}

/// Names the groups that are beyond each partition's end, and unless `dry_run` moves them back.
async fn rewind_groups(
    admin: &Admin,
    plans: &Plans,
    dry_run: bool,
) -> Result<Vec<PartitionRestart>, OperationError> {
    let mut partitions = Vec::new();
    for (id, plan) in plans {
        let Some(rewound_groups) = admin.coordinators.rewind_readers(*id, plan.end, dry_run).await
        else {
            return Err(OperationError::retriable(
                "some groups have no coordinator, so they can't be moved back to the partition's \
                 new end: see `esker doctor`",
            ));
        };
        partitions.push(PartitionRestart {
            partition: id.index,
            survivor: plan.survivor.map(|node| node.0),
            end: plan.end.0,
            absent: plan.absent.iter().map(|node| node.0).collect(),
            replicas: plan.next_replicas.iter().map(|node| node.0).collect(),
            rewound_groups,
        });
    }
    Ok(partitions)
}

fn refuse_greater_loss(plans: &Plans, confirmed_ends: &[(i32, i64)]) -> Result<(), OperationError> {
    for &(index, confirmed) in confirmed_ends {
        let end = plans.iter().find(|(id, _)| id.index == index).map(|(_, plan)| plan.end.0);
        if let Some(end) = end.filter(|end| *end < confirmed) {
            return Err(OperationError::permanent(format!(
                "partition {index} would now lose the records from offset {end} on, and the plan \
                 said {confirmed}, so nothing was changed: start any node that has just stopped, \
                 or run `esker topic recover` again for a new plan"
            )));
        }
    }
    Ok(())
}

async fn survey(admin: &Admin, ids: Vec<PartitionId>) -> Result<Plans, OperationError> {
    let surveys = ids.into_iter().map(|id| async move {
        admin.replicas.plan_restart(id).await.map(|plan| plan.map(|plan| (id, plan)))
    });
    let surveys = stream::iter(Vec::from_iter(surveys)).buffered(SURVEYS_MAX);
    let plans: Vec<_> = surveys.try_collect().await.map_err(OperationError::retriable)?;
    Ok(plans.into_iter().flatten().collect())
}

/// A node that is only cut off from this one may still serve the partition. Returns whether the store
/// was watched for that.
async fn refuse_running_nodes(admin: &Admin, plans: &Plans) -> Result<bool, OperationError> {
    let absent = Vec::from_iter(plans.iter().flat_map(|(_, plan)| &plan.absent).copied());
    let Some(archive) = admin.archive.as_ref().filter(|_| !absent.is_empty()) else {
        return Ok(false);
    };
    match archive.bucket().find_running_node(&absent).await? {
        None => Ok(true),
        Some(node) => Err(OperationError::permanent(format!(
            "node {node} does not answer, but still writes to the store, so nothing was changed: \
             repair the network to it, or stop it"
        ))),
    }
}

async fn await_leaders(admin: &Admin, plans: &Plans) -> Result<(), OperationError> {
    let deadline = Instant::now() + LEADER_WAIT_MAX;
    loop {
        let extents =
            admin.partitions.extents(Vec::from_iter(plans.iter().map(|(id, _)| *id))).await;
        match plans.iter().find(|(id, _)| !extents.contains_key(id)) {
            None => return Ok(()),
            Some(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            Some((id, _)) => {
                return Err(OperationError::permanent(format!(
                    "partition {} is restarting, but has no leader yet: see `esker doctor`",
                    id.index
                )));
            }
        }
    }
}
