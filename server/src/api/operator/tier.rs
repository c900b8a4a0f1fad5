//! `esker tier`, for the partitions that this node leads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use esker_coordinator::catalog::{SHARDS, Topic};
use esker_coordinator::topic_name::CANARY;
use esker_manifest::{Entry, FAN_OUT};
use esker_replication::GroupId;
use esker_schema::operator::{self, Object, Outcome, Store, TierRow, Verdict};
use esker_tiering::{Error, Uploader};
use futures::{StreamExt, TryStreamExt, stream};

use super::Setback;
use crate::archive::{self, Archive};
use crate::cluster::Call;
use crate::node::Node;
use crate::partition::{Partition, error_of};

const PARTITIONS_IN_FLIGHT_MAX: usize = 64;
/// A verification reads whole fragments.
const VERIFICATIONS_MAX: usize = 2;

#[derive(Clone)]
struct Led {
    topic: Arc<Topic>,
    partition: Arc<Partition>,
}

impl Led {
    fn name(&self) -> operator::Partition {
        operator::Partition { topic: self.topic.name.clone(), partition: self.partition.id.index }
    }

    /// `None` if the topic has never been tiered.
    fn uploader(&self) -> Result<Option<Uploader>, Setback> {
        match self.partition.ledger.uploader() {
            None if self.topic.tiered_ever => Err(Setback::passing(format!(
                "partition {} of {:?} is not uploading: is the store reachable?",
                self.partition.id.index, self.topic.name
            ))),
            uploader => Ok(uploader),
        }
    }
}

/// Runs `work` on each partition that this node leads, of one topic or of all.
async fn each<T, F: Future<Output = Result<T, Setback>>>(
    node: &Node,
    topic: Option<&str>,
    at_once: usize,
    work: impl FnMut(Led) -> F,
) -> Result<Vec<T>, Setback> {
    let catalog = node.catalog();
    let led = node.replicas.partitions().into_iter().filter_map(|partition| {
        let found = catalog
            .topics
            .by_id(partition.id.topic)
            .filter(|it| topic.map_or(it.name != CANARY, |name| it.name == name))?;
        let leads = match partition.replica() {
            Some(replica) => replica.leading().is_some(),
            None => partition.check_leader(-1).is_ok(),
        };
        leads.then(|| Led { topic: found.clone(), partition })
    });
    let led: Vec<Led> = led.collect();
    if let Some(waiting) = led.iter().find(|led| !led.partition.check.allows_serving()) {
        return Err(Setback::passing(format!(
            "partition {} of {:?} waits for the store, to see whether the disk of node {} was \
             rolled back",
            waiting.partition.id.index,
            waiting.topic.name,
            node.id()
        )));
    }
    let working: Vec<F> = led.into_iter().map(work).collect();
    stream::iter(working).buffered(at_once).try_collect().await
}

fn archive(node: &Node) -> Result<&Archive, Setback> {
    node.archive.as_deref().ok_or_else(|| {
        Setback::lasting("this cluster has no object store: start it with --object-store")
    })
}

async fn confirm(partition: &Partition) -> Result<(), Setback> {
    partition.confirm().await.map_err(Setback::passing)
}

pub fn row(topic: &str, partition: &Partition) -> TierRow {
    let (bounds, status) = (
        partition.ledger.bounds(),
        partition.ledger.uploader().map(|it| it.status()).unwrap_or_default(),
    );
    let is_tiered = partition.settings().remote_storage;
    let published_end = if partition.replica().is_some() {
        status.published_end
    } else {
        Some(bounds.root.end_offset())
    };
    TierRow {
        topic: topic.to_owned(),
        partition: partition.id.index,
        log_start: bounds.log_start.0,
        local_start: partition.local_start().0,
        high_watermark: bounds.high_watermark.0,
        local_bytes: partition.local_bytes(),
        tiered_end: bounds.root.end_offset().0,
        published_end: published_end.map_or(0, |end| end.0),
        remote_bytes: bounds.root.size_bytes(),
        fragments: bounds
            .root
            .entries()
            .iter()
            .map(|entry| (FAN_OUT as u64).saturating_pow(entry.name.level.into()))
            .sum(),
        pending_bytes: if is_tiered { partition.backlog_bytes() } else { 0 },
        upload_lag_ms: status.lag.as_millis() as u64,
        last_error: status.last_error.map(|error| error.to_string()),
    }
}

