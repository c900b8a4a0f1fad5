//! Copies of the catalog and the group offsets in the bucket. Each is its leader's to publish, as
//! the document that has its group's name. The leader also notices when its copy has vanished,
//! and publishes it again.

use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::SHARDS;
use esker_replication::GroupId;
use esker_segment::envelope::unpack;
use esker_tiering::{Bucket, Document, Error};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::{Archive, catalog};
use crate::cluster::Call;
use crate::node::Node;

const CATALOG_INTERVAL: Duration = Duration::from_millis(500);
/// Consumers commit all the time, and every copy costs four requests.
const OFFSETS_INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(node: &Node, archive: &Archive) {
    let catalog_changes = async {
        loop {
            let outcome = publish_version(node, GroupId::Catalog, false).await;
            match &outcome {
                Ok(_) | Err(Error::Stopped) => archive.catalog_failures.clear(),
                Err(error) => archive.catalog_failures.failed("publish the catalog", error),
            }
            pause_after(GroupId::Catalog, outcome).await;
            sleep(CATALOG_INTERVAL).await;
        }
    };
    let all_documents = async {
        loop {
            sleep(OFFSETS_INTERVAL).await;
            for group in (0..SHARDS).map(GroupId::Shard).chain([GroupId::Catalog]) {
                pause_after(group, publish(node, group).await).await;
            }
        }
    };
    tokio::join!(catalog_changes, all_documents);
}

/// Backs off in an outage.
async fn pause_after(group: GroupId, outcome: Result<u64, Error>) {
    if let Err(error @ (Error::Unavailable(_) | Error::Misconfigured(_))) = outcome {
        tracing::debug!(%group, "not published: {error}");
        sleep(4 * CATALOG_INTERVAL).await;
    }
}

/// Returns once the bucket has this node's catalog, or a later one.
pub async fn await_catalog(node: &Arc<Node>, archive: &Archive) {
    let version = node.catalog().version;
    let mut seen = archive.catalog_seen.lock().await;
    while *seen < version {
        let leader = node.mesh.wait_for_leader(GroupId::Catalog, |_| true).await;
        match node.ask::<Result<u64, String>>(leader.node, Call::Publish(GroupId::Catalog)).await {
            Ok(Ok(published)) if published >= version => *seen = published,
            _ => sleep(CATALOG_INTERVAL).await,
        }
    }
}

/// Puts all that `group` has committed in the bucket, and returns its version. Only its leader can.
pub async fn publish(node: &Node, group: GroupId) -> Result<u64, Error> {
    let archive = archive_of_leader(node, group)?;
    let lost = lost_documents(node, archive, group).await?;
    let version = publish_version(node, group, !lost.is_empty()).await?;
    for key in lost {
        archive.bucket().store.counters().rewrote(&key);
    }
    Ok(version)
}

fn archive_of_leader(node: &Node, group: GroupId) -> Result<&Archive, Error> {
    node.replica(group).and_then(|replica| replica.leading()).ok_or(Error::Stopped)?;
    node.archive.as_deref().ok_or(Error::Stopped)
}

/// The keys of what this node last published for `group`, and the bucket no longer has.
async fn lost_documents(
    node: &Node,
    archive: &Archive,
    group: GroupId,
) -> Result<Vec<String>, Error> {
    let known = archive.published.lock().await.get(&group).copied();
    let Some(version) = known else { return Ok(Vec::new()) };
    let (bucket, name) = (archive.bucket(), group.to_string());
    let mut lost = Vec::from_iter(bucket.lost_state(Document::Public(&name), version).await?);
    let current = node.catalog();
    // A later catalog is about to be published anyway, with its secrets.
    if group == GroupId::Catalog && current.version == version && catalog::has_secrets(&current) {
        lost.extend(bucket.lost_state(catalog::SECRETS, version).await?);
    }
    Ok(lost)
}

/// Publishes the present version, unless this node has done so before and it is not lost.
async fn publish_version(node: &Node, group: GroupId, is_lost: bool) -> Result<u64, Error> {
    let archive = node.archive.as_ref().ok_or(Error::Stopped)?;
    let mut published = archive.published.lock().await;
    archive_of_leader(node, group)?;
    if !crate::rollback::has_passed(node, group) {
        return Err(Error::Unavailable(format!(
            "{group} has not been compared with the store yet: is the store reachable?"
        )));
    }
    let known = published.get(&group).copied().filter(|_| !is_lost);
    let version = if let GroupId::Shard(index) = group {
        let shard = node.replicas.shard(index).ok_or(Error::Stopped)?;
        // Version 0 is an empty ledger, as is a missing document.
        let Some((version, content)) = shard.ledger_after(known.or(Some(0))) else {
            return Ok(known.unwrap_or(0));
        };
        archive.verified().await;
        archive.bucket().publish_state(group.to_string().as_str(), version, &content).await?;
        version
    } else {
        let current = node.catalog();
        if let Some(known) = known.filter(|known| *known >= current.version) {
            return Ok(known);
        }
        archive.verified().await;
        catalog::publish(archive.bucket(), &current).await?;
        current.version
    };
    published.insert(group, version);
    Ok(version)
}

/// The highest published copy, with its generation and version. The catalog's lacks its secrets.
pub async fn read_document<T: DeserializeOwned>(
    bucket: &Bucket,
    group: GroupId,
) -> Result<Option<(T, (u32, u64))>, Error> {
    let Some(state) = bucket.read_state(group.to_string().as_str()).await? else { return Ok(None) };
    let damaged =
        |error| Error::Damaged { key: format!("state/{group}"), reason: format!("{error}") };
    Ok(Some((unpack(&state.content).map_err(damaged)?, (state.generation, state.version))))
}
