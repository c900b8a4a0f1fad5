//! One partition, together with a model of the records that it should hold.

use bytes::Bytes;
use esker_client::{Client, Connection, Error, NewTopic, check, text};
use esker_segment::batch::{Batches, Builder, Compression, INFLATED_BYTES_MAX, Records, verify};
use esker_tests::eventually;
use fastrand::Rng;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    FetchRequest, InitProducerIdRequest, ListOffsetsRequest, ShareFetchRequest,
    ShareGroupHeartbeatRequest, share_fetch_request,
};

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const LARGEST_TIMESTAMP: i64 = -3;
pub const EARLIEST_LOCAL: i64 = -4;
pub const LATEST_TIERED: i64 = -5;

/// A day in 2023. Topics that hold such records need [`FOREVER`].
pub const LONG_AGO_MS: i64 = 1_700_000_000_000;
pub const FOREVER: (&str, &str) = ("retention.ms", "-1");
/// What the topic removes is freed at once.
pub const NO_UNDO: (&str, &str) = ("undo.ms", "0");

pub const CODECS: [Compression; 5] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub timestamp_ms: i64,
    pub value: Vec<u8>,
}

impl Entry {
    /// An entry with a random value, which no codec can compress.
    pub fn random(rng: &mut Rng, timestamp_ms: i64, size_bytes: usize) -> Entry {
        let mut value = vec![0; size_bytes];
        rng.fill(&mut value);
        Entry { timestamp_ms, value }
    }
}

pub fn batch(mut builder: Builder, entries: &[Entry]) -> Bytes {
    for entry in entries {
        builder.push(entry.timestamp_ms, None, Some(&entry.value), &[]);
    }
    builder.finish()
}

pub async fn create_topic(client: &Client, name: &str, partitions: i32, settings: &[(&str, &str)]) {
    let settings = settings.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let topic = NewTopic { partitions: Some(partitions), replicas: None, settings };
    client.create_topic(name, &topic).await.unwrap();
}

/// From now on, records reach the bucket only in fragments.
pub async fn turn_tails_off(client: &Client) {
    let change = ("tail.upload.interval.ms".to_owned(), Some("0".to_owned()));
    client.alter_cluster_settings(&[change], false).await.unwrap();
}

pub async fn new_producer_id(client: &Client) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let attempt = || async {
        let answer = client.any_broker().await?.call(&request).await?;
        check(answer.error_code, None).map(|()| answer.producer_id.0)
    };
    client.retry(attempt).await.unwrap()
}

pub fn fetch_request(topic: &str, partition: i32, offset: i64) -> FetchRequest {
    let partition = FetchPartition::default()
        .with_partition(partition)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(text(topic)).with_partitions(vec![partition]);
    FetchRequest::default().with_min_bytes(1).with_topics(vec![topic])
}

/// Joins a share group, and returns the member's first request for partition 0 of the topic.
pub async fn join_share_group(node: &Connection, group: &str, topic: &str) -> ShareFetchRequest {
    let mut heartbeat = ShareGroupHeartbeatRequest::default()
        .with_group_id(text(group))
        .with_member_id(text("worker"))
        .with_subscribed_topic_names(Some(vec![text(topic)]));
    let mut assigned = None;
    eventually("the worker has the partition", async || {
        let answer = node.call(&heartbeat).await.unwrap();
        heartbeat.member_epoch = heartbeat.member_epoch.max(answer.member_epoch);
        assigned = answer.assignment.and_then(|mut it| it.topic_partitions.pop());
        assigned.is_some()
    })
    .await;
    let topic = share_fetch_request::FetchTopic::default()
        .with_topic_id(assigned.unwrap().topic_id)
        .with_partitions(vec![share_fetch_request::FetchPartition::default()]);
    ShareFetchRequest::default()
        .with_group_id(Some(text(group)))
        .with_member_id(Some(text("worker")))
        .with_max_records(10)
        .with_topics(vec![topic])
}

pub fn list_offsets_request(topic: &str, partition: i32, timestamp: i64) -> ListOffsetsRequest {
    let query =
        ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(timestamp);
    let topic = ListOffsetsTopic::default().with_name(text(topic)).with_partitions(vec![query]);
    ListOffsetsRequest::default()
        .with_replica_id((-1).into())
        .with_timeout_ms(20_000)
        .with_topics(vec![topic])
}

/// Partition 0 of a topic.
pub struct Log {
    pub client: Client,
    pub topic: String,
    /// Indexed by offset.
    pub entries: Vec<Entry>,
}

impl Log {
    pub async fn create(client: &Client, topic: &str, settings: &[(&str, &str)]) -> Log {
        create_topic(client, topic, 1, settings).await;
        Log { client: client.with_own_connections(), topic: topic.to_owned(), entries: Vec::new() }
    }

