//! Tells a shard's coordinator of new records as they are committed, so that waiting workers get them
//! at once. It keeps one long poll open at each node that leads a partition in use.

use std::collections::BTreeMap;
use std::time::Duration;

use esker_coordinator::queues::QueueRequest;
use esker_types::{NodeId, PartitionId};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::coordinators::Coordinators;
use crate::shard::Shard;

const POLL_TIME: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(250);
/// A poll costs a little for each partition, so it is followed by a pause of one millisecond for
/// every this many partitions.
const PARTITIONS_PER_MS: usize = 100;

/// The partitions to watch, by leader.
pub type Watched = BTreeMap<NodeId, Vec<PartitionId>>;

pub async fn run(coordinators: &Coordinators, shard: &Shard, mut wanted: watch::Receiver<Watched>) {
    loop {
        let watched = wanted.borrow_and_update().clone();
        let polls =
            watched.into_iter().map(|(leader, ids)| follow(coordinators, shard, leader, ids));
        tokio::select! {
            biased;
            _ = wanted.changed() => {}
            _ = async { join_all(polls).await; std::future::pending::<()>().await } => {}
        }
    }
}

async fn follow(coordinators: &Coordinators, shard: &Shard, leader: NodeId, ids: Vec<PartitionId>) {
    let mut known: BTreeMap<_, _> = ids.into_iter().map(|id| (id, None)).collect();
    loop {
        let Some(news) = coordinators
            .partitions
            .watch_at(leader, known.clone().into_iter().collect(), POLL_TIME)
            .await
        else {
            sleep(RETRY).await;
            continue;
        };
        let news: Vec<_> = news.into_iter().map(|(id, extent)| (id, Some(extent))).collect();
        known.extend(news.iter().copied());
        shard.tell_queues(QueueRequest::Learn(news)).await;
        match (known.len() / PARTITIONS_PER_MS) as u64 {
            0 => tokio::task::yield_now().await,
            rest_ms => sleep(Duration::from_millis(rest_ms)).await,
        }
    }
}
