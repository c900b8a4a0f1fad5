//! What Fetch and ListOffsets need in order to serve `__consumer_offsets`.

use std::sync::Arc;

use esker_cluster::TopicRef;
use esker_coordinator::{OFFSETS_TOPIC, OFFSETS_TOPIC_ID, ReadableTopics};
use esker_host::network::Chunk;
use esker_metadata::catalog::Catalog;
use esker_partition::{Batches, Records};
use esker_types::Offset;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use tokio::sync::Notify;

use crate::broker::Broker;

/// Whether `named` is the topic that the shards serve.
pub fn is_named(catalog: &Catalog, named: TopicRef) -> bool {
    let matches = match named {
        TopicRef::Name(name) => name == OFFSETS_TOPIC,
        TopicRef::Id(id) => id == OFFSETS_TOPIC_ID.0,
    };
    matches && catalog.offsets_topic().is_some()
}

/// Returns the high watermark too.
pub async fn read(
    broker: &Broker,
    asked: &FetchPartition,
    limit_bytes: usize,
    at_least_one: bool,
) -> Result<(Offset, Batches), ResponseError> {
    let leader =
        broker.coordinators.offsets_partition(asked.partition, asked.current_leader_epoch)?;
    let (end, bytes) = leader.read(Offset(asked.fetch_offset), limit_bytes, at_least_one).await?;
    let runs = Vec::from_iter((!bytes.is_empty()).then(|| Records(Chunk::Memory(bytes))));
    Ok((end, Batches { runs, aborted: Vec::new() }))
}

pub fn watch(broker: &Broker, asked: &FetchPartition, watcher: &Arc<Notify>) {
    if let Ok(leader) = broker.coordinators.offsets_partition(asked.partition, -1) {
        leader.watch(watcher);
    }
}
