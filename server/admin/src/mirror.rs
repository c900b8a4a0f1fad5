//! `esker mirror`: writes another cluster's batches, at the offsets that they have there.

use std::sync::Arc;

use bytes::Bytes;
use esker_api_types::operator::{Copy, Outcome};
use esker_cluster::TopicRef;
use esker_partition::{CopiedBatches, Partition, replication_error};
use esker_types::{Offset, Term};
use kafka_protocol::ResponseError;

use crate::admin::Admin;
use crate::error::OperationError;

pub async fn copy(admin: &Admin, copy: Copy, records: Bytes) -> Result<Outcome, OperationError> {
    let (partition, term) = mirrored(admin, &copy.topic, copy.partition)?;
    let offsets = Offset(copy.from)..Offset(copy.until);
    let log_start = copy.log_start.map(Offset);
    partition.append_copied(term, CopiedBatches { offsets, records, log_start }).await?;
    Ok(Outcome::Copied { end: partition.state.bounds().high_watermark.0 })
}

/// The source cluster's producer ids mean nothing here, and this cluster will assign the same ids
/// again.
pub async fn seal(admin: &Admin, topic: &str, index: i32) -> Result<Outcome, OperationError> {
    let (partition, term) = mirrored(admin, topic, index)?;
    partition.forget_producers(term).await.map_err(replication_error)?;
    Ok(Outcome::Copied { end: partition.state.bounds().high_watermark.0 })
}

fn mirrored(
    admin: &Admin,
    topic: &str,
    index: i32,
) -> Result<(Arc<Partition>, Term), OperationError> {
    admin.cluster.check_writable()?;
    let catalog = admin.cluster.catalog();
    let partition = admin.partitions.look_up(&catalog, TopicRef::Name(topic), index)?;
    if !catalog.is_mirrored(partition.id.topic) {
        // This node may not have received the setting yet.
        return Err(OperationError::retriable(format!("{topic} does not have mirror.enable=true")));
    }
    let term = partition.leading().ok_or(ResponseError::NotLeaderOrFollower)?;
    Ok((partition, term))
}
