//! Compacted topics keep the last record of each key, in the bucket or in the log.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use esker_client::{Client, OffsetQuery, Producer, Record};
use esker_segment::batch::{Batches, Builder, Compression, Header};
use esker_tests::{Esker, eventually, files_under};
use kafka_protocol::ResponseError;
use tokio::time::sleep;

use crate::log::{
    EARLIEST, EARLIEST_LOCAL, FOREVER, LARGEST_TIMESTAMP, LONG_AGO_MS, Log, NO_UNDO, create_topic,
};
use crate::program::Program;
use crate::store::{Store, connect};
use crate::transactions::{TOPIC, Writer};

const EAGER_COMPACTION: [(&str, &str); 3] =
    [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0"), ("fragment.ms", "100")];

/// What was written at each offset.
#[derive(Default)]
struct Table(Vec<(String, Option<String>)>);

impl Table {
    async fn write(&mut self, client: &Client, codec: Compression, rows: Vec<(u32, bool)>) {
        let mut producer = Producer::new(client, TOPIC).await.unwrap().with_compression(codec);
        for (key, has_value) in rows {
            let (key, value) = (format!("k{key}"), has_value.then(|| format!("v{}", self.0.len())));
            let record = Record {
                timestamp_ms: LONG_AGO_MS + self.0.len() as i64,
                key: Some(key.clone().into()),
                value: value.clone().map(Into::into),
                headers: Vec::new(),
            };
            producer.send(Some(0), &record).await.unwrap();
            self.0.push((key, value));
        }
        producer.flush().await.unwrap();
    }

    /// The offsets of each key's last record, with or without the tombstones.
    fn last(&self, with_tombstones: bool) -> Vec<i64> {
        let last: BTreeMap<_, _> = self.0.iter().zip(0..).map(|((key, _), at)| (key, at)).collect();
        let mut offsets: Vec<i64> = last.into_values().collect();
        offsets.retain(|at| with_tombstones || self.0[*at as usize].1.is_some());
        offsets.sort();
        offsets
    }
}

fn offsets_in(json_lines: &str) -> Vec<i64> {
    let offset = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["offset"].as_i64();
    json_lines.lines().map(|line| offset(line).unwrap()).collect()
}

async fn await_offsets(node: &Esker, expected: &[i64]) {
    eventually(&format!("the topic has only {expected:?}"), async || {
        offsets_in(&node.run(&["consume", TOPIC, "--json"]).await) == expected
    })
    .await;
}

#[tokio::test]
async fn every_client_reads_the_last_values_at_their_offsets() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let (client, mut table) = (connect(&node).await, Table::default());
    // Retention would delete records this old, if it applied to a compacted topic.
    create_topic(
        &client,
        TOPIC,
        1,
        &[&EAGER_COMPACTION[..], &[("retention.ms", "1"), NO_UNDO]].concat(),
    )
    .await;
    let mut random = fastrand::Rng::with_seed(1);
    use Compression::{Gzip, Lz4, Snappy, Zstd};
    for codec in [Compression::None, Gzip, Snappy, Lz4, Zstd] {
        let rows = (0..60).map(|_| (random.u32(..100), random.u8(..5) > 0)).collect();
        table.write(&client, codec, rows).await;
    }
    // The last batch will be emptied, and a consumer must still get past the empty batch.
    table.write(&client, Gzip, vec![(0, false)]).await;
    await_offsets(&node, &table.last(true)).await;

    node.kill();
    node.restart().await;
    node.run(&["topic", "alter", TOPIC, "--set", "delete.retention.ms=1"]).await;
    let live = table.last(false);
    await_offsets(&node, &live).await;
    use Program::*;
    for program in [Java, Kcat, ConfluentKafka, FranzGo, Sarama, KafkaPython] {
        let arguments = [TOPIC, "0", "1", &live.len().to_string()];
        for (read, offset) in
            program.read("seek", &node.bootstrap(), &arguments).await.iter().zip(&live)
        {
            let (key, value) = &table.0[*offset as usize];
            let content = format!("{key}\t{}\t", value.as_ref().unwrap());
            let expected = (*offset, LONG_AGO_MS + offset, &content);
            assert_eq!((read.offset, read.timestamp_ms, &read.content), expected, "{program:?}");
        }
    }
    let removed = (0..).find(|offset| !live.contains(offset)).unwrap();
    let found = client.offset(TOPIC, 0, OffsetQuery::Time(LONG_AGO_MS + removed)).await;
    assert_eq!(found.ok(), live.iter().copied().find(|offset| *offset > removed));

    node.run(&["tier", "flush"]).await;
    node.run(&["tier", "verify"]).await;
    assert_eq!(offsets_in(&store.replay(&[TOPIC, "--json"]).await), live);
    store.await_keys(".fragment", 1).await;
    node.assert_quiet();
    node.kill();
    let restored = store.node();
    store.restore(&restored).await;
    let mut restored = restored.start().await;
    table.write(&connect(&restored).await, Zstd, (0..50).map(|key| (key, true)).collect()).await;
    await_offsets(&restored, &table.last(false)).await;
    restored.assert_quiet();
}

