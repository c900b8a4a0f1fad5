//! Proposes the batches of one Produce request, in order.

use std::sync::Arc;

use bytes::Bytes;
use esker_cluster::{ApiError, TopicRef};
use esker_host::rig::is_simulated;
use esker_kafka_control::Pause;
use esker_kafka_control::responses::text;
use esker_metadata::catalog::Catalog;
use esker_partition::{AppendOptions, Proposed, ValidBatch, has_message_id};
use esker_segment::batch::{Compression, Header};
use esker_types::{PartitionId, Term};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::TopicProduceResponse;
use tokio::time::Instant;

use crate::first_batches::{FirstBatchKey, FirstBatches, Order};
use crate::produce::verification::VerifiedTerms;
use crate::server::KafkaServer;

/// The first version of Produce that may carry zstd.
const ZSTD_VERSION: i16 = 7;

/// What the batches of one request share.
pub struct Proposer<'a> {
    pub server: &'a KafkaServer,
    pub pause: &'a Pause,
    pub first_batches: &'a FirstBatches,
    pub catalog: Arc<Catalog>,
    pub version: i16,
    pub acks: i16,
    pub leader_deadline: Instant,
    /// `None` if the request names no transactional id.
    pub transaction_terms: Option<VerifiedTerms>,
    /// The error for every batch, if the client is far over its quota.
    pub quota_error: Option<ApiError>,
    pub throttle_time_ms: i32,
    /// How many more invalid records the response may list.
    pub record_errors_left: usize,
}

/// One partition of a request, from when its batch is proposed until it is answered.
pub struct PendingBatch {
    pub index: i32,
    pub id: Option<PartitionId>,
    /// Whether the partition's data was framed as exactly one batch.
    pub has_valid_framing: bool,
    /// The producer and the sequence of an idempotent batch.
    pub sequence: Option<(FirstBatchKey, i32)>,
    pub proposed: Result<Proposed, ApiError>,
}

impl Proposer<'_> {
    /// Returns each topic's response, which has no partitions yet, with the topic's batches.
    pub async fn propose_topics(
        &mut self,
        topics: Vec<TopicProduceData>,
    ) -> Vec<(TopicProduceResponse, Vec<PendingBatch>)> {
        let mut proposed = Vec::with_capacity(topics.len());
        for topic in topics {
            let response = TopicProduceResponse::default()
                .with_name(text(&topic.name))
                .with_topic_id(topic.topic_id);
            // The response has a copy of the name, so release the request's buffer.
            drop(topic.name);
            let named = TopicRef::either(self.version >= 13, topic.topic_id, &response.name);
            let mut batches = Vec::with_capacity(topic.partition_data.len());
            for data in topic.partition_data {
                let records = data.records.unwrap_or_default();
                batches.push(self.propose(named, data.index, records).await);
            }
            proposed.push((response, batches));
        }
        proposed
    }

    async fn propose(&mut self, topic: TopicRef<'_>, index: i32, records: Bytes) -> PendingBatch {
        let sent = Header::parse(&records).ok();
        let has_valid_framing = sent.is_some_and(|sent| sent.size_bytes == records.len());
        let sequence = sent
            .filter(Header::has_producer)
            .map(|sent| (FirstBatchKey::new(sent.producer_id, topic, index), sent.base_sequence));
        let is_zstd = sent.is_some_and(|sent| sent.compression() == Ok(Compression::Zstd));
        let id = self.server.cluster.partition_id(&self.catalog, topic, index);
        let mut proposed = match self.check_limits(id) {
            Ok(id) => self.validate_and_propose(id, records, is_zstd, sequence).await,
            Err(error) => Err(error),
        };
        if let Err(ApiError { invalid_records, .. }) = &mut proposed {
            invalid_records.truncate(self.record_errors_left);
            invalid_records.shrink_to_fit();
            self.record_errors_left -= invalid_records.len();
        }
        if let (Some((key, sequence)), Err(refused)) = (sequence, &proposed)
            && refused.error.is_retriable()
        {
            self.first_batches.note_refused(key, sequence);
        }
        PendingBatch { index, id: id.ok(), has_valid_framing, sequence, proposed }
    }

    /// Applies the client's quota, and the backpressure of the topic's queues.
    fn check_limits(
        &mut self,
        id: Result<PartitionId, ResponseError>,
    ) -> Result<PartitionId, ApiError> {
        if let Some(error) = &self.quota_error {
            return Err(error.clone());
        }
        let id = id?;
        let delay = self.server.partitions.resources.backpressure.check(id.topic)?;
        if !delay.is_zero() {
            self.throttle_time_ms =
                self.throttle_time_ms.max(self.pause.impose(self.server, delay));
        }
        Ok(id)
    }

    async fn validate_and_propose(
        &self,
        id: PartitionId,
        records: Bytes,
        is_zstd: bool,
        sequence: Option<(FirstBatchKey, i32)>,
    ) -> Result<Proposed, ApiError> {
        if !(-1..=1).contains(&self.acks) {
            return Err(ResponseError::InvalidRequiredAcks.into());
        }
        let options = AppendOptions {
            leader_deadline: self.leader_deadline,
            needs_min_in_sync: self.acks == -1,
            ignores_size_limit: false,
        };
        let valid = self.server.partitions.validate(&self.catalog, id, records, options).await?;
        if is_zstd && self.version < ZSTD_VERSION {
            return Err(ApiError::new(
                ResponseError::UnsupportedCompressionType,
                "zstd needs Produce version 7.",
            ));
        }
        // The partition would take this producer's later batches for duplicates of its first. The
        // simulator has no HTTP, so its clients publish records with ids this way.
        if has_message_id(&valid.header) && !is_simulated() {
            let message = "Producer ids from 2^62 up are reserved for records that are published \
                           over HTTP: get an id from InitProducerId.";
            return Err(ApiError::new(ResponseError::InvalidRecord, message));
        }
        let verified_in = match &self.transaction_terms {
            _ if !valid.header.is_transactional() => None,
            None => return Err(ResponseError::TransactionalIdAuthorizationFailed.into()),
            Some(terms) => Some(terms.get(&id).ok_or(ResponseError::NotLeaderOrFollower)?.clone()?),
        };
        match sequence.filter(|_| !valid.is_producer_known()) {
            Some((key, sequence)) => self.propose_in_order(valid, verified_in, key, sequence),
            None => valid.propose(&self.catalog, verified_in),
        }
    }

    /// Proposes the batch of a producer whose sequence the partition can't check.
    fn propose_in_order(
        &self,
        valid: ValidBatch,
        verified_in: Option<Term>,
        key: FirstBatchKey,
        sequence: i32,
    ) -> Result<Proposed, ApiError> {
        let (first_batches, term) = (self.first_batches, valid.leader_term());
        // The earlier batch may have gone to another node. A new log has forgotten no producer.
        let order = first_batches.order_of(key, sequence, &term, || {
            (self.catalog.nodes.len() > 1 || valid.is_log_new())
                && self.server.suspect_batches.insert(key, sequence)
        });
        if order == Order::Overtaking {
            let message = "An earlier batch of this producer may be missing: send them again.";
            return Err(ApiError::new(ResponseError::NotLeaderOrFollower, message));
        }
        let proposed = valid.propose(&self.catalog, verified_in)?;
        if order == Order::First {
            first_batches.note_first_proposed(key, sequence, proposed.leader_term());
        }
        Ok(proposed)
    }
}
