//! Removes the objects of deleted topics, on the catalog's leader.
//!
//! An upload can land after its topic is gone. So the removal is repeated at growing intervals, and
//! the tombstone stays until every node has known of it for longer than a request can take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::Command;
use esker_replication::GroupId;
use esker_segment::TopicId;
use esker_tiering::Error;
use tokio::time::{Instant, sleep};

use super::publish;
use crate::cluster::Call;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(1);
/// The largest fragment, at the slowest rate that a request is allowed, takes 69 minutes.
const MOURNING: Duration = Duration::from_secs(2 * 3600);

struct Mourning {
    began: Instant,
    /// From when every node has known.
    since: Instant,
    due: Instant,
}

pub async fn run(node: Arc<Node>) {
    let mut mourned = BTreeMap::<TopicId, Mourning>::new();
    loop {
        sleep(INTERVAL).await;
        let catalog = node.catalog();
        let is_leader = node.cluster.replica().leading().is_some();
        mourned.retain(|id, _| is_leader && catalog.deleted.contains_key(id));
        for (&id, tombstone) in catalog.deleted.iter().filter(|_| is_leader) {
            let now = Instant::now();
            let mourning =
                mourned.entry(id).or_insert(Mourning { began: now, since: now, due: now });
            if now < mourning.due {
                continue;
            }
            if tombstone.tiered_ever {
                if !all_have_reached(&node, catalog.version).await {
                    mourning.since = now;
                }
                if reap(&node, id).await.is_err() {
                    break;
                }
                mourning.due = now + (now - mourning.began) / 2;
            }
            if !tombstone.tiered_ever || now >= mourning.since + MOURNING {
                node.cluster.submit(&Command::ForgetDeleted(id)).await.ok();
            }
        }
    }
}

/// Removes the objects of a topic that has a tombstone. The catalog is published first, so that no
/// heir looks for them.
pub async fn reap(node: &Node, topic: TopicId) -> Result<(), Error> {
    let Some(archive) = &node.archive else { return Ok(()) };
    publish(node, GroupId::Catalog).await?;
    archive.bucket().remove_topic(topic).await.map(drop)
}

async fn all_have_reached(node: &Arc<Node>, version: u64) -> bool {
    let all: Vec<_> = node.catalog().nodes.keys().copied().collect();
    let versions =
        futures::future::join_all(all.into_iter().map(|id| node.ask::<u64>(id, Call::Version)));
    versions.await.into_iter().all(|theirs| theirs.is_ok_and(|theirs| theirs >= version))
}
