//! Which records retention deletes and when, and whether its preview agrees.

use std::time::{Duration, Instant};

use esker_client::Client;
use esker_segment::batch::Compression;
use esker_tests::{Esker, WAIT_LIMIT, eventually, http};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::log::{EARLIEST, EARLIEST_LOCAL, Entry, FOREVER, Log};

const DAY_MS: i64 = 86_400_000;
const UNTIERED: (&str, &str) = ("remote.storage.enable", "false");

async fn start() -> (Esker, Client) {
    let node = Esker::new().start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    (node, client)
}

fn now_ms() -> i64 {
    Timestamp::now().as_millisecond()
}

async fn append(log: &mut Log, timestamps_ms: &[i64], size_bytes: usize) {
    let entry = |&timestamp_ms: &i64| Entry { timestamp_ms, value: vec![b'x'; size_bytes] };
    log.append(Compression::None, timestamps_ms.iter().map(entry).collect()).await;
}

async fn await_start(log: &Log, offset: i64) {
    let what = format!("{} starts at {offset}", log.topic);
    eventually(&what, async || log.offset(EARLIEST).await >= offset).await;
    assert_eq!(log.offset(EARLIEST).await, offset, "retention deleted too much of {}", log.topic);
}

async fn post_limits(node: &Esker, topic: &str, body: Value) -> Value {
    let (address, path) = (node.http_address(), format!("/v1/topics/{topic}/retention"));
    let headers = [("Host", address.as_str()), ("Content-Type", "application/json")];
    let answer = http::send(&address, "POST", &path, &headers, body.to_string().as_bytes()).await;
    let answer = answer.unwrap();
    assert_eq!(answer.status, 200, "{answer:?}");
    answer.json()
}

#[tokio::test]
async fn retention_of_a_record_without_a_timestamp_counts_from_its_append() {
    const RETENTION: Duration = Duration::from_secs(4);
    let (mut node, client) = start().await;
    let limit = ("retention.ms", "4000");
    let assert_retained =
        async |topic: &str, settings: &[(&str, &str)], precedes_old_record: bool| {
            let mut log = Log::create(&client, topic, settings).await;
            // The topic is idle for longer than its retention.
            tokio::time::sleep(RETENTION + Duration::from_millis(500)).await;
            let sent = Instant::now();
            append(&mut log, &[-1], 10).await;
            if precedes_old_record {
                append(&mut log, &[now_ms() - DAY_MS], 10).await;
            }
            await_start(&log, log.end()).await;
            assert!(
                sent.elapsed() >= RETENTION,
                "{topic} kept the record for only {:?}",
                sent.elapsed()
            );
        };
    let (tiered, untiered, uploaded_quickly) =
        ([limit], [limit, UNTIERED], [limit, ("fragment.ms", "100")]);
    tokio::join!(
        assert_retained("tiered", &tiered, false),
        assert_retained("untiered", &untiered, false),
        assert_retained("mixed", &untiered, true),
        assert_retained("mixed-and-uploaded", &uploaded_quickly, true),
    );
    node.assert_quiet();
}

#[tokio::test]
async fn a_timestamp_in_the_future_blocks_neither_retention_nor_eviction() {
    let (mut node, client) = start().await;
    let allow_future_timestamps = ("message.timestamp.after.max.ms", "9223372036854775807");
    let mut expiring =
        Log::create(&client, "a", &[allow_future_timestamps, ("retention.ms", "1000")]).await;
    let local =
        [allow_future_timestamps, FOREVER, ("local.retention.ms", "1000"), ("fragment.ms", "100")];
    let mut evicted = Log::create(&client, "b", &local).await;
    for log in [&mut expiring, &mut evicted] {
        append(log, &[now_ms() + 365 * DAY_MS], 10).await;
    }
    await_start(&expiring, 1).await;
    eventually("the record is evicted", async || evicted.offset(EARLIEST_LOCAL).await == 1).await;
    assert_eq!(evicted.offset(EARLIEST).await, 0);
    node.assert_quiet();
}

