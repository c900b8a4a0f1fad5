//! `kill -9` under load, again and again: whatever was acknowledged holds.
//!
//! Each workload notes what it has asked for before it sends, and what was acknowledged after. A
//! kill drops the workloads where they stand, so the notes bound what the restarted node may say.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use esker_client::{Client, Offsets};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Minio, PATIENCE};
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
const WINDOW: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ack {
    Batch,
    Commit,
    Truncation,
    Deletion,
}

/// Fires at a chosen acknowledgement, which is when a promise is youngest.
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

/// A number that only rises.
#[derive(Default)]
struct Mark {
    acknowledged: i64,
    asked: i64,
}

impl Mark {
    fn settle(&mut self, found: i64, what: &str) {
        let allowed = self.acknowledged..=self.asked;
        assert!(allowed.contains(&found), "{what} is {found}, outside {allowed:?}");
        *self = Mark { acknowledged: found, asked: found };
    }
}

/// An idempotent producer, which now and then truncates its partition.
struct Writer {
    log: Log,
    rng: Rng,
    producer_id: i64,
    /// Each batch, after its base offset.
    sent: Vec<(i64, Bytes)>,
    start: Mark,
    end: Mark,
}

impl Writer {
    async fn run(&mut self, trigger: &Trigger) {
        let leader = self.log.client.leader(&self.log.topic, 0).await.unwrap();
        loop {
            let mut replies = Vec::new();
            for _ in 0..self.rng.usize(1..=WINDOW) {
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
                let start = self.log.end().min(self.start.asked + self.rng.i64(1..20));
                self.start.asked = start;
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
        self.end.asked = log.end();
        self.sent[self.sent.len() - 1].clone()
    }

    async fn recover(&mut self) {
        let Log { topic, .. } = &self.log;
        self.end.settle(self.log.offset(LATEST).await, &format!("the end of {topic}"));
        self.start.settle(self.log.offset(EARLIEST).await, &format!("the start of {topic}"));
        // Stored or not, each has to land where it was meant to, and once.
        for (offset, batch) in &self.sent[self.sent.len().saturating_sub(WINDOW)..] {
            assert_eq!(self.log.produce(batch.clone()).await, Ok(*offset), "a retry to {topic}");
        }
        self.end = Mark { acknowledged: self.log.end(), asked: self.log.end() };
        self.log.assert_holds_from(self.start.acknowledged).await;
    }
}

struct Committer {
    client: Client,
    offset: Mark,
}

impl Committer {
    async fn run(&mut self, trigger: &Trigger) {
        loop {
            self.offset.asked += 1;
            let offsets = Offsets::from([(0, self.offset.asked)]);
            self.client.commit("readers", "local", &offsets).await.unwrap();
            self.offset.acknowledged = self.offset.asked;
            trigger.count(Ack::Commit);
        }
    }

    async fn recover(&mut self) {
        let committed = self.client.committed("readers").await.unwrap();
        self.offset.settle(committed.get("local").map_or(0, |offsets| offsets[&0]), "the commit");
    }
}

/// Makes topics, and deletes most of them.
struct Administrator {
    client: Client,
    /// Whether each exists, or `None` while that is being changed.
    topics: BTreeMap<String, Option<bool>>,
}

impl Administrator {
    async fn run(&mut self, trigger: &Trigger) {
        loop {
            let name = format!("passing-{}", self.topics.len());
            self.topics.insert(name.clone(), None);
            create_topic(&self.client, &name, 1, &[]).await;
            let doomed = !self.topics.len().is_multiple_of(4);
            if doomed {
                self.client.delete_topic(&name).await.unwrap();
                trigger.count(Ack::Deletion);
            }
            self.topics.insert(name, Some(!doomed));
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

    // Kills also land in rolls, uploads and evictions.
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
            start: Mark::default(),
            end: Mark::default(),
        });
    }
    let mut producer_ids: Vec<_> = writers.iter().map(|writer| writer.producer_id).collect();
    let mut committer =
        Committer { client: client.with_own_connections(), offset: Mark::default() };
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
            fired = timeout(PATIENCE, trigger.fired.notified()) => fired.expect("the load is stuck"),
            _ = load => unreachable!("the load never ends"),
        }
        esker.kill();
        if rng.usize(..4) == 0 {
            // And once more, during recovery.
            esker.spawn();
            tokio::time::sleep(Duration::from_millis(rng.u64(..100))).await;
            esker.kill();
        }
        esker.restart().await;

        join_all(writers.iter_mut().map(Writer::recover)).await;
        committer.recover().await;
        administrator.recover().await;
        let producer_id = new_producer_id(&client).await;
        assert!(!producer_ids.contains(&producer_id), "producer id {producer_id} is given again");
        producer_ids.push(producer_id);
    }
    esker.assert_unharmed();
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
