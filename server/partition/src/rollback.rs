//! What a partition does if its leader knows less than the bucket.

use std::sync::Arc;
use std::time::Duration;

use esker_archive::{Archive, compare_with_bucket};
use esker_replication::Replica;
use esker_tiering::HistoryEnd;
use esker_types::RaftGroup;
use tokio::time::sleep;

use crate::origin::{read_history, restart_point_of, seal_history};
use crate::partition::Partition;

const RETRY: Duration = Duration::from_millis(500);

/// Returns once the check has passed. A leader that knows less than the bucket never returns: it
/// starts again from the bucket's end, or stops the node.
pub async fn check_partition(partition: &Partition, replica: &Arc<Replica>) {
    let resources = &partition.resources;
    let Some(archive) = &resources.archive else { return };
    let (group, check) = (RaftGroup::Partition(partition.id), &partition.check);
    let local = || {
        let bounds = partition.state.bounds();
        HistoryEnd { version: bounds.root.version(), offset: bounds.high_watermark }
    };
    let Err(behind) = compare_with_bucket(archive, group, check, || replica.clone(), local).await
    else {
        return check.pass();
    };
    // The current catalog may have moved or deleted the partition. Closing the partition then
    // cancels this task while it waits here, and the node keeps running.
    resources.cluster.await_current_placement().await;
    let catalog = resources.cluster.catalog();
    let name = catalog.placed_topic(partition.id.topic).map_or("", |topic| &topic.name);
    let what = format!("partition {} of {name:?}", partition.id.index);
    if !restart_from_bucket(archive, partition, replica, &what).await {
        resources.cluster.tasks.fail(behind.refusal(&resources.cluster, &what));
    }
    std::future::pending().await
}

/// Restarts the only replica of a partition from the bucket's end, so that one node's rollback does
/// not cost a whole cluster a restore. Returns whether that was possible.
async fn restart_from_bucket(
    archive: &Archive,
    partition: &Partition,
    replica: &Replica,
    what: &str,
) -> bool {
    let resources = &partition.resources;
    let (catalog, id) = (resources.cluster.catalog(), partition.id);
    let placement = catalog.placement(RaftGroup::Partition(id));
    let is_only_replica = placement.is_some_and(|it| it.holders().eq([resources.cluster.id()]));
    // In a single-node cluster, the groups' offsets were rolled back with the same disk, and only a
    // restore recovers those from the bucket.
    let has_other_nodes = catalog.nodes.len() > 1;
    // `trust-disk` lets the node take writes before the comparison with the bucket. The disk may
    // then hold different records at offsets that were already published.
    let may_have_diverged = archive.is_disk_trusted();
    if !is_only_replica || !has_other_nodes || may_have_diverged {
        return false;
    }
    let bounds = partition.state.bounds();
    let state = loop {
        let attempt = async {
            let history = read_history(archive, id).await?;
            let is_ahead = history.end() > bounds.high_watermark
                || history.state.root.version() > bounds.root.version();
            // Records that only this disk has must not be dropped.
            if history.end() < bounds.high_watermark || !is_ahead {
                return Ok(None);
            }
            seal_history(archive, &resources.cluster.host, history).await.map(Some)
        };
        match attempt.await {
            Ok(Some(state)) => break state,
            Err(error) if !error.is_loss() => sleep(RETRY).await,
            _ => return false,
        }
    };
    let end = state.root.end_offset();
    tracing::warn!(
        "this node's disk was rolled back, and has the only replica of {what}: it goes on from the \
         bucket's end, offset {end}, and any later records are lost"
    );
    // The placement loop opens a stopped replica again. `Partitions::open` then finds this entry,
    // and empties the log so that it starts at the bucket's end.
    resources
        .pending_restarts
        .lock()
        .insert(id, restart_point_of(&state, resources.cluster.membership.owner));
    replica.stop().await;
    resources.cluster.damage.replica_stopped.notify_one();
    true
}