/// A topic whose transaction markers are removed as early as possible, and its transactional
/// writer.
async fn eagerly_compacted_topic(node: &Esker, is_tiered: &str) -> (Log, Writer) {
    let client = connect(node).await;
    let own = [("delete.retention.ms", "0"), ("remote.storage.enable", is_tiered)];
    let settings = [&EAGER_COMPACTION[..], &own].concat();
    (Log::create(&client, TOPIC, &settings).await, Writer::start(&client, "writer", 600_000).await)
}

#[tokio::test]
async fn only_a_committed_record_replaces_another_in_the_bucket() {
    only_a_committed_record_replaces_another("true").await;
}

/// The transaction's marker is gone before the upload, which must not take it to be open.
#[tokio::test]
async fn only_a_committed_record_replaces_another_in_a_log_that_is_uploaded_later() {
    only_a_committed_record_replaces_another("false").await;
}

async fn only_a_committed_record_replaces_another(is_tiered: &str) {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let (log, mut writer) = eagerly_compacted_topic(&node, is_tiered).await;
    for (value, commits) in [("first", true), ("second", true), ("undone", false)] {
        writer.write(&node, value).await;
        writer.end(&node, commits).await;
    }
    writer.write(&node, "open").await;
    await_offsets(&node, &[2]).await;
    writer.end(&node, false).await;
    eventually("the aborted records are removed", async || {
        let fetched = log.fetch(3).await.unwrap();
        let mut batches = Batches(&fetched).flatten().peekable();
        batches.peek().is_some() && batches.all(|(header, _)| header.base_offset.0 == 7)
    })
    .await;
    assert_eq!(node.run(&["consume", TOPIC]).await, "second\n");
    log.set("remote.storage.enable", "true").await;
    node.run(&["tier", "flush"]).await;
    assert_eq!(store.replay(&[TOPIC]).await, "second\n");
    node.assert_quiet();
}

#[tokio::test]
async fn an_aborted_transaction_is_removed_with_its_marker() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let (log, mut writer) = eagerly_compacted_topic(&node, "true").await;
    for (value, commits) in [("undone", false), ("kept", true)] {
        writer.write(&node, value).await;
        writer.end(&node, commits).await;
    }
    eventually("the abort marker is removed", async || {
        let first = Header::parse(&log.fetch(0).await.unwrap());
        first.is_ok_and(|header| header.base_offset.0 == 2)
    })
    .await;
    assert_eq!(node.run(&["consume", TOPIC]).await, "kept\n");
    node.assert_quiet();
}

#[tokio::test]
async fn with_both_policies_records_expire_too() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let (client, mut table) = (connect(&node).await, Table::default());
    create_topic(&client, TOPIC, 1, &[&EAGER_COMPACTION[..], &[FOREVER, NO_UNDO]].concat()).await;
    table.write(&client, Compression::None, vec![(1, true), (1, true), (2, true)]).await;
    let error = client.truncate(TOPIC, 0, 1).await.unwrap_err();
    assert_eq!(error.code(), Some(ResponseError::PolicyViolation));

    node.run(&["topic", "alter", TOPIC, "--set", "cleanup.policy=compact,delete"]).await;
    await_offsets(&node, &[1, 2]).await;
    node.run(&["topic", "alter", TOPIC, "--set", "retention.ms=1000"]).await;
    await_offsets(&node, &[]).await;
    store.await_keys(".fragment", 0).await;
    node.assert_quiet();
}

