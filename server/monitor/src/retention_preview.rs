//! What a change of a topic's settings would delete, for the console and for the terminal.

use esker_api_types::health::{Lag, PartitionLag};
use esker_api_types::operator::{PartitionCut, RetentionPreview};
use esker_cluster::ApiError;
use esker_metadata::catalog::Topic;
use esker_metadata::settings::Alteration;
use esker_partition::RetentionCut;
use esker_security::Authorizer;
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;

use crate::health::reader_lags;
use crate::lag::Wanted;
use crate::monitor::Monitor;

const SEARCHES_AT_ONCE_MAX: usize = 16;

pub async fn preview_retention(
    monitor: &Monitor,
    authorizer: &Authorizer,
    topic: &Topic,
    alterations: &[Alteration],
) -> Result<RetentionPreview, ApiError> {
    let catalog = monitor.cluster.catalog();
    let defaults = catalog.defaults_for(&topic.name);
    let overrides = topic.overrides.altered(alterations, defaults)?;
    let settings = &overrides.resolve(defaults);
    let cuts = Vec::from_iter(topic.partition_ids().map(|id| async move {
        let RetentionCut { from, until, size_bytes, .. } =
            monitor.partitions.preview_retention(id, settings).await?;
        let (log_start, records) = (until.0, until.0 - from.0);
        Ok::<_, ApiError>(PartitionCut {
            partition: id.index,
            log_start,
            records,
            bytes: size_bytes,
        })
    }));
    let partitions: Vec<PartitionCut> =
        stream::iter(cuts).buffered(SEARCHES_AT_ONCE_MAX).try_collect().await?;
    let uploads_off = !settings.remote_storage;
    let undo_ms = catalog.settings(&Topic { overrides, ..topic.clone() }).undo_ms;
    if partitions.iter().all(|cut| cut.records == 0) {
        return Ok(RetentionPreview { partitions, unread_by: Vec::new(), undo_ms, uploads_off });
    }

    let (readers, is_complete) =
        reader_lags(monitor, authorizer, Wanted::PositionsIn(topic.name.clone())).await;
    if !is_complete {
        let message = "Some groups have no coordinator, so it is not known what they have read.";
        return Err(ApiError::new(ResponseError::CoordinatorNotAvailable, message.to_owned()));
    }
    let is_cut_off = |reader: &PartitionLag| {
        let cut = partitions.get(reader.partition as usize);
        cut.is_some_and(|cut| cut.records > 0 && reader.position < cut.log_start)
    };
    let loses = |reader: &Lag| reader.partitions.iter().any(is_cut_off);
    let unread_by = readers.into_iter().filter(loses).map(|reader| reader.name).collect();
    Ok(RetentionPreview { partitions, unread_by, undo_ms, uploads_off })
}