pub async fn status(node: &Node, topic: Option<String>) -> Result<Outcome, Setback> {
    let partitions = each(node, topic.as_deref(), PARTITIONS_IN_FLIGHT_MAX, |led| async move {
        if led.partition.replica().is_none() {
            confirm(&led.partition).await?;
        }
        Ok(row(&led.topic.name, &led.partition))
    });
    let partitions = partitions.await?;
    let store = node.archive.as_ref().map(|archive| &archive.bucket().store).map(|store| Store {
        url: Some(store.to_string()),
        requests: store
            .counters()
            .operations()
            .map(|(name, it)| (name.to_owned(), it.requests.load(Relaxed)))
            .into(),
    });
    Ok(Outcome::TierStatus { store: store.unwrap_or_default(), partitions })
}

pub async fn flush(node: &Arc<Node>, topic: Option<String>) -> Result<Outcome, Setback> {
    archive(node)?;
    node.check_writable()?;
    let is_named = topic.is_some();
    let partitions = each(node, topic.as_deref(), PARTITIONS_IN_FLIGHT_MAX, |led| async move {
        if led.partition.settings().remote_storage {
            confirm(&led.partition).await?;
            let end = led.partition.ledger.bounds().high_watermark;
            led.uploader()?.ok_or(Error::Stopped)?.flush(end).await?;
        } else if is_named {
            return Err(Setback::lasting(
                "the topic is not tiered: set remote.storage.enable=true on it, and unset \
                 remote.log.copy.disable",
            ));
        }
        Ok(led.name())
    });
    let partitions = partitions.await?;
    for group in (0..SHARDS).map(GroupId::Shard).chain([GroupId::Catalog]) {
        let leader = node
            .mesh
            .leader(group)
            .ok_or_else(|| Setback::passing(format!("{group} has no leader")))?;
        let published = node.ask::<Result<u64, String>>(leader.node, Call::Publish(group)).await;
        published.map_err(Setback::passing)?.map_err(Setback::passing)?;
    }
    Ok(Outcome::Flushed { partitions })
}

pub async fn verify(node: &Node, topic: Option<String>) -> Result<Outcome, Setback> {
    let archive = archive(node)?;
    let partitions = each(node, topic.as_deref(), VERIFICATIONS_MAX, |led| async move {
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
            archive.reader.verify(partition.id, partition.ledger.bounds().root).await?.faults
        {
            // Retention and merging delete objects all the time, and the root has moved on.
            let bounds = partition.ledger.bounds();
            let offset = fault.base_offset.max(bounds.log_start);
            let names = |entry: &Entry| match entry.is_group() {
                true => (entry.base_offset()..entry.next_offset).contains(&offset),
                false => {
                    (entry.base_offset(), entry.next_offset)
                        == (fault.base_offset, fault.next_offset)
                }
            };
            if offset >= fault.next_offset || !bounds.root.entries().iter().any(names) {
                continue;
            }
            let is_repaired = match partition.ledger.uploader() {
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
        Ok(Verdict { topic, partition, problems })
    });
    Ok(Outcome::Verified { partitions: partitions.await? })
}

pub async fn sweep(node: &Node, topic: Option<String>, dry_run: bool) -> Result<Outcome, Setback> {
    let archive = archive(node)?;
    node.check_writable()?;
    let swept = each(node, topic.as_deref(), PARTITIONS_IN_FLIGHT_MAX, |led| async move {
        match led.uploader()? {
            Some(uploader) => Ok((led.name(), uploader.sweep(dry_run).await?.objects)),
            None => Ok((led.name(), Vec::new())),
        }
    });
    let (partitions, objects): (Vec<_>, Vec<_>) = swept.await?.into_iter().unzip();
    let mut objects = objects.concat();
    if topic.is_none() && node.cluster.replica().leading().is_some() {
        node.cluster.replica().confirm().await.map_err(error_of).map_err(Setback::passing)?;
        for &deleted in node.catalog().deleted.keys() {
            objects.extend(archive.bucket().list_topic(deleted).await?);
            if !dry_run {
                archive::reap(node, deleted).await?;
            }
        }
    }
    let objects = objects.into_iter().map(|(key, size_bytes)| Object { key, size_bytes }).collect();
    Ok(Outcome::Swept { partitions, objects })
}
