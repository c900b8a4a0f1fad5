//! A topic under test, with a replica on every node.

use std::fmt;
use std::time::{Duration, Instant};

use esker_client::{Client, NewTopic, OffsetQuery, Partition};
use esker_tests::{WAIT_LIMIT, eventually};

use crate::servers::{Product, Servers};

pub const UNTIERED: &str = "remote.storage.enable=false";
pub const CACHED: &str = "write.caching=true";
/// Metadata and directories are too costly to look at as often as the harness would.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// When a record is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Cached,
    Synced,
}

impl Durability {
    pub const BOTH: [Durability; 2] = [Durability::Cached, Durability::Synced];

    /// For an untiered topic.
    pub fn settings(self, product: Product) -> &'static [&'static str] {
        match (self, product) {
            (Durability::Cached, Product::Esker) => &[UNTIERED, CACHED],
            (Durability::Synced, Product::Kafka) => &[UNTIERED, "flush.messages=1"],
            _ => &[UNTIERED],
        }
    }
}

impl fmt::Display for Durability {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Durability::Cached { "cached" } else { "synced" })
    }
}

pub struct Topic {
    pub name: String,
    pub partitions: Vec<i32>,
    pub client: Client,
    pub bootstrap: String,
    /// For every load on it.
    pub flags: String,
}

impl Topic {
    /// Each of the `settings` is `key=value`.
    pub async fn create(
        servers: &Servers,
        name: &str,
        partitions: i32,
        settings: &[&str],
    ) -> Topic {
        let client = servers.client().await;
        let settings = settings.iter().map(|setting| setting.split_once('=').unwrap());
        let new = NewTopic {
            partitions: Some(partitions),
            replicas: Some(servers.count() as i16),
            settings: settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        };
        let created = client.create_topic(name, &new).await;
        let created = created.unwrap_or_else(|error| panic!("cannot create {name}: {error}"));
        let (name, bootstrap) = (name.to_owned(), servers.bootstrap());
        Topic { name, partitions: created.indexes(), client, bootstrap, flags: String::new() }
    }

    /// Fresh from a broker.
    pub async fn describe(&self) -> Vec<Partition> {
        self.expect("describe", self.client.topic(&self.name).await).partitions
    }

    /// Waits until every partition has a leader, and this many replicas in sync.
    pub async fn await_in_sync(&self, replicas: usize) {
        let began = Instant::now();
        let is_behind = |it: &Partition| it.leader.is_none() || it.in_sync.len() != replicas;
        while let Some(behind) = self.describe().await.into_iter().find(is_behind) {
            let Topic { name, .. } = self;
            assert!(
                began.elapsed() < WAIT_LIMIT,
                "{name} never had {replicas} in sync: {behind:?}"
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// The sum of the partitions' answers.
    pub async fn offsets(&self, query: OffsetQuery) -> i64 {
        let offsets = self.client.offsets(&self.name, &self.partitions, query).await;
        self.expect("list the offsets of", offsets).values().sum()
    }

    pub async fn set(&self, key: &str, value: &str) {
        let change = [(key.to_owned(), Some(value.to_owned()))];
        self.expect("alter", self.client.alter_settings(&self.name, &change).await);
    }

    /// Returns once all of it is in the store.
    pub async fn flush(&self) {
        let flush =
            tokio::time::timeout(WAIT_LIMIT, self.client.tier_flush(Some(&self.name))).await;
        let flush = flush.unwrap_or_else(|_| panic!("the flush of {} never ended", self.name));
        self.expect("flush", flush.complete());
    }

    /// Returns once all of it is in the store, and none is on disk.
    pub async fn evict(&self) {
        self.set("local.retention.ms", "1").await;
        self.flush().await;
        let end = self.offsets(OffsetQuery::Latest).await;
        let what = format!("{} has left the disk", self.name);
        eventually(&what, async || self.offsets(OffsetQuery::EarliestLocal).await == end).await;
    }

    /// Of the first partition.
    pub async fn tier_status(&self) -> esker_api_types::operator::TierRow {
        let survey = self.client.tier_status(Some(&self.name)).await.complete();
        self.expect("get the tier status of", survey).rows.pop_first().unwrap().1
    }

    /// Deletes a topic of `size_bytes`, and waits for its files to go, so that they burden no later
    /// run.
    pub async fn delete(self, servers: &Servers, size_bytes: u64) {
        let gone_bytes = size_bytes * servers.count() as u64 * 9 / 10;
        let left_bytes = servers.stored_bytes().saturating_sub(gone_bytes);
        self.expect("delete", self.client.delete_topic(&self.name).await);
        eventually(&format!("the files of the deleted topic {} are gone", self.name), async || {
            tokio::time::sleep(POLL_INTERVAL).await;
            servers.stored_bytes() <= left_bytes
        })
        .await;
    }

    #[track_caller]
    pub fn expect<T>(&self, verb: &str, result: esker_client::Result<T>) -> T {
        match result {
            Ok(value) => value,
            Err(error) => panic!("cannot {verb} {} at {}: {error}", self.name, self.bootstrap),
        }
    }
}