#[tokio::test]
async fn without_a_store_the_log_is_compacted_and_its_disk_space_is_freed() {
    let mut node = Esker::new().flag("--object-store", "none").start().await;
    let (client, mut table) = (connect(&node).await, Table::default());
    let log = Log::create(&client, TOPIC, &EAGER_COMPACTION).await;
    let mut random = fastrand::Rng::with_seed(1);
    for codec in [Compression::Lz4, Compression::None] {
        let rows = (0..5000).map(|_| (random.u32(..50), random.u8(..5) > 0)).collect();
        table.write(&client, codec, rows).await;
        await_offsets(&node, &table.last(true)).await;
    }
    let logs = node.data_directory().join("logs");
    eventually("the replaced records have left the disk", async || {
        let segments =
            files_under(&logs).into_iter().filter(|(name, _)| name.ends_with(".segment"));
        segments.map(|(_, size_bytes)| size_bytes).sum::<u64>() < 20_000
    })
    .await;

    node.kill();
    node.restart().await;
    await_offsets(&node, &table.last(true)).await;
    log.set("delete.retention.ms", "1").await;
    let live = table.last(false);
    await_offsets(&node, &live).await;
    let at = |offset: i64| (offset, LONG_AGO_MS + offset);
    assert_eq!(log.look_up(LONG_AGO_MS + live[3] + 1).await, at(live[4]));
    assert_eq!(log.look_up(LARGEST_TIMESTAMP).await, at(live[live.len() - 1]));
    assert_eq!(log.offset(EARLIEST_LOCAL).await, 0);

    log.set("retention.ms", "-1").await;
    log.set("cleanup.policy", "compact,delete").await;
    client.truncate(TOPIC, 0, live[10]).await.unwrap();
    await_offsets(&node, &live[10..]).await;
    log.set("retention.ms", "1000").await;
    log.await_offset(EARLIEST, 10_000).await;
    let last_value = format!("v{}", live[live.len() - 1]);
    eventually("the expired records have left the disk", async || {
        let mut files =
            files_under(&logs).into_iter().flat_map(|(name, _)| fs::read(logs.join(name)));
        !files.any(|file| file.windows(last_value.len()).any(|part| part == last_value.as_bytes()))
    })
    .await;
    node.assert_quiet();
}

#[tokio::test]
async fn one_pass_compacts_a_log_with_more_keys_than_the_offset_map_holds() {
    const BATCH_RECORDS: u32 = 7000;
    let mut node = Esker::new().flag("--object-store", "none").start().await;
    let log = Log::create(&connect(&node).await, TOPIC, &[FOREVER, ("fragment.ms", "100")]).await;
    // The last batch replaces the first.
    for number in (0..130).chain([0]) {
        let mut builder = Builder::new();
        for key in number * BATCH_RECORDS..(number + 1) * BATCH_RECORDS {
            builder.push(LONG_AGO_MS, Some(&key.to_be_bytes()), Some(b""), &[]);
        }
        log.produce(builder.finish()).await.unwrap();
    }
    log.set("cleanup.policy", "compact").await;
    eventually("the first batch is compacted away", async || {
        Header::parse(&log.fetch(0).await.unwrap()).unwrap().base_offset.0
            == i64::from(BATCH_RECORDS)
    })
    .await;
    node.assert_quiet();
}

#[tokio::test]
async fn a_tombstone_stays_while_the_bucket_has_the_value_that_it_deletes() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let (client, mut table) = (connect(&node).await, Table::default());
    let settings = [&EAGER_COMPACTION[..], &[("delete.retention.ms", "0")]].concat();
    let log = Log::create(&client, TOPIC, &settings).await;
    table.write(&client, Compression::None, vec![(1, true), (2, true)]).await;
    node.run(&["tier", "flush"]).await;

    log.set("remote.storage.enable", "false").await;
    for expected in [[0, 1, 2, 4], [0, 1, 2, 6]] {
        let tombstone = (table.0.len() == 2).then_some((1, false));
        let rows = tombstone.into_iter().chain([(3, true), (3, true)]).collect();
        table.write(&client, Compression::None, rows).await;
        await_offsets(&node, &expected).await;
    }
    log.set("remote.storage.enable", "true").await;
    await_offsets(&node, &[1, 6]).await;
    node.assert_quiet();
}

