//! Copies of the catalog and the group offsets in the bucket. Each is its leader's to publish, as
//! the document that has its group's name.

use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::SHARDS;
use esker_replication::GroupId;
use esker_segment::envelope::{pack, unpack};
use esker_tiering::{Bucket, Error};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::Archive;
use crate::cluster::Call;
use crate::node::Node;

const CATALOG_INTERVAL: Duration = Duration::from_millis(500);
/// Consumers commit all the time, and every copy costs four requests.
const OFFSETS_INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(node: &Node) {
    let mut offsets_due = Instant::now() + OFFSETS_INTERVAL;
    loop {
        let mut groups = vec![GroupId::Catalog];
        if Instant::now() >= offsets_due {
            offsets_due = Instant::now() + OFFSETS_INTERVAL;
            groups.extend((0..SHARDS).map(GroupId::Shard));
        }
        for group in groups {
            // The uploaders report an outage.
            if let Err(error @ (Error::Unavailable(_) | Error::Misconfigured(_))) =
                publish(node, group).await
            {
                tracing::debug!(%group, "not published: {error}");
                sleep(4 * CATALOG_INTERVAL).await;
            }
        }
        sleep(CATALOG_INTERVAL).await;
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
    let archive = node.archive.as_ref().ok_or(Error::Stopped)?;
    let mut published = archive.published.lock().await;
    node.replica(group).and_then(|replica| replica.leading()).ok_or(Error::Stopped)?;
    let known = published.get(&group).copied();
    let fresh = match group {
        GroupId::Shard(index) => {
            // Version 0 is an empty ledger, as is a missing document.
            node.replicas.shard(index).ok_or(Error::Stopped)?.ledger_after(known.or(Some(0)))
        }
        _ => Some(node.catalog())
            .filter(|it| Some(it.version) > known)
            .map(|it| (it.version, pack(&*it))),
    };
    let Some((version, content)) = fresh else { return Ok(known.unwrap_or(0)) };
    archive.verified().await;
    archive.bucket().publish_state(&group.to_string(), version, &content).await?;
    published.insert(group, version);
    Ok(version)
}

/// The highest published copy, with its generation and version.
pub async fn read_document<T: DeserializeOwned>(
    bucket: &Bucket,
    group: GroupId,
) -> Result<Option<(T, (u32, u64))>, Error> {
    let Some(state) = bucket.read_state(&group.to_string()).await? else { return Ok(None) };
    let damaged =
        |error| Error::Damaged { key: format!("state/{group}"), reason: format!("{error}") };
    Ok(Some((unpack(&state.content).map_err(damaged)?, (state.generation, state.version))))
}
