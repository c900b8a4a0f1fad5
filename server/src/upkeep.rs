//! The node's one timer for its logs. It makes a round every second, which an idle partition
//! mostly sits out.

use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::SHARDS;
use esker_replication::{GroupId, Replica};
use futures::future::join_all;
use tokio::time::sleep;

use crate::cluster;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(node: Arc<Node>) {
    let partitions = async {
        loop {
            sleep(INTERVAL).await;
            let (mut due, mut used_bytes) = (node.replicas.partitions(), 0);
            due.retain(|partition| {
                let is_due = partition.enter_round(node.space.pressure());
                used_bytes += partition.weighed_bytes();
                is_due
            });
            node.space.measure(&node, used_bytes);
            for (count, partition) in due.into_iter().enumerate() {
                let replica = partition.replica();
                replica.inspect(|it| node.repairs.look_at(GroupId::Partition(partition.id), it));
                if replica.is_some_and(|replica| replica.has_stopped()) {
                    node.replicas.ailing.notify_one();
                } else if node.replicas.version().is_some() {
                    partition.keep_house(&node);
                }
                if count % 256 == 255 {
                    tokio::task::yield_now().await;
                }
            }
        }
    };
    let command_logs = async {
        loop {
            sleep(INTERVAL).await;
            let groups = (0..SHARDS).map(GroupId::Shard).chain([GroupId::Catalog]);
            let replicas: Vec<_> = groups
                .filter_map(|group| {
                    node.replica(group).inspect(|it| node.repairs.look_at(group, it))
                })
                .collect();
            let (stopped, replicas): (Vec<_>, _) =
                replicas.into_iter().partition(|replica| replica.has_stopped());
            if !stopped.is_empty() {
                node.replicas.ailing.notify_one();
            }
            join_all(replicas.iter().map(|replica| shorten(replica))).await;
        }
    };
    let (moves, catalog) = (cluster::report_moves(node.clone()), cluster::keep_open(node.clone()));
    tokio::join!(partitions, command_logs, moves, catalog);
}

/// A command log needs no sealed segment, since a snapshot says as much.
async fn shorten(replica: &Replica) {
    let sealed = replica.log().summaries().nth_back(1);
    if let Some(sealed) = sealed
        && let Err(error) = replica.evict(sealed.end).await
    {
        tracing::warn!(%error, "can't remove an old segment");
    }
}
