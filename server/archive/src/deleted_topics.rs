//! Ends the undo periods of deleted topics and then removes their objects, on the catalog's leader.
//!
//! An upload can land after its topic is gone. So the removal is repeated at growing intervals, and
//! the tombstone stays until every node has known of it for longer than a request can take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{CatalogVersion, Cluster};
use esker_metadata::catalog::Command;
use esker_tiering::Error;
use esker_types::TopicId;
use tokio::time::{Instant, sleep};

use crate::archive::Archive;
use crate::publish::PublishSource;

const INTERVAL: Duration = Duration::from_secs(1);
/// The largest fragment, at the slowest rate that a request is allowed, takes 69 minutes.
const GRACE_PERIOD: Duration = Duration::from_secs(2 * 3600);

struct Cleanup {
    began: Instant,
    /// Since when every node has known of the deletion.
    since: Instant,
    due: Instant,
}

pub async fn run(cluster: Arc<Cluster>, archive: Option<Arc<Archive>>) {
    tokio::join!(end_undo_periods(&cluster), remove_objects(cluster.clone(), archive));
}

async fn end_undo_periods(cluster: &Cluster) {
    loop {
        sleep(INTERVAL).await;
        let (catalog, clock) = (cluster.catalog(), &cluster.host.clock);
        let is_leader = cluster.catalog_group.replica().leading().is_some();
        let Some(now_ms) = clock.checked_ms().filter(|_| is_leader) else { continue };
        let (version, expiry_ms) = (catalog.version, clock.expiry_ms());
        if catalog.has_deleted_to_expire(now_ms, expiry_ms) {
            cluster.submit(&Command::ExpireDeleted { version, now_ms, expiry_ms }).await.ok();
        }
    }
}

async fn remove_objects(cluster: Arc<Cluster>, archive: Option<Arc<Archive>>) {
    let mut cleanups = BTreeMap::<TopicId, Cleanup>::new();
    loop {
        sleep(INTERVAL).await;
        let catalog = cluster.catalog();
        let is_leader = cluster.catalog_group.replica().leading().is_some();
        cleanups.retain(|id, _| is_leader && catalog.deleted.contains_key(id));
        for (&id, tombstone) in catalog.deleted.iter().filter(|_| is_leader) {
            let now = Instant::now();
            let cleanup =
                cleanups.entry(id).or_insert(Cleanup { began: now, since: now, due: now });
            if now < cleanup.due {
                continue;
            }
            if tombstone.tiered_ever {
                if !all_have_reached(&cluster, catalog.version).await {
                    cleanup.since = now;
                }
                if let Some(archive) = &archive
                    && archive.remove_deleted_topic(id).await.is_err()
                {
                    break;
                }
                cleanup.due = now + (now - cleanup.began) / 2;
            }
            if !tombstone.tiered_ever || now >= cleanup.since + GRACE_PERIOD {
                cluster.submit(&Command::ForgetDeleted(id)).await.ok();
            }
        }
    }
}

async fn all_have_reached(cluster: &Arc<Cluster>, version: u64) -> bool {
    let all: Vec<_> = cluster.catalog().nodes.keys().copied().collect();
    let versions =
        futures::future::join_all(all.into_iter().map(|id| cluster.peers.call(id, CatalogVersion)));
    versions.await.into_iter().all(|theirs| theirs.is_ok_and(|theirs| theirs >= version))
}

impl Archive {
    /// Removes the objects of a topic that has a tombstone. The catalog is published first, so that
    /// no restore looks for them.
    pub async fn remove_deleted_topic(&self, topic: TopicId) -> Result<(), Error> {
        self.publish(PublishSource::Catalog).await?;
        self.bucket().remove_topic(topic).await.map(drop)
    }
}
