//! `esker mirror`, from a real Apache Kafka and back to it.

mod back;
mod configuration;
mod faults;
mod forward;

use std::collections::BTreeMap;

use bytes::Bytes;
use esker_client::{Client, Consumer, OffsetQuery, Producer, Record};
use esker_tests::{Esker, Kafka, KafkaOptions, Minio, Process, WAIT_LIMIT, eventually, tools};

use crate::program::Program;

/// The two clusters of a migration.
struct Migration {
    kafka_address: String,
    kafka: Client,
    node: Esker,
    esker: Client,
}

/// The steps share one test, because each Kafka broker is costly to start.
#[tokio::test]
async fn a_live_cluster_is_migrated_and_goes_back() {
    let properties = ["log.cleaner.backoff.ms=100", "log.retention.hours=1000"].map(String::from);
    let secure = Some("SASL_PLAINTEXT");
    let options = KafkaOptions { properties: properties.into(), secure, ..Default::default() };
    let (broker, minio) = tokio::join!(Kafka::start(options), Minio::start());
    let node = Esker::new().on(&minio).secure("SASL_PLAINTEXT").start().await;
    let connect = async |address: String| {
        Client::connect(&address).await.unwrap().with_retry_timeout(WAIT_LIMIT)
    };
    let (kafka, esker) = (connect(broker.bootstrap()).await, connect(node.bootstrap()).await);
    let mut migration = Migration { kafka_address: broker.bootstrap(), kafka, node, esker };

    configuration::configure_kafka(&migration.kafka).await;
    forward::fill_kafka(&migration).await;
    configuration::assert_denied_parts_are_named(&migration, &broker.secure_address()).await;
    forward::mirror_through_kills(&mut migration).await;
    delete_without_trace(&migration.kafka, "ann").await;
    let notices = forward::cut_over_once_transactions_end(&migration).await;
    configuration::assert_copied(&migration, &notices).await;
    forward::assert_copied(&migration, &notices).await;
    forward::assert_later_runs_change_nothing(&migration).await;

    back::fill_esker(&migration).await;
    delete_without_trace(&migration.esker, "bob").await;
    back::mirror_through_kills(&migration).await;
    back::refuse_other_writes(&migration).await;
    back::cut_over_and_compare(&migration).await;
    migration.node.assert_no_crash();
}

/// Deletes a key of `accounts`, and waits until compaction has removed the tombstone too.
async fn delete_without_trace(client: &Client, key: &str) {
    put(client, "accounts", key, None).await;
    eventually("the tombstone is compacted away", async || {
        put(client, "accounts", "filler", Some("x")).await;
        !table(client, "accounts", 0).await.contains_key(key)
    })
    .await;
}

async fn put(client: &Client, topic: &str, key: &str, value: Option<&str>) {
    let record = Record {
        timestamp_ms: jiff::Timestamp::now().as_millisecond(),
        key: Some(key.to_owned().into()),
        value: value.map(|value| value.to_owned().into()),
        headers: Vec::new(),
    };
    let mut producer = Producer::new(client, topic).await.unwrap();
    producer.send(Some(0), &record).await.unwrap();
    producer.flush().await.unwrap();
}

/// A partition's committed records, each after its offset.
async fn read(client: &Client, topic: &str, partition: i32) -> Vec<(i64, Record)> {
    let start = client.offset(topic, partition, OffsetQuery::Earliest).await.unwrap();
    let end = client.offset(topic, partition, OffsetQuery::Latest).await.unwrap();
    let (mut consumer, mut records) =
        (Consumer::new(client, topic, [(partition, start)].into()), Vec::new());
    while consumer.positions()[&partition] < end {
        for fetched in consumer.poll().await.unwrap() {
            records.extend(fetched.records().unwrap());
        }
    }
    records
}

/// The last value of each key, which is `None` for a tombstone.
async fn table(client: &Client, topic: &str, partition: i32) -> BTreeMap<String, Option<String>> {
    let text = |bytes: Bytes| String::from_utf8(bytes.into()).unwrap();
    let records = read(client, topic, partition).await.into_iter();
    records.map(|(_, record)| (text(record.key.unwrap()), record.value.map(text))).collect()
}

/// Writes `count` records with repeating keys, each in its own batch.
async fn write(client: &Client, topic: &str, count: u32) -> esker_client::Result<()> {
    let mut producer = Producer::new(client, topic).await?;
    for number in 0..count {
        let record = Record {
            timestamp_ms: jiff::Timestamp::now().as_millisecond(),
            key: Some((number % 7).to_string().into()),
            value: Some(number.to_string().into()),
            headers: vec![("from".into(), Some("kafka".into()))],
        };
        producer.send(None, &record).await?;
        producer.flush().await?;
    }
    Ok(())
}

async fn consume_sorted(bootstrap: &str, topic: &str) -> Vec<String> {
    let arguments = ["consume", topic, "--json", "--bootstrap", bootstrap];
    let printed = Process::run(tools::esker().args(arguments), "").await;
    let mut lines: Vec<_> = printed.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

async fn transact(bootstrap: &str, steps: &str) {
    let mut command = Program::FranzGo.command("transact", bootstrap, &["payments", "payer"]);
    Process::run(command.args(steps.split(' ')), "").await;
}

fn spawn_mirror(node: &Esker, source: &str, flags: &[&str]) -> Process {
    let arguments = ["mirror", "--from", source, "--bootstrap", &node.bootstrap()];
    Process::spawn(node.command(&arguments).args(flags))
}

async fn assert_refuses(mut process: Process, reason: &str) {
    assert_eq!(process.wait().await.code(), Some(1));
    assert!(process.stderr().contains(reason), "{reason:?} is not in {}", process.stderr());
}

/// Runs a cut-over that must succeed.
async fn cut_over(node: &Esker, source: &str, flags: &[&str]) -> Process {
    let mut process = spawn_mirror(node, source, &[&["--cut-over"], flags].concat());
    assert!(process.wait().await.success());
    process
}
