//! A Kafka Streams application with exactly-once processing, a repartition and a windowed store.

use std::collections::BTreeMap;

use esker_client::{Client, OffsetQuery, Producer, Record};
use esker_tests::{Process, tools};
use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::log::create_topic;
use crate::wait::{expect, until};

const CHANGELOG: &str = "counter-tally-changelog";
const PARTITIONS: [i32; 2] = [0, 1];

/// Each run starts without any state of its own.
fn start(cluster: &Cluster) -> (Process, TempDir) {
    let (mut command, state) = (tools::java(tools::SMALL_JVM, "Counter"), TempDir::new().unwrap());
    (Process::spawn(command.arg(cluster.addresses.join(",")).arg(state.path())), state)
}

struct Words {
    producer: Producer,
    random: fastrand::Rng,
    minute: i64,
    counts: BTreeMap<String, u64>,
}

impl Words {
    async fn write(&mut self, count: usize) {
        for _ in 0..count {
            let (word, minute) = (self.random.char('a'..='e'), self.minute - self.random.i64(0..3));
            let value = Some(word.to_string().into());
            let record = Record { timestamp_ms: minute * 60_000, value, ..Record::default() };
            self.producer.send(self.random.choice(PARTITIONS), &record).await.unwrap();
            self.producer.flush().await.unwrap();
            *self.counts.entry(format!("{word}@{minute}")).or_default() += 1;
        }
    }

    /// If a word were counted twice, its count would be too high from then on.
    async fn await_counted(&self, cluster: &Cluster, counter: &mut Process) {
        until("every word is counted once", async || {
            counter.assert_running();
            let mut counts = BTreeMap::new();
            for line in cluster.run(&["consume", "counts", "--json"]).await.lines() {
                let record: serde_json::Value = serde_json::from_str(line).unwrap();
                let [key, count] = ["key", "value"].map(|field| record[field].as_str().unwrap());
                let count: u64 = count.parse().unwrap();
                let before = counts.insert(key.to_owned(), count).unwrap_or(0);
                assert!(
                    before < count && count <= self.counts[key],
                    "{key} went from {before} to {count}"
                );
            }
            expect(counts, |counts| *counts == self.counts)
        })
        .await;
    }
}

#[tokio::test]
async fn counts_stay_exact_through_kills_and_state_is_restored_from_the_bucket() {
    let mut cluster = Cluster::start().await;
    let client = Client::connect(&cluster.addresses.join(",")).await.unwrap();
    for topic in ["words", "counts"] {
        create_topic(&client, topic, PARTITIONS.len() as i32, &[]).await;
    }
    let mut words = Words {
        producer: Producer::new(&client, "words").await.unwrap(),
        random: fastrand::Rng::with_seed(1),
        minute: jiff::Timestamp::now().as_second() / 60,
        counts: BTreeMap::new(),
    };
    let (mut counter, _state) = start(&cluster);
    words.write(100).await;
    words.await_counted(&cluster, &mut counter).await;
    for setting in ["fragment.ms=200", "min.cleanable.dirty.ratio=0", "local.retention.ms=1"] {
        cluster.run(&["topic", "alter", CHANGELOG, "--set", setting]).await;
    }

    for id in [cluster.coordinator("counter").await, cluster.settled_leaders(CHANGELOG).await[0]] {
        words.write(100).await;
        cluster.kill(&[id]);
        words.write(100).await;
        cluster.restart(&[id]).await;
        cluster.await_health().await;
    }
    words.await_counted(&cluster, &mut counter).await;
    words.write(100).await;
    counter.kill();

    let written = client.offsets(CHANGELOG, &PARTITIONS, OffsetQuery::Latest).await.unwrap();
    until("the state is only in the bucket", async || {
        let starts = client.offsets(CHANGELOG, &PARTITIONS, OffsetQuery::EarliestLocal).await;
        expect(starts.unwrap(), |starts| {
            starts.iter().all(|(index, start)| *start >= written[index])
        })
    })
    .await;
    until("the state is compacted", async || {
        let records = cluster.run(&["consume", CHANGELOG, "--json"]).await;
        expect(records.lines().count(), |count| *count <= words.counts.len())
    })
    .await;
    let (mut counter, _state) = start(&cluster);
    words.write(100).await;
    words.await_counted(&cluster, &mut counter).await;
    cluster.finish();
}
