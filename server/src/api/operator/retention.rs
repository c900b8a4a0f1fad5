//! What a change of a topic's settings would delete, for the console and for the terminal.

use esker_coordinator::catalog::Topic;
use esker_coordinator::settings::Alteration;
use esker_schema::health::{Lag, PartitionLag};
use esker_schema::operator::{PartitionCut, RetentionPreview};
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;

use crate::access::Gate;
use crate::api::Problem;
use crate::monitor::{self, lag::Wanted};
use crate::partition::{Removal, retention_of};

const SEARCHES_AT_ONCE_MAX: usize = 16;

pub(super) async fn preview_changes(
    gate: &Gate,
    name: &str,
    changes: &[(String, Option<String>)],
) -> Result<RetentionPreview, Problem> {
    let catalog = gate.node.catalog();
    let topic = catalog.topics.by_name(name).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let alterations = Vec::from_iter(changes.iter().map(|(key, value)| match value {
        Some(value) => Alteration::set(key, Some(value)),
        None => Alteration::delete(key),
    }));
    preview(gate, topic, &alterations).await
}

pub async fn preview(
    gate: &Gate,
    topic: &Topic,
    alterations: &[Alteration],
) -> Result<RetentionPreview, Problem> {
    let (node, has_store) = (&gate.node, gate.node.catalog().has_store());
    let limits = retention_of(&topic.overrides.altered(alterations, has_store)?.resolve(has_store));
    let cuts = Vec::from_iter(topic.partition_ids().map(|id| async move {
        let Removal { from, until, size_bytes, .. } = node.removal(id, limits).await?;
        let (log_start, records) = (until.0, until.0 - from.0);
        Ok::<_, Problem>(PartitionCut {
            partition: id.index,
            log_start,
            records,
            bytes: size_bytes,
        })
    }));
    let partitions: Vec<PartitionCut> =
        stream::iter(cuts).buffered(SEARCHES_AT_ONCE_MAX).try_collect().await?;
    if partitions.iter().all(|cut| cut.records == 0) {
        return Ok(RetentionPreview { partitions, unread_by: Vec::new() });
    }

    let (readers, is_complete) = monitor::lags(gate, Wanted::PositionsIn(topic.name.clone())).await;
    if !is_complete {
        let message = "Some groups have no coordinator, so it is not known what they have read.";
        return Err(Problem::new(ResponseError::CoordinatorNotAvailable, message.to_owned()));
    }
    let is_cut_off = |reader: &PartitionLag| {
        let cut = partitions.get(reader.partition as usize);
        cut.is_some_and(|cut| cut.records > 0 && reader.position < cut.log_start)
    };
    let loses = |reader: &Lag| reader.partitions.iter().any(is_cut_off);
    let unread_by = readers.into_iter().filter(loses).map(|reader| reader.name).collect();
    Ok(RetentionPreview { partitions, unread_by })
}
