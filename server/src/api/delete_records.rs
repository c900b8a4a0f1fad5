//! DeleteRecords. The new log start is committed before it is acknowledged.

use esker_segment::Offset;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::Instant;

use super::Caller;
use super::topics::Named;
use crate::node::Node;
use crate::partition::{LEADER_WAIT, error_of};

const HIGH_WATERMARK: i64 = -1;

pub async fn handle(
    node: &Node,
    _: &Caller,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let topics = request.topics.iter().map(async |topic| {
        let partitions = topic.partitions.iter().map(async |asked| {
            let answer =
                DeleteRecordsPartitionResult::default().with_partition_index(asked.partition_index);
            match trim(node, &topic.name, asked).await {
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
    node: &Node,
    topic: &str,
    asked: &DeleteRecordsPartition,
) -> Result<Offset, ResponseError> {
    let partition = node.partition(&node.catalog(), Named::Name(topic), asked.partition_index)?;
    node.check_writable().map_err(|problem| problem.error)?;
    let term = partition.await_leading(node, Instant::now() + LEADER_WAIT).await;
    let term = term.ok_or(ResponseError::NotLeaderOrFollower)?;
    if partition.settings().compacts && !partition.settings().deletes {
        return Err(ResponseError::PolicyViolation);
    }
    partition.confirm().await?;
    let end = partition.ledger.bounds().high_watermark;
    let start = match asked.offset {
        HIGH_WATERMARK => end,
        offset if (0..=end.0).contains(&offset) => Offset(offset),
        _ => return Err(ResponseError::OffsetOutOfRange),
    };
    partition.trim(term, start).await.map_err(error_of)?;
    Ok(partition.ledger.bounds().log_start)
}
