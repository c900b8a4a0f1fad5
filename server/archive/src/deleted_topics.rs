//! Ends the undo periods of deleted topics and then removes their objects, on the catalog's leader.
//!
//! An upload can land after its topic is gone. So the removal is repeated at growing intervals, and
//! the tombstone stays until every node has known of it for longer than a request can take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{CatalogVersion, Cluster};
use esker_metadata::catalog::{Command, UndoDeadlines};
use esker_metadata::shared_map::SharedMap;
use esker_tiering::Error;
use esker_types::TopicId;
use tokio::time::{Instant, sleep};

use crate::archive::Archive;
use crate::publish::PublishSource;

const INTERVAL: Duration = Duration::from_secs(1);
/// The largest fragment, at the slowest rate that a request is allowed, takes 69 minutes.
const GRACE_PERIOD: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone, Copy)]
struct Cleanup {
    began: Instant,
    /// Since when every node has known of the deletion.
    since: Instant,
}

pub async fn run(cluster: Arc<Cluster>, archive: Option<Arc<Archive>>) {
    tokio::join!(end_undo_periods(&cluster), remove_objects(cluster.clone(), archive));
}

async fn end_undo_periods(cluster: &Cluster) {
    let mut deadlines = UndoDeadlines::default();
    loop {
        sleep(INTERVAL).await;
        deadlines.follow(&cluster.catalog());
        let clock = &cluster.host.clock;
        let is_leader = cluster.catalog_group.replica().leading().is_some();
        let Some(now_ms) = clock.checked_ms().filter(|_| is_leader) else { continue };
        if let Some(command) = deadlines.due(now_ms, clock.expiry_ms()) {
            cluster.submit(&command).await.ok();
        }
    }
}

async fn remove_objects(cluster: Arc<Cluster>, archive: Option<Arc<Archive>>) {
    // Each tombstone under the time of its next turn. It has no `Cleanup` before its first.
    let mut queue = BTreeMap::<(Instant, TopicId), Option<Cleanup>>::new();
    let mut queued = SharedMap::default();
    loop {
        sleep(INTERVAL).await;
        if cluster.catalog_group.replica().leading().is_none() {
            queue.clear();
            queued = SharedMap::default();
            continue;
        }
        let (catalog, round) = (cluster.catalog(), Instant::now());
        for (id, old, _) in catalog.deleted.changes_since(&queued) {
            if old.is_none() {
                queue.insert((round, *id), None);
            }
        }
        queued = catalog.deleted.clone();
        while let Some(((due, id), cleanup)) = queue.pop_first() {
            let Some(tombstone) = catalog.deleted.get(&id) else { continue };
            if due > round {
                queue.insert((due, id), cleanup);
                break;
            }
            let now = Instant::now();
            let mut cleanup = cleanup.unwrap_or(Cleanup { began: now, since: now });
            if tombstone.tiered_ever {
                if !all_have_reached(&cluster, catalog.version).await {
                    cleanup.since = now;
                }
                if let Some(archive) = &archive
                    && archive.remove_deleted_topic(id).await.is_err()
                {
                    queue.insert((due, id), Some(cleanup));
                    break;
                }
            }
            if !tombstone.tiered_ever || now >= cleanup.since + GRACE_PERIOD {
                cluster.submit(&Command::ForgetDeleted(id)).await.ok();
            }
            let next = now + (now - cleanup.began) / 2;
            queue.insert((next.max(round + INTERVAL), id), Some(cleanup));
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
