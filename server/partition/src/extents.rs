//! The bounds and sizes of partitions, wherever they are led.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::operator::TierRow;
use esker_cluster::PeerCall;
use esker_coordinator::queues::{Extent, Extents};
use esker_metadata::catalog::Catalog;
use esker_types::{NodeId, PartitionId, RaftGroup};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};

use crate::partition::Partition;
use crate::partitions::Partitions;
use crate::tier_row::tier_row;
use crate::watcher::Watcher;

const LOOK_TIME_MAX: Duration = Duration::from_secs(1);
const WATCH_TIME_MAX: Duration = Duration::from_secs(30);

/// Asks for the extents that differ from the known ones, and waits this long for any to differ.
#[derive(Serialize, Deserialize)]
struct WatchExtents(Vec<(PartitionId, Option<Extent>)>, Duration);

impl PeerCall for WatchExtents {
    const NAME: &str = "watch-extents";
    type Response = Extents;
}

/// Asks where the records are, of those partitions that the node leads.
#[derive(Serialize, Deserialize)]
struct TierRows(Vec<PartitionId>);

impl PeerCall for TierRows {
    const NAME: &str = "tier-rows";
    type Response = BTreeMap<PartitionId, TierRow>;
}

pub fn register_calls(partitions: &Arc<Partitions>) {
    let peers = &partitions.cluster().peers;
    peers.register(partitions, |partitions, WatchExtents(known, wait)| async move {
        partitions.watch_here(known, wait).await
    });
    peers.register(partitions, |partitions, TierRows(ids)| async move {
        partitions.tier_rows_here(ids)
    });
}

pub fn extent(partition: &Partition) -> Extent {
    let bounds = partition.state.bounds();
    Extent { start: bounds.log_start.0, stable: bounds.last_stable.0, end: bounds.high_watermark.0 }
}

pub fn partitions_of<'a>(
    catalog: &'a Catalog,
    topics: impl IntoIterator<Item = &'a String> + 'a,
) -> impl Iterator<Item = PartitionId> + 'a {
    let topics = topics.into_iter().filter_map(|name| catalog.topics.by_name(name));
    topics.flat_map(|it| it.partition_ids())
}

impl Partitions {
    pub fn extent_here(&self, id: PartitionId) -> Result<Extent, ResponseError> {
        self.led(id).map(|partition| extent(&partition))
    }

    /// The extents of those partitions whose leaders answer.
    pub async fn extents(&self, ids: impl IntoIterator<Item = PartitionId>) -> Extents {
        let request = |ids: &[PartitionId]| {
            WatchExtents(ids.iter().map(|id| (*id, None)).collect(), Duration::ZERO)
        };
        let responses = self.cluster().call_leaders(with_groups(ids), LOOK_TIME_MAX, request).await;
        responses.into_iter().flat_map(|(_, extents)| extents).flatten().collect()
    }

    /// Leaves out the partitions that have no known leader.
    pub fn by_leader(
        &self,
        ids: impl IntoIterator<Item = PartitionId>,
    ) -> BTreeMap<NodeId, Vec<PartitionId>> {
        let by_leader = self.cluster().by_leader(with_groups(ids)).into_iter();
        by_leader.filter_map(|(leader, ids)| Some((leader?, ids))).collect()
    }

    /// Waits until some partitions that `leader` leads differ from `known`, and returns their extents.
    pub async fn watch_at(
        &self,
        leader: NodeId,
        known: Vec<(PartitionId, Option<Extent>)>,
        wait: Duration,
    ) -> Option<Extents> {
        let watching = self.cluster().peers.call(leader, WatchExtents(known, wait));
        timeout(wait + LOOK_TIME_MAX, watching).await.ok()?.ok()
    }

    async fn watch_here(
        &self,
        known: Vec<(PartitionId, Option<Extent>)>,
        wait: Duration,
    ) -> Extents {
        let led = known.into_iter().filter_map(|(id, known)| Some((self.led(id).ok()?, known)));
        let (led, deadline): (Vec<_>, _) =
            (led.collect(), Instant::now() + wait.min(WATCH_TIME_MAX));
        let watcher = Arc::new(Watcher::default());
        loop {
            if !wait.is_zero() {
                led.iter().for_each(|(it, _)| it.state.watch(it.id, &watcher));
            }
            let now = led.iter().map(|(partition, known)| (partition.id, extent(partition), known));
            let news: Extents = now
                .filter(|(_, now, known)| **known != Some(*now))
                .map(|it| (it.0, it.1))
                .collect();
            if !news.is_empty() || Instant::now() >= deadline {
                return news;
            }
            timeout_at(deadline, watcher.notified()).await.ok();
        }
    }

    fn tier_rows_here(&self, ids: Vec<PartitionId>) -> BTreeMap<PartitionId, TierRow> {
        let catalog = self.cluster().catalog();
        let row = |id: PartitionId| {
            // A deleted topic's leader has a row too, though it answers no client.
            let leading = self.get(id).filter(|partition| partition.leading().is_some());
            let partition = leading.or_else(|| self.led(id).ok())?;
            Some((id, tier_row(&catalog.placed_topic(id.topic)?.name, &partition)))
        };
        ids.into_iter().filter_map(row).collect()
    }

    /// Leaves out the partitions whose leaders do not answer.
    pub async fn tier_rows(&self, ids: Vec<PartitionId>) -> BTreeMap<PartitionId, TierRow> {
        let request = |ids: &[PartitionId]| TierRows(ids.to_vec());
        let responses = self.cluster().call_leaders(with_groups(ids), LOOK_TIME_MAX, request).await;
        responses.into_iter().flat_map(|(_, rows)| rows).flatten().collect()
    }
}

fn with_groups(ids: impl IntoIterator<Item = PartitionId>) -> Vec<(RaftGroup, PartitionId)> {
    ids.into_iter().map(|id| (RaftGroup::Partition(id), id)).collect()
}