#[tokio::test]
async fn a_size_limit_removes_exactly_what_its_preview_said() {
    let (mut node, client) = start().await;
    let mut log = Log::create(&client, "t", &[("fragment.bytes", "1048576")]).await;
    for (batches, size_bytes) in [(200, 200), (50, 2000)] {
        for _ in 0..batches {
            append(&mut log, &[now_ms(); 100], size_bytes).await;
        }
    }
    node.run(&["tier", "flush", "t"]).await;
    client.commit("slow", "t", &[(0, 15_000)].into()).await.unwrap();
    client.commit("fast", "t", &[(0, 24_000)].into()).await.unwrap();

    let preview = post_limits(&node, "t", json!({"bytes": 8 << 20, "dry_run": true})).await;
    assert_eq!(log.offset(EARLIEST).await, 0);
    assert_eq!(post_limits(&node, "t", json!({"bytes": 8 << 20})).await, preview);
    let records = preview["partitions"][0]["records"].as_i64().unwrap();
    await_start(&log, records).await;
    assert!((20_000..21_000).contains(&records), "{preview}");
    assert_eq!(preview["unread_by"], json!(["slow"]));

    node.run(&["tier", "flush", "t"]).await;
    let again = post_limits(&node, "t", json!({"dry_run": true})).await;
    assert_eq!(
        again["partitions"][0],
        json!({"partition": 0, "log_start": records, "records": 0, "bytes": 0})
    );
    node.assert_quiet();
}

#[tokio::test]
async fn a_preview_counts_the_fragments_that_are_about_to_be_uploaded() {
    let (mut node, client) = start().await;
    // A batch has 20,241 bytes. Fragments end with the batch that reaches their size.
    for (fragment_bytes, records) in [("65536", 800), ("101205", 800), ("101206", 720)] {
        let topic = &format!("t{fragment_bytes}");
        let mut log = Log::create(&client, topic, &[]).await;
        for _ in 0..50 {
            append(&mut log, &[now_ms(); 20], 1000).await;
        }
        let changes = [("retention.bytes", "200000"), ("fragment.bytes", fragment_bytes)];
        let changes = changes.map(|(name, value)| (name.to_owned(), Some(value.to_owned())));
        let preview = client.preview_retention(topic, &changes).await.unwrap().partitions.remove(0);
        assert_eq!(preview.records, records, "{topic}");
        client.alter_settings(topic, &changes).await.unwrap();
        node.run(&["tier", "flush", topic]).await;
        await_start(&log, preview.log_start).await;
    }
    node.assert_quiet();
}

#[tokio::test]
async fn a_truncated_batch_keeps_the_age_of_its_newest_record() {
    let (mut node, client) = start().await;
    let mut log = Log::create(&client, "t", &[FOREVER, UNTIERED]).await;
    append(&mut log, &[now_ms(), now_ms() - 2 * DAY_MS], 10).await;
    append(&mut log, &[now_ms()], 10).await;
    assert_eq!(client.truncate("t", 0, 1).await, Ok(1));
    let answer = post_limits(&node, "t", json!({"ms": DAY_MS, "dry_run": true})).await;
    assert_eq!(answer["partitions"][0]["log_start"], 1);
    node.assert_quiet();
}

#[tokio::test]
async fn a_shorter_retention_moves_the_log_start_into_a_segment_or_fragment() {
    let (mut node, client) = start().await;
    for topic in ["segment", "fragment"] {
        let storage_setting =
            if topic == "segment" { UNTIERED } else { ("local.retention.ms", "1") };
        let mut log = Log::create(&client, topic, &[FOREVER, storage_setting]).await;
        // Each batch spans a day, from 9.5 days ago until half a day ago.
        for days in (1..10).rev() {
            let middle_ms = now_ms() - days * DAY_MS;
            append(&mut log, &[middle_ms - DAY_MS / 2, middle_ms + DAY_MS / 2], 200_000).await;
        }
        if topic == "fragment" {
            node.run(&["tier", "flush", topic]).await;
            eventually("the records are evicted", async || log.offset(EARLIEST_LOCAL).await == 18)
                .await;
        }
        for (days, start) in [(3, 12), (2, 14)] {
            let answer = post_limits(&node, topic, json!({"ms": days * DAY_MS})).await;
            assert_eq!(answer["partitions"][0]["log_start"], start, "{topic}");
            await_start(&log, start).await;
        }
    }
    node.assert_quiet();
}
