//! ListOffsets and OffsetForLeaderEpoch. A leader answers only after a majority has confirmed it,
//! and the largest timestamp is looked for in both tiers.

use std::sync::Arc;
use std::time::Duration;

use esker_log::Found;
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

use super::Caller;
use super::topics::{Named, repeated};
use crate::node::Node;
use crate::partition::{LEADER_WAIT, Partition, Query};

/// For a search in the bucket, where the request names no time of its own.
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(20);

pub async fn handle(
    node: &Node,
    caller: &Caller,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let patience =
        u64::try_from(request.timeout_ms).ok().filter(|ms| *ms > 0).map(Duration::from_millis);
    let deadline = Instant::now() + patience.unwrap_or(TIMEOUT_DEFAULT);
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
                        find(node, caller.version, only_stable, &topic.name, asked),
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
    node: &Node,
    version: i16,
    only_stable: bool,
    topic: &str,
    asked: &ListOffsetsPartition,
) -> Result<Option<Found>, ResponseError> {
    let query = match (asked.timestamp, version) {
        (0.., _) => Ok(Query::Time(asked.timestamp)),
        (-1, _) => Ok(Query::Latest),
        (-2, _) => Ok(Query::Earliest),
        (-3, 7..) => Ok(Query::LargestTimestamp),
        (-4, 8..) => Ok(Query::EarliestLocal),
        (-5, 9..) => Ok(Query::LatestTiered),
        _ => Err(ResponseError::UnsupportedVersion),
    };
    let partition = led(node, topic, asked.partition_index, asked.current_leader_epoch).await?;
    partition.find(query?, only_stable).await
}

async fn led(
    node: &Node,
    topic: &str,
    index: i32,
    epoch: i32,
) -> Result<Arc<Partition>, ResponseError> {
    let partition = node.partition(&node.catalog(), Named::Name(topic), index)?;
    partition.await_leading(node, Instant::now() + LEADER_WAIT).await;
    partition.check_leader(epoch).map(|()| partition)
}

pub async fn end_of_epoch(
    node: &Node,
    _: &Caller,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let topics = request.topics.iter().map(async |topic| {
        let partitions = topic.partitions.iter().map(async |asked| {
            let end = async {
                let partition =
                    led(node, &topic.topic, asked.partition, asked.current_leader_epoch).await?;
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
