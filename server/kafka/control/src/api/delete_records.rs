//! DeleteRecords. The new log start is committed before it is acknowledged.

use esker_cluster::TopicRef;
use esker_partition::{LEADER_WAIT, replication_error};
use esker_protocol::drop_repeats;
use esker_types::Offset;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::Instant;

use crate::broker::Broker;
use crate::fan_out::fan_out;
use crate::session::Caller;

const HIGH_WATERMARK: i64 = -1;

pub async fn handle(
    broker: &Broker,
    _: &Caller,
    mut request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    drop_repeats(&mut request.topics);
    let leader_deadline = Instant::now() + LEADER_WAIT;
    let mut asked = Vec::<(&str, &DeleteRecordsPartition)>::new();
    for topic in &request.topics {
        asked.extend(topic.partitions.iter().map(|it| (topic.name.as_str(), it)));
    }
    let start = |place: usize| trim(broker, asked[place].0, asked[place].1, leader_deadline);
    let mut results = fan_out(asked.len(), start).await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut results).map(|(asked, result)| {
            let answer =
                DeleteRecordsPartitionResult::default().with_partition_index(asked.partition_index);
            match result {
                Ok(start) => answer.with_low_watermark(start.0),
                Err(error) => answer.with_low_watermark(-1).with_error_code(error.code()),
            }
        });
        DeleteRecordsTopicResult::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

async fn trim(
    broker: &Broker,
    topic: &str,
    asked: &DeleteRecordsPartition,
    leader_deadline: Instant,
) -> Result<Offset, ResponseError> {
    let partition = broker.partitions.look_up(
        &broker.cluster.catalog(),
        TopicRef::Name(topic),
        asked.partition_index,
    )?;
    broker.cluster.check_writable().map_err(|problem| problem.error)?;
    let term = partition.await_leading(leader_deadline).await;
    let term = term.ok_or(ResponseError::NotLeaderOrFollower)?;
    if partition.settings().compacts && !partition.settings().deletes {
        return Err(ResponseError::PolicyViolation);
    }
    partition.confirm().await?;
    let end = partition.state.bounds().high_watermark;
    let start = match asked.offset {
        HIGH_WATERMARK => end,
        offset if (0..=end.0).contains(&offset) => Offset(offset),
        _ => return Err(ResponseError::OffsetOutOfRange),
    };
    // A later start, from a concurrent request, may not be durable when this one is.
    let durable_start = start.max(partition.state.bounds().log_start);
    partition.trim(term, start).await.map_err(replication_error)?;
    Ok(durable_start)
}
