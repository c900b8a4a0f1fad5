//! Fills a cluster with every kind of stored state, and kills it.
//!
//! The first part of the data is published in the bucket and checkpointed. The second part, whose
//! names begin with `late`, is only in the logs. Nothing in either part expires, so a fixture stays
//! valid on any later date.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use esker_client::{Client, Member, NewTopic, OffsetQuery, check, text};
use esker_tests::{Esker, Port, Process, eventually};
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use serde_json::{Value, json};

use super::transactional_producer::TransactionalProducer;
use super::{
    Bucket, PASSWORD, Ports, WEBHOOK_KEY, client, copy_files, describe_topics, esker, post, pull,
    start_nodes,
};

pub const PUBLISHED_TOPICS: [&str; 7] =
    ["accounts", "events", "hooks", "jobs", "ledger", "untiered", "work.dead"];

const CENTURY_MS: i64 = 100 * 365 * 86_400_000;
/// A replica writes a checkpoint 5 seconds after its log has changed.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(7);

pub async fn cluster(directory: &Path) {
    let (ports, bucket) = (Ports::reserve(), Bucket::empty());
    let mut nodes = start_nodes(None, &bucket, &ports).await;
    let (node, client) = (&nodes[0], client(&nodes[0]).await);

    write_topics(node, &client).await;
    write_queues(node, &ports.webhook).await;
    write_user(node, "ann", "events").await;
    commit(&client, "audit", &[(0, 120), (1, 7)]).await;
    let _member = Member::join(&client, "audit", "events").await.unwrap();
    write_transactions(&client).await;
    esker(node, "tier flush").await;
    eventually("the topic events is evicted, and the topic accounts is compacted", async || {
        client.offset("events", 0, OffsetQuery::EarliestLocal).await == Ok(200)
            && esker(node, "consume accounts").await.lines().count() == 3
    })
    .await;
    esker(node, "tier flush").await;
    tokio::time::sleep(CHECKPOINT_WAIT).await;

    write_late(node, &client).await;
    let topics = describe_topics(&client).await;
    nodes.iter_mut().for_each(Esker::kill);

    for (id, node) in (1..).zip(&nodes) {
        fs::remove_dir_all(node.data_directory().join("audit")).unwrap();
        copy_files(&node.data_directory(), &directory.join(format!("node-{id}")));
    }
    copy_files(bucket.0.path(), &directory.join("bucket"));
    ports.save(directory);
    fs::write(directory.join("topics.json"), format!("{topics}\n")).unwrap();
}

async fn produce(node: &Esker, arguments: &str, records: impl IntoIterator<Item = Value>) {
    let lines = String::from_iter(records.into_iter().map(|record| format!("{record}\n")));
    let mut command = node.command(&["produce", "--json", "--bootstrap", &node.bootstrap()]);
    Process::run(command.args(arguments.split_whitespace()), &lines).await;
}

fn numbers(range: Range<i32>) -> impl Iterator<Item = Value> {
    range.map(|number| json!({"value": number.to_string()}))
}

async fn write_topics(node: &Esker, client: &Client) {
    let compacted = format!(
        "accounts --set cleanup.policy=compact --set min.cleanable.dirty.ratio=0 \
         --set delete.retention.ms={CENTURY_MS}"
    );
    for topic in [
        "events --partitions 2 --set local.retention.ms=1",
        "untiered --set remote.storage.enable=false",
        &compacted,
        "ledger",
        "jobs",
        "hooks",
        "deleted",
    ] {
        esker(node, &format!("topic create {topic} --retention forever")).await;
    }
    produce(node, "events --partition 0 --compression zstd", numbers(0..200)).await;
    produce(node, "events --partition 1", numbers(0..20)).await;
    client.truncate("events", 1, 5).await.unwrap();
    produce(node, "untiered", numbers(0..30)).await;
    let accounts =
        [("a", Some("1")), ("b", Some("2")), ("c", Some("3")), ("a", Some("4")), ("b", None)];
    produce(node, "accounts", accounts.map(|(key, value)| json!({"key": key, "value": value})))
        .await;
    client.delete_topic("deleted").await.unwrap();
}

