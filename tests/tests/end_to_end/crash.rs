//! `kill -9` under load, again and again: everything that was acknowledged survives.
//!
//! Each workload records a request before sending it, and records the acknowledgement when it
//! arrives. A kill cancels the workloads wherever they are, so the restarted node's state must lie
//! between what was acknowledged and what was requested.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use esker_client::{Client, Offsets};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Minio, WAIT_LIMIT};
use fastrand::Rng;
use futures::future::join_all;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::log::{
    CODECS, EARLIEST, Entry, FOREVER, LATEST, LONG_AGO_MS, Log, batch, create_topic,
    new_producer_id,
};

const KILLS: usize = 16;
/// How many of a producer's batches a broker must remember.
const DEDUPLICATION_WINDOW: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ack {
    Batch,
    Commit,
    Truncation,
    Deletion,
}

/// Fires at a chosen acknowledgement, so that the kill comes when the acknowledged write has had
/// the least time to become durable.
struct Trigger {
    kind: Ack,
    left: Cell<usize>,
    fired: Notify,
}

impl Trigger {
    fn count(&self, kind: Ack) {
        if kind == self.kind && self.left.replace(self.left.get().saturating_sub(1)) == 1 {
            self.fired.notify_one();
        }
    }
}

/// The bounds on a number that only increases: the last value acknowledged, and the last requested.
#[derive(Default)]
struct Bounds {
    acknowledged: i64,
    requested: i64,
}

impl Bounds {
    fn check_and_reset(&mut self, found: i64, what: &str) {
        let allowed = self.acknowledged..=self.requested;
        assert!(allowed.contains(&found), "{what} is {found}, outside {allowed:?}");
        *self = Bounds { acknowledged: found, requested: found };
    }
}

/// An idempotent producer, which now and then truncates its partition.
struct Writer {
    log: Log,
    rng: Rng,
    producer_id: i64,
    /// The base offset and the bytes of each batch.
    sent: Vec<(i64, Bytes)>,
    start: Bounds,
    end: Bounds,
}

impl Writer {
    async fn run(&mut self, trigger: &Trigger) {
        let leader = self.log.client.leader(&self.log.topic, 0).await.unwrap();
        loop {
            let mut replies = Vec::new();
            for _ in 0..self.rng.usize(1..=DEDUPLICATION_WINDOW) {
                let (offset, batch) = self.next_batch();
                let reply = leader.produce(&self.log.topic, 0, -1, batch).await.unwrap();
                replies.push((offset..self.log.end(), reply));
            }
            for (offsets, reply) in replies {
                assert_eq!(reply.await, Ok(offsets.start));
                self.end.acknowledged = offsets.end;
                trigger.count(Ack::Batch);
            }
            if self.rng.usize(..4) == 0 {
                let start = self.log.end().min(self.start.requested + self.rng.i64(1..20));
                self.start.requested = start;
                assert_eq!(self.log.client.truncate(&self.log.topic, 0, start).await, Ok(start));
                self.start.acknowledged = start;
                trigger.count(Ack::Truncation);
            }
        }
    }

    fn next_batch(&mut self) -> (i64, Bytes) {
        let Writer { log, rng, .. } = self;
        let offset = log.end();
        let size_bytes = [10, 10, 1_000, 1_000, 20_000][rng.usize(..5)];
        let entries =
            (0..rng.i64(1..8)).map(|_| Entry::random(rng, LONG_AGO_MS + offset, size_bytes));
        log.entries.extend(entries);
        let builder = Builder::new().compression(rng.choice(CODECS).unwrap());
        let builder = builder.producer(self.producer_id, 0, offset as i32);
        self.sent.push((offset, batch(builder, &log.entries[offset as usize..])));
        self.end.requested = log.end();
        self.sent[self.sent.len() - 1].clone()
    }

    async fn recover(&mut self) {
        let Log { topic, .. } = &self.log;
        self.end.check_and_reset(self.log.offset(LATEST).await, &format!("the end of {topic}"));
        self.start
            .check_and_reset(self.log.offset(EARLIEST).await, &format!("the start of {topic}"));
        // Whether or not a batch was stored before the kill, its retry must return the original
        // offset and store no duplicate.
        for (offset, batch) in &self.sent[self.sent.len().saturating_sub(DEDUPLICATION_WINDOW)..] {
            assert_eq!(self.log.produce(batch.clone()).await, Ok(*offset), "a retry to {topic}");
        }
        self.end = Bounds { acknowledged: self.log.end(), requested: self.log.end() };
        self.log.assert_holds_from(self.start.acknowledged).await;
    }
}