#[tokio::test]
async fn no_empty_batch_reaches_a_consumer_that_has_records_to_read() {
    const DAY_MS: i64 = 24 * 3600 * 1000;
    let mut node = Esker::new().start().await;
    let log = Log::create(&connect(&node).await, TOPIC, &[FOREVER]).await;
    let today_ms = jiff::Timestamp::now().as_millisecond();
    for days_ago in (0..5).rev() {
        let mut builder = Builder::new();
        (0..10).for_each(|key| {
            builder.push(today_ms - days_ago * DAY_MS, Some(&[key]), Some(b"v"), &[])
        });
        log.produce(builder.finish()).await.unwrap();
        node.run(&["tier", "flush"]).await;
    }
    // Fragments that are a day apart are not merged, so four of them are left without a record.
    log.set("retention.ms", &(7 * DAY_MS).to_string()).await;
    log.set("cleanup.policy", "compact,delete").await;
    // Until the pass has ended, the disk serves what it has of the old records.
    log.await_offset(EARLIEST_LOCAL, 50).await;
    for offset in [0, 15, 39] {
        let fetched = log.fetch(offset).await.unwrap();
        let batches =
            Batches(&fetched).flatten().map(|(it, _)| (it.base_offset.0, it.record_count));
        assert_eq!(Vec::from_iter(batches), [(40, 10)], "from offset {offset}");
    }
    node.assert_quiet();
}

#[tokio::test]
async fn a_log_that_is_always_written_is_compacted_after_the_least_lag() {
    let mut node = Esker::new().flag("--object-store", "none").start().await;
    let settings = [&EAGER_COMPACTION[..], &[("min.compaction.lag.ms", "1000")]].concat();
    let log = Log::create(&connect(&node).await, TOPIC, &settings).await;
    let began = Instant::now();
    eventually("the first record is compacted away", async || {
        let mut builder = Builder::new();
        builder.push(jiff::Timestamp::now().as_millisecond(), Some(b"k"), Some(b"v"), &[]);
        log.produce(builder.finish()).await.unwrap();
        Header::parse(&log.fetch(0).await.unwrap()).unwrap().base_offset.0 > 0
    })
    .await;
    assert!(began.elapsed() >= Duration::from_secs(1));
    node.assert_quiet();
}

#[tokio::test]
async fn a_tombstones_time_begins_when_the_bucket_has_lost_the_value() {
    let mut node = Esker::new().start().await;
    let (client, mut table) = (connect(&node).await, Table::default());
    let settings =
        [FOREVER, NO_UNDO, ("cleanup.policy", "compact,delete"), ("delete.retention.ms", "2000")];
    let log = Log::create(&client, TOPIC, &[&EAGER_COMPACTION[1..], &settings].concat()).await;
    table.write(&client, Compression::None, vec![(1, true)]).await;
    node.run(&["tier", "flush"]).await;
    log.set("remote.storage.enable", "false").await;
    table.write(&client, Compression::None, vec![(1, false), (2, true), (2, true)]).await;
    await_offsets(&node, &[0, 1, 3]).await;
    sleep(Duration::from_secs(2)).await;

    let began = Instant::now();
    client.truncate(TOPIC, 0, 1).await.unwrap();
    await_offsets(&node, &[3]).await;
    assert!(began.elapsed() >= Duration::from_secs(2));
    node.assert_quiet();
}

#[tokio::test]
async fn a_lost_fragment_is_written_again_from_its_copy() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let (client, mut table) = (connect(&node).await, Table::default());
    create_topic(&client, TOPIC, 1, &[&EAGER_COMPACTION[..], &[NO_UNDO]].concat()).await;
    table.write(&client, Compression::None, vec![(1, true), (1, true), (2, true)]).await;
    await_offsets(&node, &[1, 2]).await;
    store.await_keys(".fragment", 1).await;
    store.delete(&store.fragments().await[0]).await;

    table.write(&client, Compression::None, vec![(2, true)]).await;
    await_offsets(&node, &[1, 3]).await;
    node.run(&["tier", "flush"]).await;
    assert_eq!(offsets_in(&store.replay(&[TOPIC, "--json"]).await), [1, 3]);
    node.assert_no_crash();
}