/// Of the ten jobs of `work`, 0 to 2 are accepted, and 3 and 4 are dead letters.
async fn write_queues(node: &Esker, webhook: &Port) {
    produce(node, "jobs", numbers(0..10)).await;
    esker(node, "queue create work --topic jobs --tries 2").await;
    settle(node, "ack", &pull(node, 3).await).await;
    for _ in 0..2 {
        settle(node, "nack", &pull(node, 2).await).await;
    }
    eventually("the dead letters are written", async || {
        let status = esker(node, "queue describe work --json").await;
        let status: Value = serde_json::from_str(&status).unwrap();
        status["totals"]["dead_lettered"] == 2
    })
    .await;

    // This queue has no record to send yet.
    let mut create = node.command(&["queue", "create", "pushed", "--topic", "hooks"]);
    create.args(["--dead-letter", "none", "--push", &format!("http://{webhook}/hook")]);
    create.args(["--bootstrap", &node.bootstrap()]).env("ESKER_PUSH_SECRET", WEBHOOK_KEY);
    Process::run(&mut create, "").await;
}

async fn settle(node: &Esker, verb: &str, deliveries: &[Value]) {
    let leases = Value::from_iter(deliveries.iter().map(|it| it["lease"].clone()));
    let answer = post(node, &format!("queues/work/{verb}"), json!({"leases": leases})).await;
    assert_eq!(answer["lost"], json!([]));
}

/// Makes a user who may read one topic, and has a quota.
async fn write_user(node: &Esker, name: &str, topic: &str) {
    client(node).await.set_password(name, &PASSWORD.into()).await.unwrap();
    esker(node, &format!("acl allow {name} read,describe --topic {topic}")).await;
    esker(node, &format!("quota set --user {name} --consume 2MiB")).await;
}

/// Commits offsets in `events`, with an old version of OffsetCommit that carries a retention time.
async fn commit(client: &Client, group: &str, offsets: &[(i32, i64)]) {
    let partitions = offsets.iter().map(|&(index, offset)| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset)
    });
    let topic = OffsetCommitRequestTopic::default().with_name(text("events"));
    let request = OffsetCommitRequest::default()
        .with_group_id(text(group))
        .with_retention_time_ms(CENTURY_MS)
        .with_topics(vec![topic.with_partitions(partitions.collect())]);
    let attempt = || async {
        let answer = client.coordinator(group).await?.call_at(2, &request).await?;
        answer.topics[0].partitions.iter().try_for_each(|it| check(it.error_code, None))
    };
    client.retry(attempt).await.unwrap();
}

async fn write_transactions(client: &Client) {
    let mut payer = TransactionalProducer::start(client, "payer").await;
    payer.write("committed-1").await;
    payer.commit().await;
    payer.write("aborted").await;
    payer.abort().await;
    payer.write("committed-2").await;
    payer.commit().await;
    payer.write("open").await;
    payer.stage_offset("audit", "events", 199).await;
}

/// All of this has to be done before the next checkpoint is due.
async fn write_late(node: &Esker, client: &Client) {
    let topic = |settings: &[(&str, &str)]| NewTopic {
        partitions: Some(2),
        replicas: Some(2),
        settings: settings.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
    };
    // A release may refuse the creation of `late-lz4` and the two changes of settings. Whether it
    // refuses or accepts them, later releases must reach the same state.
    let forever = ("retention.ms", "-1");
    client.create_topic("late-lz4", &topic(&[forever, ("compression.type", "lz4")])).await.ok();
    client.create_topic("late-topic", &topic(&[forever])).await.unwrap();
    for (name, value) in [("flush.ms", Some("1")), ("no.such.setting", None)] {
        let changes = [(name, value), ("retention.bytes", Some("1000000"))];
        let changes = changes.map(|(name, value)| (name.to_owned(), value.map(str::to_owned)));
        client.alter_settings("late-topic", &changes).await.ok();
    }
    client.grow_topic("late-topic", 4).await.unwrap();
    produce(node, "late-topic --partition 3", numbers(0..5)).await;
    write_user(node, "late-user", "ledger").await;

    produce(node, "events --partition 0", numbers(200..250)).await;
    produce(node, "accounts", [json!({"key": "late", "value": "5"})]).await;
    commit(client, "late-group", &[(0, 240)]).await;
    let mut payer = TransactionalProducer::start(client, "late-payer").await;
    payer.write("late-aborted").await;
    payer.abort().await;
    payer.write("late-committed").await;
    payer.commit().await;
    // The markers of this last commit may or may not be written before the kill.
}
