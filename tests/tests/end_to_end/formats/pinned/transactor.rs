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
/// The longest that a broker allows.
const TIMEOUT_MS: i32 = 900_000;

pub struct Transactor {
    client: Client,
    name: &'static str,
    id: i64,
    epoch: i16,
    sequence: i32,
}

impl Transactor {
    /// Aborts the transaction that an earlier producer of this name has open.
    pub async fn start(client: &Client, name: &'static str) -> Transactor {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(name)))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        let granted = call(client, name, &request, |answer| answer.error_code).await;
        let (id, epoch) = (granted.producer_id.0, granted.producer_epoch);
        Transactor { client: client.clone(), name, id, epoch, sequence: 0 }
    }

    pub async fn write(&mut self, value: &str) {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(TOPIC));
        let add = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(self.name))
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![0])]);
        call(&self.client, self.name, &add, |answer| {
            answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        })
        .await;

        let mut batch = Builder::new().producer(self.id, self.epoch, self.sequence).transactional();
        batch.push(LONG_AGO_MS, None, Some(value.as_bytes()), &[]);
        let data = PartitionProduceData::default().with_records(Some(batch.finish()));
        let data =
            TopicProduceData::default().with_name(text(TOPIC)).with_partition_data(vec![data]);
        let produce = ProduceRequest::default()
            .with_transactional_id(Some(text(self.name)))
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
            .with_transactional_id(text(self.name))
            .with_group_id(text(group))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch);
        call(&self.client, self.name, &add, |answer| answer.error_code).await;
        let offset = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(topic));
        let stage = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(self.name))
            .with_group_id(text(group))
            .with_producer_id(self.id.into())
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
            .with_transactional_id(text(self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits);
        call(&self.client, self.name, &request, |answer| answer.error_code).await;
    }
}

/// Asks the coordinator of `key`. Esker places transactional ids as it places groups.
async fn call<T: Request + 'static>(
    client: &Client,
    key: &str,
    request: &T,
    error_code: impl Fn(&T::Response) -> i16,
) -> T::Response {
    let attempt = || async {
        let answer = client.coordinator(key).await?.call_at(VERSION, request).await?;
        match error_code(&answer) {
            // The markers of the last transaction are still on their way.
            code if code == ResponseError::ConcurrentTransactions.code() => {
                check(ResponseError::CoordinatorLoadInProgress.code(), None)?;
            }
            code => check(code, None)?,
        }
        Ok(answer)
    };
    client.retry(attempt).await.unwrap()
}