struct Committer {
    client: Client,
    offset: Bounds,
}

impl Committer {
    async fn run(&mut self, trigger: &Trigger) {
        loop {
            self.offset.requested += 1;
            let offsets = Offsets::from([(0, self.offset.requested)]);
            self.client.commit("readers", "local", &offsets).await.unwrap();
            self.offset.acknowledged = self.offset.requested;
            trigger.count(Ack::Commit);
        }
    }

    async fn recover(&mut self) {
        let committed = self.client.committed("readers").await.unwrap();
        self.offset
            .check_and_reset(committed.get("local").map_or(0, |offsets| offsets[&0]), "the commit");
    }
}

/// Makes topics, and deletes most of them.
struct Administrator {
    client: Client,
    /// Whether each topic exists, or `None` while the topic is being created or deleted.
    topics: BTreeMap<String, Option<bool>>,
}

impl Administrator {
    async fn run(&mut self, trigger: &Trigger) {
        loop {
            let name = format!("passing-{}", self.topics.len());
            self.topics.insert(name.clone(), None);
            create_topic(&self.client, &name, 1, &[]).await;
            let is_deleted = !self.topics.len().is_multiple_of(4);
            if is_deleted {
                self.client.delete_topic(&name).await.unwrap();
                trigger.count(Ack::Deletion);
            }
            self.topics.insert(name, Some(!is_deleted));
        }
    }

    async fn recover(&mut self) {
        let listed = self.client.metadata(None).await.unwrap().topics;
        for (name, expected) in &mut self.topics {
            let exists = listed.iter().any(|topic| topic.name == *name);
            assert_eq!(exists, *expected.get_or_insert(exists), "whether {name} exists");
        }
    }
}

async fn survives_kills(esker: Esker, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut esker = esker.start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap();

    // With these settings, kills also interrupt segment rolls, uploads and evictions.
    let rolling = [FOREVER, ("segment.bytes", "1048576")];
    let tiering =
        [("fragment.bytes", "65536"), ("fragment.ms", "100"), ("local.retention.ms", "1")];
    let mut writers = Vec::new();
    for (topic, settings) in
        [("local", &[][..]), ("uploaded", &tiering[..1]), ("evicted", &tiering)]
    {
        writers.push(Writer {
            log: Log::create(&client, topic, &[&rolling, settings].concat()).await,
            rng: rng.fork(),
            producer_id: new_producer_id(&client).await,
            sent: Vec::new(),
            start: Bounds::default(),
            end: Bounds::default(),
        });
    }
    let mut producer_ids: Vec<_> = writers.iter().map(|writer| writer.producer_id).collect();
    let mut committer =
        Committer { client: client.with_own_connections(), offset: Bounds::default() };
    let mut administrator =
        Administrator { client: client.with_own_connections(), topics: BTreeMap::new() };

    let kinds = [(Ack::Batch, 100), (Ack::Commit, 20), (Ack::Truncation, 6), (Ack::Deletion, 4)];
    for (kind, count_max) in kinds.into_iter().cycle().take(KILLS) {
        let trigger = Trigger { kind, left: rng.usize(1..count_max).into(), fired: Notify::new() };
        let load = async {
            let writing = join_all(writers.iter_mut().map(|writer| writer.run(&trigger)));
            tokio::join!(writing, committer.run(&trigger), administrator.run(&trigger))
        };
        tokio::select! {
            biased;
            fired = timeout(WAIT_LIMIT, trigger.fired.notified()) => fired.expect("the load is stuck"),
            _ = load => unreachable!("the load never ends"),
        }
        esker.kill();
        if rng.usize(..4) == 0 {
            // Kill the node once more, during recovery.
            esker.spawn();
            tokio::time::sleep(Duration::from_millis(rng.u64(..100))).await;
            esker.kill();
        }
        esker.restart().await;

        join_all(writers.iter_mut().map(Writer::recover)).await;
        committer.recover().await;
        administrator.recover().await;
        let producer_id = new_producer_id(&client).await;
        assert!(!producer_ids.contains(&producer_id), "producer id {producer_id} was issued twice");
        producer_ids.push(producer_id);
    }
    esker.assert_no_crash();
}

#[tokio::test]
async fn on_a_bucket() {
    let minio = Minio::start().await;
    survives_kills(Esker::new().on(&minio), 1).await;
}

#[tokio::test]
async fn on_the_default_store() {
    survives_kills(Esker::new(), 2).await;
}
