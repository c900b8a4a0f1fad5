//! ListOffsets and OffsetForLeaderEpoch. A leader answers only after a majority has confirmed it,
//! and the largest timestamp is looked for in both tiers.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::TopicRef;
use esker_log::Found;
use esker_partition::{LEADER_WAIT, OffsetQuery, Partition};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use tokio::time::{Instant, timeout_at};

use crate::api::offsets_topic;
use crate::broker::Broker;
use crate::requests::repeated;
use crate::session::Caller;

/// The timeout for a search in the bucket, if the request has none.
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(20);

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let time_limit =
        u64::try_from(request.timeout_ms).ok().filter(|ms| *ms > 0).map(Duration::from_millis);
    let deadline = Instant::now() + time_limit.unwrap_or(TIMEOUT_DEFAULT);
    let all = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|it| (&topic.name, it.partition_index)));
    let (repeated, only_stable) = (&repeated(all), request.isolation_level == 1);
    let topics = request.topics.iter().map(async |topic| {
        let partitions = topic.partitions.iter().map(async |asked| {
            let found = match repeated.contains(&(&topic.name, asked.partition_index)) {
                true => Err(ResponseError::InvalidRequest),
                false => {
                    let found = timeout_at(
                        deadline,
                        find(broker, caller.version, only_stable, &topic.name, asked),
                    )
                    .await;
                    found.unwrap_or(Err(ResponseError::RequestTimedOut))
                }
            };
            let answer =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            match found {
                Ok(Some(Found { offset, timestamp_ms, leader_epoch })) => answer
                    .with_offset(offset.0)
                    .with_timestamp(timestamp_ms)
                    .with_leader_epoch(if caller.version >= 4 { leader_epoch } else { -1 }),
                Ok(None) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        ListOffsetsTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(join_all(partitions).await)
    });
    ListOffsetsResponse::default().with_topics(join_all(topics).await)
}

async fn find(
    broker: &Broker,
    version: i16,
    only_stable: bool,
    topic: &str,
    asked: &ListOffsetsPartition,
) -> Result<Option<Found>, ResponseError> {
    let query = match (asked.timestamp, version) {
        (0.., _) => Ok(OffsetQuery::Time(asked.timestamp)),
        (-1, _) => Ok(OffsetQuery::Latest),
        (-2, _) => Ok(OffsetQuery::Earliest),
        (-3, 7..) => Ok(OffsetQuery::LargestTimestamp),
        (-4, 8..) => Ok(OffsetQuery::EarliestLocal),
        (-5, 9..) => Ok(OffsetQuery::LatestTiered),
        _ => Err(ResponseError::UnsupportedVersion),
    };
    let (index, epoch) = (asked.partition_index, asked.current_leader_epoch);
    if offsets_topic::is_named(&broker.cluster.catalog(), TopicRef::Name(topic)) {
        let found = broker.coordinators.offsets_partition(index, epoch)?.find(query?).await?;
        return Ok(found.map(|(offset, timestamp_ms, leader_epoch)| Found {
            offset,
            timestamp_ms,
            leader_epoch,
        }));
    }
    led(broker, topic, index, epoch).await?.find(query?, only_stable).await
}

async fn led(
    broker: &Broker,
    topic: &str,
    index: i32,
    epoch: i32,
) -> Result<Arc<Partition>, ResponseError> {
    let partition =
        broker.partitions.look_up(&broker.cluster.catalog(), TopicRef::Name(topic), index)?;
    partition.await_leading(Instant::now() + LEADER_WAIT).await;
    partition.check_leader(epoch).map(|()| partition)
}

pub async fn end_of_epoch(
    broker: &Broker,
    _: &Caller,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let topics = request.topics.iter().map(async |topic| {
        let partitions = topic.partitions.iter().map(async |asked| {
            let end = async {
                let (index, epoch) = (asked.partition, asked.current_leader_epoch);
                if offsets_topic::is_named(&broker.cluster.catalog(), TopicRef::Name(&topic.topic))
                {
                    let leader = broker.coordinators.offsets_partition(index, epoch)?;
                    return leader.end_of_epoch(asked.leader_epoch).await;
                }
                let partition = led(broker, &topic.topic, index, epoch).await?;
                partition.end_of_epoch(asked.leader_epoch).await
            };
            let answer = EpochEndOffset::default().with_partition(asked.partition);
            match end.await {
                Ok(Some((epoch, offset))) => {
                    answer.with_leader_epoch(epoch).with_end_offset(offset.0)
                }
                Ok(None) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_topic(topic.topic.clone())
            .with_partitions(join_all(partitions).await)
    });
    OffsetForLeaderEpochResponse::default().with_topics(join_all(topics).await)
}
