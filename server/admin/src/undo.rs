//! `esker topic recover` and `purge`, and the list of deleted topics. Every operation can be repeated.

use std::sync::Arc;
use std::time::Duration;

use esker_api_types::operator::{DeletedTopic, Outcome, TierRow, UndoPeriod};
use esker_archive::{PublishCatalog, read_public_catalog};
use esker_metadata::catalog::{Catalog, Command, FeatureLevel, RecoverableTopic};
use esker_partition::replication_error;
use esker_security::{AuditEvent, Principal};
use esker_tiering::Error;
use esker_types::{Offset, RaftGroup, TopicId};
use kafka_protocol::ResponseError;
use tokio::time::timeout;

use crate::admin::Admin;
use crate::error::OperationError;
use crate::led::{PARTITIONS_IN_FLIGHT_MAX, archive, confirm, each};
use crate::tier::publish;

/// How long an operation waits for this node's partitions to have the latest settings.
const PLACING_MAX: Duration = Duration::from_secs(5);
/// A purge reads a whole fragment.
const PURGES_MAX: usize = 4;

pub fn undo_period(admin: &Admin, topic: &str) -> Result<Outcome, OperationError> {
    let catalog = admin.cluster.catalog();
    let topic = catalog.topics.by_name(topic).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let settings = catalog.settings(topic);
    let period = UndoPeriod { undo_ms: settings.undo_ms, uploads_off: !settings.remote_storage };
    Ok(Outcome::UndoPeriod(period))
}

/// A read-only node's own catalog has only the live topics, so such a node reads the published one.
async fn catalog_with_deleted_topics(admin: &Admin) -> Result<Arc<Catalog>, OperationError> {
    if let Some(archive) = admin.archive.as_ref().filter(|_| admin.cluster.config.read_only) {
        let reading = timeout(PLACING_MAX, read_public_catalog(archive.bucket())).await;
        let read = reading.map_err(|_| OperationError::retriable("the store does not answer"))?;
        if let Some(published) = read? {
            return Ok(Arc::new(published.catalog));
        }
    } else if admin.cluster.serving_node(RaftGroup::Catalog).is_some() {
        // The list is still useful while the catalog has no leader.
        timeout(PLACING_MAX, catch_up(admin)).await.ok();
    }
    Ok(admin.cluster.catalog())
}

fn refuse_if_read_only(admin: &Admin) -> Result<(), OperationError> {
    if admin.cluster.config.read_only {
        return Err(OperationError::permanent(
            "this node is read-only: run the command against the cluster that writes the store, \
             after `esker restore` if that cluster is lost",
        ));
    }
    Ok(())
}

pub async fn deleted_topics(admin: &Admin) -> Result<Outcome, OperationError> {
    let catalog = catalog_with_deleted_topics(admin).await?;
    let now_ms = admin.cluster.host.clock.now_ms();
    let mut deleted = Vec::from_iter(catalog.recoverable.iter());
    deleted.sort_by_key(|it| it.version);
    let ids = deleted.iter().flat_map(|it| it.topic.partition_ids());
    let rows = admin.partitions.tier_rows(ids.collect()).await;
    let describe = |RecoverableTopic { topic, deleted_ms, .. }: &RecoverableTopic| {
        let rows = || topic.partition_ids().map(|id| rows.get(&id));
        let deleted_ms = deleted_ms.unwrap_or(now_ms);
        DeletedTopic {
            topic: topic.name.clone(),
            id: topic.id.to_string(),
            partitions: topic.partitions.len() as i32,
            offsets: rows().map(|row| row.map(|it| it.high_watermark - it.log_start)).sum(),
            size_bytes: rows().map(|row| row.map(size_bytes)).sum(),
            deleted_ms,
            until_ms: deleted_ms.saturating_add_unsigned(catalog.settings(topic).undo_ms),
        }
    };
    Ok(Outcome::DeletedTopics { topics: deleted.into_iter().map(describe).collect() })
}

/// With uploads off, nothing counts as pending, and the disk has the rest.
fn size_bytes(row: &TierRow) -> u64 {
    let is_tail_uncounted = row.pending_bytes == 0 && row.tiered_end < row.high_watermark;
    row.remote_bytes + if is_tail_uncounted { row.local_bytes } else { row.pending_bytes }
}

/// Succeeds once every partition serves.
pub async fn recover_topic(
    admin: &Admin,
    by: &Principal,
    id: &str,
    name: String,
) -> Result<Outcome, OperationError> {
    refuse_if_read_only(admin)?;
    let id = topic_id(id)?;
    admin.security.change_catalog(by, Command::RecoverTopic { id, name }, false).await?;
    admin.cluster.spread_catalog().await;
    let catalog = admin.cluster.catalog();
    let topic = catalog.topics.by_id(id).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let extents = admin.partitions.extents(topic.partition_ids()).await;
    match topic.partition_ids().find(|id| !extents.contains_key(id)) {
        None => Ok(Outcome::Done),
        Some(id) => Err(OperationError::retriable(format!(
            "{:?} is recovered, but partition {} has no leader: if its replicas are lost, \
             run `esker topic recover` on it again",
            topic.name, id.index
        ))),
    }
}

