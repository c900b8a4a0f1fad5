//! DescribeProducers: the idempotent producers that this node's replica of a partition remembers.

use std::collections::BTreeSet;

use esker_cluster::TopicRef;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};

use crate::api::offsets_topic;
use crate::broker::Broker;
use crate::response_room::ResponseRoom;
use crate::session::Caller;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    // A partition is described once, so that a small request cannot ask for a huge answer.
    let (mut seen, room) = (BTreeSet::new(), ResponseRoom::new(broker));
    let topics = request.topics.iter().map(|topic| {
        let indexes = topic.partition_indexes.iter().filter(|it| seen.insert((&topic.name, **it)));
        let partitions = indexes.map(|&index| {
            let answer = PartitionResponse::default().with_partition_index(index);
            let has_room = room.check().map_err(|full| full.error);
            let answer = match has_room.and_then(|()| producers(broker, &topic.name, index)) {
                Ok(producers) => answer.with_active_producers(producers),
                Err(error) => answer.with_error_code(error.code()),
            };
            room.count(&answer, caller.version);
            answer
        });
        TopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

fn producers(
    broker: &Broker,
    topic: &str,
    index: i32,
) -> Result<Vec<ProducerState>, ResponseError> {
    let (catalog, named) = (broker.cluster.catalog(), TopicRef::Name(topic));
    if offsets_topic::is_named(&catalog, named) {
        return broker.coordinators.offsets_partition(index, -1).map(|_| Vec::new());
    }
    let partition = broker.partitions.look_up(&catalog, named, index)?;
    let open = partition.state.transactions(|all| all.open().clone());
    Ok(partition.state.producers(|producers| {
        let states = producers.iter().map(|(id, producer)| {
            let (last_sequence, last_timestamp_ms) = producer.last_written().unwrap_or((-1, -1));
            ProducerState::default()
                .with_producer_id(id.into())
                .with_producer_epoch(producer.epoch().into())
                .with_last_sequence(last_sequence)
                .with_last_timestamp(last_timestamp_ms)
                .with_coordinator_epoch(-1)
                .with_current_txn_start_offset(open.0.get(&id).map_or(-1, |it| it.first_offset.0))
        });
        states.collect()
    }))
}
