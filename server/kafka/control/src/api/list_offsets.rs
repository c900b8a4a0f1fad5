//! ListOffsets and OffsetForLeaderEpoch. A leader answers only after a majority has confirmed it,
//! and the largest timestamp is looked for in both tiers.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::TopicRef;
use esker_log::Found;
use esker_partition::{LEADER_WAIT, OffsetQuery, Partition};
use esker_protocol::drop_repeats;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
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
use crate::fan_out::fan_out;
use crate::session::Caller;

/// The timeout for a search in the bucket, if the request has none.
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(20);

/// What the partitions of one ListOffsets request share.
struct Lookup<'a> {
    broker: &'a Broker,
    version: i16,
    only_stable: bool,
    leader_deadline: Instant,
    deadline: Instant,
}

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    mut request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let time_limit =
        u64::try_from(request.timeout_ms).ok().filter(|ms| *ms > 0).map(Duration::from_millis);
    let lookup = Lookup {
        broker,
        version: caller.version,
        only_stable: request.isolation_level == 1,
        leader_deadline: Instant::now() + LEADER_WAIT,
        deadline: Instant::now() + time_limit.unwrap_or(TIMEOUT_DEFAULT),
    };
    let repeated = drop_repeats(&mut request.topics);
    let mut asked = Vec::<(&str, &ListOffsetsPartition)>::new();
    for topic in &request.topics {
        asked.extend(topic.partitions.iter().map(|it| (topic.name.as_str(), it)));
    }
    let start =
        |place: usize| answer(&lookup, asked[place].0, asked[place].1, repeated.contains(&place));
    let mut answers = fan_out(asked.len(), start).await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        ListOffsetsTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(answers.by_ref().take(topic.partitions.len()).collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

async fn answer(
    lookup: &Lookup<'_>,
    topic: &str,
    asked: &ListOffsetsPartition,
    is_repeated: bool,
) -> ListOffsetsPartitionResponse {
    let answer =
        ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
    if is_repeated {
        return answer.with_error_code(ResponseError::InvalidRequest.code());
    }
    let found = timeout_at(lookup.deadline, find(lookup, topic, asked)).await;
    match found.unwrap_or(Err(ResponseError::RequestTimedOut)) {
        Ok(Some(Found { offset, timestamp_ms, leader_epoch })) => answer
            .with_offset(offset.0)
            .with_timestamp(timestamp_ms)
            .with_leader_epoch(if lookup.version >= 4 { leader_epoch } else { -1 }),
        Ok(None) => answer,
        Err(error) => answer.with_error_code(error.code()),
    }
}

async fn find(
    lookup: &Lookup<'_>,
    topic: &str,
    asked: &ListOffsetsPartition,
) -> Result<Option<Found>, ResponseError> {
    let &Lookup { broker, version, only_stable, leader_deadline, .. } = lookup;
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
    let partition = led(broker, topic, index, epoch, leader_deadline).await?;
    partition.find(query?, only_stable).await
}

async fn led(
    broker: &Broker,
    topic: &str,
    index: i32,
    epoch: i32,
    leader_deadline: Instant,
) -> Result<Arc<Partition>, ResponseError> {
    let partition =
        broker.partitions.look_up(&broker.cluster.catalog(), TopicRef::Name(topic), index)?;
    partition.await_leading(leader_deadline).await;
    partition.check_leader(epoch).map(|()| partition)
}

/// As in Kafka, a partition is answered as often as it is named.
pub async fn end_of_epoch(
    broker: &Broker,
    _: &Caller,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let leader_deadline = Instant::now() + LEADER_WAIT;
    let mut asked = Vec::<(&str, &OffsetForLeaderPartition)>::new();
    for topic in &request.topics {
        asked.extend(topic.partitions.iter().map(|it| (topic.topic.as_str(), it)));
    }
    let start =
        |place: usize| answer_epoch(broker, asked[place].0, asked[place].1, leader_deadline);
    let mut answers = fan_out(asked.len(), start).await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        OffsetForLeaderTopicResult::default()
            .with_topic(topic.topic.clone())
            .with_partitions(answers.by_ref().take(topic.partitions.len()).collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

async fn answer_epoch(
    broker: &Broker,
    topic: &str,
    asked: &OffsetForLeaderPartition,
    leader_deadline: Instant,
) -> EpochEndOffset {
    let end = async {
        let (index, epoch) = (asked.partition, asked.current_leader_epoch);
        if offsets_topic::is_named(&broker.cluster.catalog(), TopicRef::Name(topic)) {
            let leader = broker.coordinators.offsets_partition(index, epoch)?;
            return leader.end_of_epoch(asked.leader_epoch).await;
        }
        let partition = led(broker, topic, index, epoch, leader_deadline).await?;
        partition.end_of_epoch(asked.leader_epoch).await
    };
    let answer = EpochEndOffset::default().with_partition(asked.partition);
    match end.await {
        Ok(Some((epoch, offset))) => answer.with_leader_epoch(epoch).with_end_offset(offset.0),
        Ok(None) => answer,
        Err(error) => answer.with_error_code(error.code()),
    }
}
