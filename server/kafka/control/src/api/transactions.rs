//! The APIs by which a producer runs its transactions. Their coordinator decides.

use std::collections::BTreeSet;

use esker_cluster::TopicRef;
use esker_coordination::shard_for;
use esker_coordination::transactions::requests::{ask_here, enlist};
use esker_coordinator::Request;
use esker_coordinator::transactions::{
    Participant, Producer, Staging, TransactionRequest, TransactionResponse, TransactionResult,
};
use esker_protocol::drop_repeats;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};

use crate::broker::Broker;
use crate::session::Caller;

/// The first versions of the newer protocol, in which each transaction has its own epoch, and a
/// participant joins by being written to.
const END_BUMPS_FROM: i16 = 5;
const COMMIT_ADDS_FROM: i16 = 5;

async fn ask(broker: &Broker, id: &str, request: TransactionRequest) -> TransactionResult {
    broker.cluster.check_writable().map_err(|problem| problem.error)?;
    ask_here(&broker.coordinators, shard_for(id), request).await
}

/// `knows_fencing` is whether the request's version has PRODUCER_FENCED.
fn spoken(error: ResponseError, knows_fencing: bool) -> ResponseError {
    match error {
        ResponseError::ProducerFenced if !knows_fencing => ResponseError::InvalidProducerEpoch,
        error => error,
    }
}

pub fn is_passing(error: ResponseError) -> bool {
    error.is_retriable() || error == ResponseError::ConcurrentTransactions
}

fn producer_of(outcome: TransactionResult) -> Result<Producer, ResponseError> {
    match outcome? {
        TransactionResponse::Producer(producer) => Ok(producer),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

pub async fn init(
    broker: &Broker,
    caller: &Caller,
    id: &str,
    request: &InitProducerIdRequest,
) -> Result<Producer, ResponseError> {
    let known = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
    let init = TransactionRequest::Init {
        id: id.to_owned(),
        timeout_ms: request.transaction_timeout_ms,
        known: Some(known).filter(|known| known.id != -1),
        spare_id: broker.coordinators.new_producer_id().await?,
    };
    producer_of(ask(broker, id, init).await).map_err(|error| spoken(error, caller.version >= 4))
}

async fn add(
    broker: &Broker,
    caller: &Caller,
    id: &str,
    producer: Producer,
    participants: BTreeSet<Participant>,
) -> i16 {
    let (participants, catalog_version) =
        (Vec::from_iter(participants), broker.cluster.catalog().version);
    let add = TransactionRequest::Enlist {
        id: id.to_owned(),
        producer,
        participants,
        adds: true,
        catalog_version,
    };
    ask(broker, id, add).await.err().map_or(0, |error| spoken(error, caller.version >= 2).code())
}

pub async fn add_partitions(
    broker: &Broker,
    caller: &Caller,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let (catalog, topics) = (broker.cluster.catalog(), &request.v3_and_below_topics);
    let find =
        |topic: &str, index| broker.cluster.partition_id(&catalog, TopicRef::Name(topic), index);
    let all = topics.iter().flat_map(|it| it.partitions.iter().map(|index| find(&it.name, *index)));
    let (id, epoch) = (request.v3_and_below_producer_id.0, request.v3_and_below_producer_epoch);
    let code = match all.map(|id| id.map(Participant::Partition)).collect() {
        Ok(participants) => {
            let transactional_id = &request.v3_and_below_transactional_id;
            add(broker, caller, transactional_id, Producer { id, epoch }, participants).await
        }
        Err(_) => ResponseError::OperationNotAttempted.code(),
    };
    let unknown = ResponseError::UnknownTopicOrPartition.code();
    partitions_response(&request, |topic, index| find(topic, index).map_or(unknown, |_| code))
}

pub fn partitions_response(
    request: &AddPartitionsToTxnRequest,
    error_code: impl Fn(&str, i32) -> i16,
) -> AddPartitionsToTxnResponse {
    let topics = request.v3_and_below_topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|&index| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(error_code(&topic.name, index))
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(partitions.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect())
}

pub async fn add_offsets(
    broker: &Broker,
    caller: &Caller,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let producer = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
    let group = [Participant::Group(request.group_id.to_string())].into();
    let code = add(broker, caller, &request.transactional_id, producer, group).await;
    AddOffsetsToTxnResponse::default().with_error_code(code)
}

pub async fn end(broker: &Broker, caller: &Caller, request: EndTxnRequest) -> EndTxnResponse {
    let producer = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
    let (id, bumps) = (request.transactional_id.to_string(), caller.version >= END_BUMPS_FROM);
    let ended = async {
        let is_last = bumps && producer.epoch >= Producer::SPENT - 1;
        let spare_id =
            if is_last { Some(broker.coordinators.new_producer_id().await?) } else { None };
        let end = TransactionRequest::End {
            id: id.clone(),
            producer,
            commits: request.committed,
            bumps,
            spare_id,
        };
        producer_of(ask(broker, &id, end).await)
    };
    let response = EndTxnResponse::default();
    match ended.await {
        Ok(next) => response.with_producer_id(next.id.into()).with_producer_epoch(next.epoch),
        Err(error) => response.with_error_code(spoken(error, caller.version >= 2).code()),
    }
}

pub async fn commit_offsets(
    broker: &Broker,
    caller: &Caller,
    mut request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    drop_repeats(&mut request.topics);
    let producer = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
    let staging = |serial| {
        Request::Stage(Staging { commit: plain(&request), producer_id: producer.id, serial })
    };
    let staged = async {
        let shard = broker.coordinators.shard(shard_for(&request.group_id));
        let shard = shard.filter(|shard| shard.replica.leading().is_some());
        let shard = shard.ok_or(ResponseError::NotCoordinator)?;
        let group = [Participant::Group(request.group_id.to_string())].into();
        let adds = caller.version >= COMMIT_ADDS_FROM;
        let serial =
            enlist(&broker.coordinators, &request.transactional_id, producer, group, adds).await;
        let serial = serial.map_err(|error| match error {
            ResponseError::TransactionAbortable if caller.version < 4 => {
                ResponseError::InvalidTxnState
            }
            // The coordinator that is unavailable is not this group's coordinator.
            error if is_passing(error) => ResponseError::CoordinatorLoadInProgress,
            error => spoken(error, false),
        })?;
        Ok(shard.handle(caller.requester(), staging(serial)).await)
    };
    let response =
        staged.await.unwrap_or_else(|error| staging(0).error_response(caller.version, error));
    let topics = OffsetCommitResponse::try_from(response).unwrap_or_default().topics;
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(partition.error_code)
        });
        TxnOffsetCommitResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(partitions.collect())
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

/// The same commit, without its transaction.
fn plain(request: &TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_committed_metadata(partition.committed_metadata.clone())
        });
        OffsetCommitRequestTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id.clone())
        .with_generation_id_or_member_epoch(request.generation_id)
        .with_member_id(request.member_id.clone())
        .with_group_instance_id(request.group_instance_id.clone())
        .with_topics(topics.collect())
}
