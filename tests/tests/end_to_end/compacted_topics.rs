//! kafkajs, aiokafka and kafka-go read compacted topics. Each has a batch decoder of its own, which
//! must cope with the gaps that compaction leaves.

use std::collections::BTreeMap;
use std::process::Command;

use esker_segment::batch::{Builder, Compression};
use esker_tests::{Deployment, Process, eventually, tools};

use crate::log::Log;
use crate::program::Printed;
use crate::read::read_topic;

const KEYS: i64 = 10;
const DAYS: i64 = 5;
const DAY_MS: i64 = 24 * 3_600_000;

/// A key, and a value or else a tombstone.
type Row = (String, Option<String>);

/// A compacted topic, and what a consumer should print for each of its keys.
struct Table {
    log: Log,
    last: BTreeMap<String, Printed>,
}

impl Table {
    /// Writes a batch for each of the last days, and waits until compaction is done.
    async fn create(
        deployment: &Deployment,
        topic: &str,
        policy: &str,
        rows_of_day: impl Fn(i64) -> Vec<Row>,
    ) -> Table {
        let settings = [
            ("cleanup.policy", policy),
            ("min.cleanable.dirty.ratio", "0"),
            ("segment.ms", "3600000"),
        ];
        let log = Log::create(&deployment.client().await, topic, &settings).await;
        let mut table = Table { log, last: BTreeMap::new() };
        let now_ms = jiff::Timestamp::now().as_millisecond();
        for day in 0..DAYS {
            let codec = if day % 2 == 0 { Compression::None } else { Compression::Gzip };
            table.write(now_ms - (DAYS - day) * DAY_MS, codec, rows_of_day(day)).await;
            table.upload(deployment).await;
        }
        // Apache Kafka compacts a segment only once a later record has begun the next segment.
        table.write(now_ms, Compression::None, vec![("today".into(), Some("end".into()))]).await;
        table.await_compaction().await;
        table
    }

    async fn write(&mut self, timestamp_ms: i64, codec: Compression, rows: Vec<Row>) {
        let mut batch = Builder::new().compression(codec);
        for (key, value) in &rows {
            let value = value.as_deref().map(str::as_bytes);
            batch.push(timestamp_ms, Some(key.as_bytes()), value, &[]);
        }
        let base_offset = self.log.produce(batch.finish()).await.unwrap();
        for ((key, value), offset) in rows.into_iter().zip(base_offset..) {
            let content = format!("{key}\t{}\t", value.as_deref().unwrap_or("NULL"));
            self.last.insert(key, Printed { partition: 0, offset, timestamp_ms, content });
        }
    }

    async fn upload(&self, deployment: &Deployment) {
        if let Deployment::Esker { nodes, .. } = deployment {
            nodes[0].run(&["tier", "flush", &self.log.topic]).await;
        }
    }

    async fn await_compaction(&self) {
        let Log { client, topic, .. } = &self.log;
        eventually(&format!("{topic} is compacted"), async || {
            read_topic(client, topic).await.len() == self.last.len()
        })
        .await;
    }

    async fn assert_read_by(&self, name: &str, mut program: Command, bootstrap: &str) {
        let mut expected = Vec::from_iter(self.last.values().cloned());
        expected.sort_by_key(|record| record.offset);
        let topic = &self.log.topic;
        let group = format!("{name}-{topic}");
        program.args(["consume", bootstrap, topic, &group, &expected.len().to_string()]);
        let output = Process::run(&mut program, "").await;
        assert_eq!(Vec::from_iter(output.lines().map(Printed::parse)), expected, "{group}");
        let committed = self.log.client.committed(&group).await.unwrap();
        assert_eq!(committed[topic][&0], expected.last().unwrap().offset + 1, "{group}");
    }
}

/// Compaction removes every batch but the last day's.
fn every_key(day: i64) -> Vec<Row> {
    (0..KEYS).map(|key| (format!("key {key}"), Some(format!("day {day}")))).collect()
}

/// Compaction leaves two records of each batch, with gaps around them. One is a tombstone.
fn fewer_keys_each_day(day: i64) -> Vec<Row> {
    let keys = (0..KEYS).filter(|key| (key + 2) % DAYS >= day);
    keys.map(|key| (format!("key {key}"), (key < DAYS).then(|| format!("day {day}")))).collect()
}

fn programs() -> [(&'static str, Command); 3] {
    let mut kafkajs = Command::new("node");
    kafkajs.env("NODE_PATH", tools::installed("kafkajs/node_modules"));
    kafkajs.arg(tools::source("clients/kafkajs/client.js"));
    let mut aiokafka = Command::new(tools::installed("python/bin").join("python"));
    aiokafka.arg(tools::source("clients/aiokafka/client.py"));
    let kafka_go = Command::new(tools::installed("clients/kafka-go"));
    [("kafkajs", kafkajs), ("aiokafka", aiokafka), ("kafka-go", kafka_go)]
}

#[tokio::test]
async fn kafkajs_aiokafka_and_kafka_go_read_the_last_value_of_each_key() {
    let deployment = Deployment::chosen().await;
    let thinned = Table::create(&deployment, "thinned", "compact", fewer_keys_each_day).await;
    let replaced = Table::create(&deployment, "replaced", "compact,delete", every_key).await;
    for table in [thinned, replaced] {
        for (name, program) in programs() {
            table.assert_read_by(name, program, &deployment.bootstrap()).await;
        }
    }
    deployment.finish_without_crash();
}
