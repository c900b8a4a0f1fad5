//! Producers: idempotent ones that retry until they succeed, and plain ones that try once.

use std::collections::VecDeque;

use bytes::Bytes;
use esker_api_types::MESSAGE_IDS_FROM;
use esker_client::text;
use esker_segment::batch::{Builder, Compression};
use kafka_protocol::ResponseError::{
    KafkaStorageError, NotEnoughReplicas, NotLeaderOrFollower, UnknownTopicOrPartition,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use super::{Client, retry};
use crate::clock::WallClock;
use crate::rare::Rare;
use crate::rng;
use crate::timeline::sleep;
use crate::trace::{note, reach};

/// A broker remembers no more than this many of a producer's batches.
const BATCHES_IN_FLIGHT_MAX: u64 = 5;

struct Batch {
    number: usize,
    records: i32,
    bytes: Bytes,
}

pub(super) fn request(topic: &str, partition: i32, acks: i16, batch: Bytes) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
    let data = TopicProduceData::default().with_name(text(topic)).with_partition_data(vec![data]);
    ProduceRequest::default().with_acks(acks).with_timeout_ms(5000).with_topic_data(vec![data])
}

impl Client {
    /// Now and then it starts afresh, since a producer's first batches are a case of their own.
    pub async fn produce_idempotently(mut self) {
        while self.rest(1).await {
            let (id, mut sequence) = (retry!(self.producer_id()), 0);
            while self.rest(2).await {
                let mut pending = VecDeque::new();
                for _ in 0..rng::spread(BATCHES_IN_FLIGHT_MAX).max(1) {
                    sequence += pending
                        .push_back_mut(self.batch(Builder::new().producer(id, 0, sequence)))
                        .records;
                }
                retry!(self.send_all(&mut pending));
                if rng::chance(10) {
                    break;
                }
            }
        }
    }

    /// Sends the batches that an HTTP publish makes of records with an `id`, and retries them.
    pub async fn produce_with_message_ids(mut self) {
        while self.rest(4).await {
            let id = MESSAGE_IDS_FROM + self.log().next_number() as i64;
            let mut pending = VecDeque::from([self.batch(Builder::new().producer(id, 1, 0))]);
            retry!(self.send_all(&mut pending));
        }
    }

    pub async fn produce_plainly(mut self) {
        while self.rest(2).await {
            if self.produce_once().await.is_none() {
                self.back_off().await;
            }
        }
    }

    pub async fn produce_once(&mut self) -> Option<()> {
        self.dial_leader().await?;
        let batch = self.batch(Builder::new());
        self.send_batch(&batch, rng::pick(&[-1, 1])).await?;
        let code = self.acknowledgement(&batch).await?;
        let refusals =
            [NotLeaderOrFollower, NotEnoughReplicas, KafkaStorageError, UnknownTopicOrPartition];
        if refusals.iter().any(|refusal| refusal.code() == code) {
            self.log().refused(batch.number);
        }
        self.check(&format!("batch {} of {}", batch.number, self.log().name()), code)
    }

    pub async fn producer_id(&mut self) -> Option<i64> {
        self.dial_leader().await?;
        let granted =
            self.call(InitProducerIdRequest::default().with_transactional_id(None)).await?;
        self.check("InitProducerId", granted.error_code)?;
        self.cluster.history.lock().granted(granted.producer_id.0);
        Some(granted.producer_id.0)
    }

    async fn send_all(&mut self, pending: &mut VecDeque<Batch>) -> Option<()> {
        self.dial_leader().await?;
        let were_stored = pending.iter().any(|batch| self.log().is_stored(batch.number));
        for batch in &*pending {
            self.send_batch(batch, -1).await?;
            sleep(rng::spread(self.cluster.plan.pace_ms)).await;
        }
        // The answers behind a failure can be acknowledgements too.
        let mut codes = Vec::new();
        for batch in &*pending {
            codes.extend(self.acknowledgement(batch).await);
        }
        for code in codes {
            self.check(&format!("batch {} of {}", pending[0].number, self.log().name()), code)?;
            pending.pop_front();
        }
        if pending.is_empty() && were_stored {
            reach(Rare::RetryRecognised);
        }
        pending.is_empty().then_some(())
    }

    async fn send_batch(&mut self, batch: &Batch, acks: i16) -> Option<()> {
        let (topic, partition) = self.partition();
        note!("sends batch {} of {topic}-{partition} to node {}", batch.number, self.peer());
        self.send(request(&topic, partition, acks, batch.bytes.clone())).await
    }

    /// Returns the error code.
    async fn acknowledgement(&mut self, batch: &Batch) -> Option<i16> {
        let response = self.receive::<ProduceRequest>().await?;
        let (answer, mut log) = (&response.responses[0].partition_responses[0], self.log());
        if answer.error_code == 0 {
            note!("batch {} of {} is at {}", batch.number, log.name(), answer.base_offset);
            log.stored(batch.number, answer.base_offset);
        }
        Some(answer.error_code)
    }

    /// Its timestamps go back and forth. A large one is synced where it lies, not in the journal.
    fn batch(&self, mut builder: Builder) -> Batch {
        let (plan, mut log) = (&self.cluster.plan, self.log());
        let (number, is_large) = (log.next_number(), rng::chance(plan.large_percent));
        let is_stamped = !rng::chance(plan.unstamped_percent);
        let times = (0..rng::in_range(1..=3)).map(|_| match is_stamped {
            true => WallClock::true_ms() - rng::spread(4000) as i64,
            false => -1,
        });
        let times: Vec<_> = times.collect();
        for time in &times {
            let size_bytes = match is_large {
                true => rng::spread(200_000).max(plan.large_bytes_min),
                false => rng::spread(200),
            };
            let value = vec![number as u8; size_bytes as usize];
            builder.push(*time, Some(number.to_string().as_bytes()), Some(&value), &[]);
        }
        let compression = if rng::chance(10) { Compression::Snappy } else { Compression::None };
        let (records, bytes) = (times.len() as i32, builder.compression(compression).finish());
        log.sending(&bytes, times);
        Batch { number, records, bytes }
    }
}
