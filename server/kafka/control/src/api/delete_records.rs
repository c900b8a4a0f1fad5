//! DeleteRecords. The new log start is committed before it is acknowledged.

use esker_cluster::TopicRef;
use esker_partition::{LEADER_WAIT, replication_error};
use esker_types::Offset;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::Instant;

use crate::broker::Broker;
use crate::session::Caller;

const HIGH_WATERMARK: i64 = -1;

pub async fn handle(
    broker: &Broker,
    _: &Caller,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let topics = request.topics.iter().map(async |topic| {
        let partitions = topic.partitions.iter().map(async |asked| {
            let answer =
                DeleteRecordsPartitionResult::default().with_partition_index(asked.partition_index);
            match trim(broker, &topic.name, asked).await {
                Ok(start) => answer.with_low_watermark(start.0),
                Err(error) => answer.with_low_watermark(-1).with_error_code(error.code()),
            }
        });
        DeleteRecordsTopicResult::default()
            .with_name(topic.name.clone())
            .with_partitions(join_all(partitions).await)
    });
    DeleteRecordsResponse::default().with_topics(join_all(topics).await)
}

async fn trim(
    broker: &Broker,
    topic: &str,
    asked: &DeleteRecordsPartition,
) -> Result<Offset, ResponseError> {
    let partition = broker.partitions.look_up(
        &broker.cluster.catalog(),
        TopicRef::Name(topic),
        asked.partition_index,
    )?;
    broker.cluster.check_writable().map_err(|problem| problem.error)?;
    let term = partition.await_leading(Instant::now() + LEADER_WAIT).await;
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
