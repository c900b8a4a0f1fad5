//! Tells every node to hold back the producers of a queue that is past its backlog limit.

use esker_metadata::catalog::Catalog;
use esker_metadata::settings::QueueSettings;
use esker_partition::{BACKPRESSURE_TIME, SetBackpressure, TopicBackpressure};
use futures::future::join_all;
use tokio::time::timeout;

use crate::coordinators::Coordinators;

pub fn backpressure_of(
    catalog: &Catalog,
    settings: &QueueSettings,
    backlog: i64,
) -> Vec<TopicBackpressure> {
    let is_over = settings.is_over_budget(backlog);
    let topics =
        settings.topics.iter().filter(|_| is_over).filter_map(|it| catalog.topics.by_name(it));
    topics
        .map(|topic| TopicBackpressure { topic: topic.id, refuses: settings.refuses_producers })
        .collect()
}

pub async fn announce(coordinators: &Coordinators, shard: u16, holds: Vec<TopicBackpressure>) {
    let catalog = coordinators.cluster.catalog();
    let calls: Vec<_> = coordinators
        .cluster
        .live_nodes(&catalog)
        .map(|(id, _)| coordinators.cluster.peers.call(id, SetBackpressure(shard, holds.clone())))
        .collect();
    timeout(BACKPRESSURE_TIME / 3, join_all(calls)).await.ok();
}
