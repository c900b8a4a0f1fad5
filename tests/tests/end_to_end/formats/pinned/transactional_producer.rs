//! A transactional producer of partition 0 of the topic `ledger`, in the older protocol.

use esker_client::{Client, check, text};
use esker_segment::batch::Builder;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest,
    ProduceRequest, TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::Request;

use crate::log::LONG_AGO_MS;

const TOPIC: &str = "ledger";
/// Every request of a transaction has this version in the older protocol.
const VERSION: i16 = 3;
/// The longest transaction timeout that a broker allows.
const TIMEOUT_MS: i32 = 900_000;

pub struct TransactionalProducer {
    client: Client,
    transactional_id: &'static str,
    producer_id: i64,
    epoch: i16,
    sequence: i32,
}

impl TransactionalProducer {
    /// Starts a producer, which aborts any open transaction with the same transactional id.
    pub async fn start(client: &Client, transactional_id: &'static str) -> TransactionalProducer {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(transactional_id)))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        let granted = call(client, transactional_id, &request, |answer| answer.error_code).await;
        let (producer_id, epoch) = (granted.producer_id.0, granted.producer_epoch);
        TransactionalProducer {
            client: client.clone(),
            transactional_id,
            producer_id,
            epoch,
            sequence: 0,
        }
    }

    pub async fn write(&mut self, value: &str) {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(TOPIC));
        let add = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(self.transactional_id))
            .with_v3_and_below_producer_id(self.producer_id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![0])]);
        call(&self.client, self.transactional_id, &add, |answer| {
            answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        })
        .await;

        let mut batch =
            Builder::new().producer(self.producer_id, self.epoch, self.sequence).transactional();
        batch.push(LONG_AGO_MS, None, Some(value.as_bytes()), &[]);
        let data = PartitionProduceData::default().with_records(Some(batch.finish()));
        let data =
            TopicProduceData::default().with_name(text(TOPIC)).with_partition_data(vec![data]);
        let produce = ProduceRequest::default()
            .with_transactional_id(Some(text(self.transactional_id)))
            .with_acks(-1)
            .with_timeout_ms(20_000)
            .with_topic_data(vec![data]);
        let attempt = || async {
            let answer = self.client.leader(TOPIC, 0).await?.call_at(VERSION, &produce).await?;
            check(answer.responses[0].partition_responses[0].error_code, None)
        };
        self.client.retry(attempt).await.unwrap();
        self.sequence += 1;
    }

    /// Adds a group's position in partition 0 of `topic` to the transaction.
    pub async fn stage_offset(&self, group: &str, topic: &str, offset: i64) {
        let add = AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(self.transactional_id))
            .with_group_id(text(group))
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch);
        call(&self.client, self.transactional_id, &add, |answer| answer.error_code).await;
        let offset = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(topic));
        let stage = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(self.transactional_id))
            .with_group_id(text(group))
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_topics(vec![topic.with_partitions(vec![offset])]);
        call(&self.client, group, &stage, |answer| answer.topics[0].partitions[0].error_code).await;
    }

    pub async fn commit(&self) {
        self.end(true).await;
    }

    pub async fn abort(&self) {
        self.end(false).await;
    }

    async fn end(&self, commits: bool) {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(self.transactional_id))
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits);
        call(&self.client, self.transactional_id, &request, |answer| answer.error_code).await;
    }
}

/// Sends a request to the coordinator of `key`. Esker picks the coordinator of a transactional id
/// in the same way as that of a group.
async fn call<T: Request + 'static>(
    client: &Client,
    key: &str,
    request: &T,
    error_code: impl Fn(&T::Response) -> i16,
) -> T::Response {
    let attempt = || async {
        let answer = client.coordinator(key).await?.call_at(VERSION, request).await?;
        match error_code(&answer) {
            // The previous transaction's markers are not written yet, so return a retriable error.
            code if code == ResponseError::ConcurrentTransactions.code() => {
                check(ResponseError::CoordinatorLoadInProgress.code(), None)?;
            }
            code => check(code, None)?,
        }
        Ok(answer)
    };
    client.retry(attempt).await.unwrap()
}
