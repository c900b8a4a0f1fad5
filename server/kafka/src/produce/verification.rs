//! Verifies that the partitions of a Produce request are in its transaction, with one request to
//! the coordinator.

use std::collections::BTreeMap;

use esker_cluster::{ApiError, TopicRef};
use esker_coordination::transactions::requests::enlist;
use esker_coordinator::transactions::Participant;
use esker_kafka_control::is_passing;
use esker_metadata::catalog::Catalog;
use esker_partition::producer_of;
use esker_segment::batch::Header;
use esker_types::{PartitionId, Term};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use tokio::time::Instant;

use crate::server::KafkaServer;

/// From this version of Produce, a partition joins a transaction by being written to.
const ADDS_FROM: i16 = 12;

/// For each partition that has a transactional batch, the leader's Raft term in which the partition
/// was verified to be in the transaction, or the error for its batch.
pub type VerifiedTerms = BTreeMap<PartitionId, Result<Term, ApiError>>;

pub async fn verify_transaction(
    server: &KafkaServer,
    catalog: &Catalog,
    version: i16,
    id: &str,
    request: &ProduceRequest,
    leader_deadline: Instant,
) -> VerifiedTerms {
    let (mut entries, mut watches, mut writer) = (VerifiedTerms::new(), BTreeMap::new(), None);
    for topic in &request.topic_data {
        let named = TopicRef::either(version >= 13, topic.topic_id, &topic.name);
        for data in &topic.partition_data {
            let header = data.records.as_ref().and_then(|records| Header::parse(records).ok());
            let Some(header) = header.filter(Header::is_transactional) else { continue };
            let partition = server.partitions.look_up(catalog, named, data.index).ok();
            let Some(partition) = partition.filter(|it| !catalog.is_mirrored(it.id.topic)) else {
                continue;
            };
            let Some(term) = partition.await_leading(leader_deadline).await else { continue };
            let producer = *writer.get_or_insert(producer_of(&header));
            entries.insert(partition.id, Ok(term));
            if !partition.admits(term, producer) {
                watches.insert(partition.id, partition.guard_verification(term, producer.id));
            }
        }
    }
    let Some(producer) = writer.filter(|_| !watches.is_empty()) else { return entries };
    let participants = watches.keys().copied().map(Participant::Partition).collect();
    match enlist(&server.coordinators, id, producer, participants, version >= ADDS_FROM).await {
        Ok(serial) => watches.values().for_each(|watch| watch.open(producer.epoch, serial)),
        Err(error) => entries.extend(watches.keys().map(|id| (*id, Err(refusal(version, error))))),
    }
    entries
}

/// Translates an error into one that a producer of this version handles correctly.
fn refusal(version: i16, error: ResponseError) -> ApiError {
    match error {
        ResponseError::ProducerFenced => ResponseError::InvalidProducerEpoch.into(),
        ResponseError::TransactionAbortable => ApiError::new(
            if version >= 11 { error } else { ResponseError::InvalidTxnState },
            "The partition has not been added to the transaction.",
        ),
        error if is_passing(error) => ApiError::new(
            ResponseError::NotEnoughReplicas,
            format!("The transaction's coordinator has not confirmed it: {error}."),
        ),
        error => error.into(),
    }
}