pub async fn purge_topic(
    admin: &Admin,
    by: &Principal,
    id: &str,
) -> Result<Outcome, OperationError> {
    refuse_if_read_only(admin)?;
    let (id, archive) = (topic_id(id)?, archive(admin)?);
    admin.security.change_catalog(by, Command::PurgeTopic(id), false).await?;
    admin.cluster.spread_catalog().await;
    let catalog = admin.cluster.catalog();
    if let Some(topic) = catalog.topics.by_id(id) {
        let name = &topic.name;
        return Err(OperationError::permanent(format!("{name:?} has been recovered meanwhile")));
    }
    if catalog.recoverable.by_id(id).is_some() {
        return Err(OperationError::retriable("this node's catalog is behind"));
    }
    if catalog.deleted.contains_key(&id) {
        // No restore may look for the objects once they are gone.
        publish(admin, PublishCatalog).await?;
        archive.bucket().remove_topic(id).await?;
        admin.tails.erase_topics(&[id].into()).await?;
    }
    Ok(Outcome::Done)
}

pub async fn recover_records(
    admin: &Admin,
    by: &Principal,
    topic: &str,
    dry_run: bool,
) -> Result<Outcome, OperationError> {
    catch_up(admin).await?;
    let partitions = each(admin, Some(topic), PARTITIONS_IN_FLIGHT_MAX, |led| async move {
        confirm(&led.partition).await?;
        let plan = led.partition.plan_recovery().await?;
        if plan.changes_anything() && !dry_run {
            let uploader = led.uploader()?.ok_or(Error::Stopped)?;
            uploader.flush(led.partition.state.bounds().log_start).await?;
            let recovered = uploader.recover(Offset(plan.log_start), plan.undoes_compaction).await;
            let (index, outcome) = (led.partition.id.index, summary(&recovered));
            let detail =
                format!("{topic}: RecoverRecords {{ partition: {index}, {plan:?} }}: {outcome}");
            admin.security.audit.record(AuditEvent::Change, &by.actor, detail);
            recovered?;
        }
        Ok((led.name(), plan))
    });
    Ok(Outcome::Recovered { partitions: admin.tails.hurrying(partitions).await? })
}

pub async fn purge_records(
    admin: &Admin,
    by: &Principal,
    topic: &str,
) -> Result<Outcome, OperationError> {
    catch_up(admin).await?;
    if admin.cluster.catalog().feature_level < FeatureLevel::UNDO {
        return Err(OperationError::permanent(
            "nothing is kept for undo until every node is upgraded: see `esker cluster status`",
        ));
    }
    let partitions = each(admin, Some(topic), PURGES_MAX, |led| async move {
        let partition = &led.partition;
        let term = partition.leading().ok_or(ResponseError::NotLeaderOrFollower)?;
        let purged = partition.purge(term).await.map_err(replication_error);
        let (index, outcome) = (partition.id.index, summary(&purged));
        let detail = format!("{topic}: PurgeRecords {{ partition: {index} }}: {outcome}");
        admin.security.audit.record(AuditEvent::Change, &by.actor, detail);
        purged?;
        if let Some(uploader) = led.uploader()? {
            // The segments with purged records can go only once their other records are uploaded.
            let bounds = partition.state.bounds();
            if partition.settings().remote_storage {
                uploader.flush(bounds.high_watermark).await?;
            } else if bounds.root.has_objects() {
                uploader.flush(Offset(0)).await?;
            }
            uploader.erase_trimmed().await?;
            uploader.sweep(false).await?;
        }
        Ok(led.name())
    });
    let partitions = admin.tails.hurrying(partitions).await?;
    let tiered = admin.cluster.catalog().topics.by_name(topic).filter(|it| it.tiered_ever).cloned();
    if let Some(topic) = tiered.filter(|_| !partitions.is_empty()) {
        admin.tails.erase_topics(&[topic.id].into()).await?;
    }
    Ok(Outcome::Purged { partitions })
}

/// Returns once this node acts on every change of the catalog that was committed before the call.
pub async fn catch_up(admin: &Admin) -> Result<(), OperationError> {
    admin.cluster.catch_up().await?;
    let placed = admin.cluster.await_placed(admin.cluster.catalog().version);
    timeout(PLACING_MAX, placed)
        .await
        .map_err(|_| OperationError::retriable("this node has yet to apply the latest settings"))
}

fn topic_id(text: &str) -> Result<TopicId, OperationError> {
    let id = text.parse().map_err(|_| format!("{text:.100?} is not a topic's id"));
    id.map(TopicId).map_err(OperationError::permanent)
}

fn summary(result: &Result<(), impl ToString>) -> String {
    result.as_ref().map_or_else(ToString::to_string, |()| "done".to_owned())
}
