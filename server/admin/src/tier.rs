//! `esker tier`, for the partitions that this node leads.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_api_types::operator::{self, Object, Outcome, PartitionCheck, Store};
use esker_archive::{PublishCatalog, PublishResponse};
use esker_cluster::LeaderCall;
use esker_coordination::PublishShard;
use esker_manifest::Entry;
use esker_metadata::catalog::SHARDS;
use esker_partition::{replication_error, tier_row};
use esker_tiering::Error;

use crate::admin::Admin;
use crate::error::OperationError;
use crate::led::{Led, PARTITIONS_IN_FLIGHT_MAX, archive, confirm, each, each_of};

/// A verification reads whole fragments.
const VERIFICATIONS_MAX: usize = 2;

pub async fn status(admin: &Admin, topic: Option<String>) -> Result<Outcome, OperationError> {
    let partitions = each(admin, topic.as_deref(), PARTITIONS_IN_FLIGHT_MAX, |led| async move {
        if led.partition.replica().is_none() {
            confirm(&led.partition).await?;
        }
        Ok(tier_row(&led.topic.name, &led.partition))
    });
    let partitions = partitions.await?;
    let store = admin.archive.as_ref().map(|archive| &archive.bucket().store).map(|store| Store {
        url: Some(store.to_string()),
        requests: store
            .counters()
            .operations()
            .map(|(name, it)| (name.to_owned(), it.requests.load(Relaxed)))
            .into(),
    });
    Ok(Outcome::TierStatus { store: store.unwrap_or_default(), partitions })
}

pub async fn flush(admin: &Admin, topic: Option<String>) -> Result<Outcome, OperationError> {
    archive(admin)?;
    admin.cluster.check_writable()?;
    let is_named = topic.is_some();
    let partitions = each(admin, topic.as_deref(), PARTITIONS_IN_FLIGHT_MAX, |led| async move {
        if led.partition.settings().remote_storage {
            confirm(&led.partition).await?;
            let end = led.partition.state.bounds().high_watermark;
            led.uploader()?.ok_or(Error::Stopped)?.flush(end).await?;
        } else if is_named {
            return Err(OperationError::permanent(
                "the topic is not tiered: set remote.storage.enable=true on it, and unset \
                 remote.log.copy.disable",
            ));
        }
        Ok(led.name())
    });
    let partitions = admin.tails.hurrying(partitions).await?;
    for index in 0..SHARDS {
        publish(admin, PublishShard(index)).await?;
    }
    publish(admin, PublishCatalog).await?;
    Ok(Outcome::Flushed { partitions })
}

pub async fn publish(
    admin: &Admin,
    request: impl LeaderCall<Response = PublishResponse>,
) -> Result<(), OperationError> {
    let group = request.group();
    match admin.cluster.call_leader(request, Duration::ZERO).await {
        Ok(Some(published)) => published.map(drop).map_err(OperationError::retriable),
        _ => Err(OperationError::retriable(format!("{group} has no leader"))),
    }
}

pub async fn verify(admin: &Admin, topic: Option<String>) -> Result<Outcome, OperationError> {
    let archive = archive(admin)?;
    let partitions = each(admin, topic.as_deref(), VERIFICATIONS_MAX, |led| async move {
        let (partition, mut problems) = (&led.partition, Vec::new());
        confirm(partition).await?;
        if partition.replica().is_some()
            && let Some(uploader) = led.uploader()?
            && uploader.check_root().await?
        {
            problems
                .push("its root was missing from the store; it has been published again".into());
        }
        for fault in
            archive.reader.verify(partition.id, partition.state.bounds().root).await?.faults
        {
            // Retention and merging delete objects all the time, and the root has moved on.
            let bounds = partition.state.bounds();
            let offset = fault.base_offset.max(bounds.log_start);
            let names = |entry: &Entry| match entry.is_index_node() {
                true => (entry.base_offset()..entry.next_offset).contains(&offset),
                false => {
                    (entry.base_offset(), entry.next_offset)
                        == (fault.base_offset, fault.next_offset)
                }
            };
            if offset >= fault.next_offset || !bounds.root.entries().iter().any(names) {
                continue;
            }
            let is_repaired = match partition.state.uploader() {
                Some(uploader) => uploader.repair(offset).await?,
                None => false,
            };
            let remedy =
                if is_repaired { "it has been uploaded again" } else { "no replica has a copy" };
            problems.push(format!(
                "offsets {} to {}: {}; {remedy}",
                fault.base_offset,
                fault.next_offset + -1,
                fault.error
            ));
        }
        let operator::Partition { topic, partition } = led.name();
        Ok(PartitionCheck { topic, partition, problems })
    });
    Ok(Outcome::Verified { partitions: partitions.await? })
}

pub async fn sweep(
    admin: &Admin,
    topic: Option<String>,
    dry_run: bool,
) -> Result<Outcome, OperationError> {
    let archive = archive(admin)?;
    admin.cluster.check_writable()?;
    let sweep = |led: Led| async move {
        match led.uploader()? {
            Some(uploader) => Ok((led.name(), uploader.sweep(dry_run).await?.objects)),
            None => Ok((led.name(), Vec::new())),
        }
    };
    let swept = each(admin, topic.as_deref(), PARTITIONS_IN_FLIGHT_MAX, sweep);
    let (partitions, objects): (Vec<_>, Vec<_>) = swept.await?.into_iter().unzip();
    let mut objects = objects.concat();
    if topic.is_none() {
        // Their partitions are not listed, since another topic may have the same name by now.
        let catalog = admin.cluster.catalog();
        let recoverable = |id| Some(catalog.recoverable.by_id(id)?.topic.clone());
        let swept = each_of(admin, recoverable, PARTITIONS_IN_FLIGHT_MAX, sweep).await?;
        objects.extend(swept.into_iter().flat_map(|(_, objects)| objects));
    }
    if topic.is_none() && admin.cluster.catalog_group.replica().leading().is_some() {
        admin
            .cluster
            .catalog_group
            .replica()
            .confirm()
            .await
            .map_err(replication_error)
            .map_err(OperationError::retriable)?;
        for &deleted in admin.cluster.catalog().deleted.keys() {
            objects.extend(archive.bucket().list_topic(deleted).await?);
            if !dry_run {
                archive.remove_deleted_topic(deleted).await?;
            }
        }
    }
    let objects = objects.into_iter().map(|(key, size_bytes)| Object { key, size_bytes }).collect();
    Ok(Outcome::Swept { partitions, objects })
}