    pub fn end(&self) -> i64 {
        self.entries.len() as i64
    }

    /// Sends a batch without updating the model.
    pub async fn produce(&self, batch: Bytes) -> Result<i64, Error> {
        let attempt = || async {
            let leader = self.client.leader(&self.topic, 0).await?;
            leader.produce(&self.topic, 0, -1, batch.clone()).await?.await
        };
        self.client.retry(attempt).await
    }

    pub async fn append(&mut self, codec: Compression, entries: Vec<Entry>) {
        let offset = self.produce(batch(Builder::new().compression(codec), &entries)).await;
        assert_eq!(offset, Ok(self.end()));
        self.entries.extend(entries);
    }

    /// Appends records of 1 KiB, 8 to a batch, cycling through the codecs. A record's timestamp is
    /// `origin_ms` plus 10 ms per offset, minus up to half a second, so that timestamps often go
    /// backwards.
    pub async fn fill(&mut self, rng: &mut Rng, origin_ms: i64, size_kib: usize) {
        for codec in CODECS.into_iter().cycle().take(size_kib / 8) {
            let entries = (self.end()..self.end() + 8).map(|offset| {
                let timestamp_ms = origin_ms + offset * 10 - rng.i64(0..500);
                Entry::random(rng, timestamp_ms, 1024)
            });
            self.append(codec, entries.collect()).await;
        }
    }

    pub async fn set(&self, key: &str, value: &str) {
        let change = (key.to_owned(), Some(value.to_owned()));
        self.client.alter_settings(&self.topic, &[change]).await.unwrap();
    }

    /// The offset and timestamp that ListOffsets answers.
    pub async fn look_up(&self, query: i64) -> (i64, i64) {
        let request = list_offsets_request(&self.topic, 0, query);
        let attempt = || async {
            let response = self.client.leader(&self.topic, 0).await?.call(&request).await?;
            let answer = &response.topics[0].partitions[0];
            check(answer.error_code, None).map(|()| (answer.offset, answer.timestamp))
        };
        self.client.retry(attempt).await.unwrap()
    }

    pub async fn offset(&self, query: i64) -> i64 {
        self.look_up(query).await.0
    }

    pub async fn await_offset(&self, query: i64, at_least: i64) {
        let what = format!("offset query {query} of {} reaches {at_least}", self.topic);
        eventually(&what, async || self.offset(query).await >= at_least).await;
    }

    pub async fn fetch(&self, offset: i64) -> Result<Bytes, Error> {
        let request = fetch_request(&self.topic, 0, offset).with_max_wait_ms(500);
        let attempt = || async {
            let response = self.client.leader(&self.topic, 0).await?.call(&request).await?;
            let answer = &response.responses[0].partitions[0];
            check(answer.error_code, None).map(|()| answer.records.clone().unwrap())
        };
        self.client.retry(attempt).await
    }

    /// Checks that the partition holds the model's records from `start` on, and nothing else.
    pub async fn assert_holds_from(&self, start: i64) {
        let bounds = self.offset(EARLIEST).await..self.offset(LATEST).await;
        assert_eq!(bounds, start..self.end(), "the bounds of {}", self.topic);
        let mut next = start;
        eventually(&format!("{} is read to its end", self.topic), async || {
            if next < self.end() {
                next = self.check_batches(&self.fetch(next).await.unwrap(), next);
            }
            next == self.end()
        })
        .await;
    }

    fn check_batches(&self, fetched: &[u8], from: i64) -> i64 {
        let mut next = from;
        // A fetch may end in a part of a batch.
        for (_, batch) in Batches(fetched).map_while(Result::ok) {
            verify(batch).unwrap();
            let records = Records::open(batch, INFLATED_BYTES_MAX).unwrap();
            for record in records.iter().map(Result::unwrap).skip_while(|each| each.offset.0 < from)
            {
                let Entry { timestamp_ms, value } = &self.entries[next as usize];
                assert_eq!((record.offset.0, record.timestamp_ms), (next, *timestamp_ms));
                assert!(record.value == Some(value), "{} has a wrong value at {next}", self.topic);
                next += 1;
            }
        }
        next
    }

    /// The offset and timestamp of the model's first record from `start` on whose timestamp is at
    /// least `time_ms`.
    pub fn first_at(&self, start: i64, time_ms: i64) -> (i64, i64) {
        let stamped = (0..).zip(self.entries.iter().map(|entry| entry.timestamp_ms));
        let found = stamped.skip(start as usize).find(|&(_, stamp_ms)| stamp_ms >= time_ms);
        found.unwrap_or((-1, -1))
    }
}
