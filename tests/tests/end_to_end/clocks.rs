//! No data is deleted because one node's clock is wrong by a year.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Duration;

use esker_client::{Client, OffsetQuery, Offsets};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Minio, Process, WAIT_LIMIT, assert_has, eventually, http};
use jiff::Timestamp;
use tempfile::TempDir;

use crate::log::{Entry, LONG_AGO_MS, batch, create_topic};

const YEAR_SECONDS: i64 = 365 * 24 * 3600;
/// Enough partitions for each of three nodes to lead one.
const PARTITIONS: [i32; 3] = [0, 1, 2];

/// The time of day of the processes that preload `clock_shim.c`.
struct ShiftedClock {
    directory: TempDir,
    shift: File,
}

impl ShiftedClock {
    async fn build() -> ShiftedClock {
        let directory = TempDir::new().unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-x", "c", "-", "-o"]);
        compiler.arg(directory.path().join("shim.so"));
        Process::run(&mut compiler, include_str!("clock_shim.c")).await;
        let shift = File::create(directory.path().join("shift")).unwrap();
        let clock = ShiftedClock { directory, shift };
        clock.shift(0);
        clock
    }

    fn preload(&self, node: Esker) -> Esker {
        let path = |name| self.directory.path().join(name).display().to_string();
        node.variable("LD_PRELOAD", &path("shim.so")).variable("CLOCK_SHIFT_FILE", &path("shift"))
    }

    fn shift(&self, seconds: i64) {
        self.shift.write_all_at(&seconds.to_ne_bytes(), 0).unwrap();
    }
}

async fn connect(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

/// Adds one record to each partition.
async fn append(client: &Client, topic: &str, timestamp_ms: i64) {
    let batch = batch(Builder::new(), &[Entry { timestamp_ms, value: b"kept".to_vec() }]);
    for partition in PARTITIONS {
        let attempt = || async {
            let leader = client.leader(topic, partition).await?;
            leader.produce(topic, partition, -1, batch.clone()).await?.await
        };
        client.retry(attempt).await.unwrap();
    }
}

async fn offsets(client: &Client, topic: &str, query: OffsetQuery) -> Offsets {
    client.offsets(topic, &PARTITIONS, query).await.unwrap()
}

/// Creates the topics `kept` and `expired`. `kept` gets records and a group's committed offsets,
/// which expire in a week.
async fn create_topics_and_data(client: &Client) {
    create_topic(client, "kept", 3, &[]).await;
    create_topic(client, "expired", 3, &[]).await;
    append(client, "kept", Timestamp::now().as_millisecond()).await;
    client.commit("readers", "kept", &[(0, 1)].into()).await.unwrap();
}

/// Checks that `topic` has lost no records, after every leader has deleted records that really have
/// expired.
async fn assert_nothing_deleted(client: &Client, topic: &str) {
    // Changing a setting makes the leaders apply retention immediately.
    let age_ms = 7 * 86_400_000 + fastrand::u32(..1_000_000);
    let change = ("retention.ms".to_owned(), Some(age_ms.to_string()));
    client.alter_settings(topic, &[change]).await.unwrap();
    for _ in 0..2 {
        append(client, "expired", LONG_AGO_MS).await;
        let ends = offsets(client, "expired", OffsetQuery::Latest).await;
        eventually("old records have expired", async || {
            offsets(client, "expired", OffsetQuery::Earliest).await == ends
        })
        .await;
    }
    let starts = offsets(client, topic, OffsetQuery::Earliest).await;
    assert_eq!(starts, PARTITIONS.map(|partition| (partition, 0)).into(), "records were deleted");
    assert_eq!(client.committed("readers").await.unwrap()["kept"], [(0, 1)].into());
}

async fn await_skew(node: &Esker, seconds: i64) {
    eventually("the node has noticed its clock's error", async || {
        let page = http::get(&node.http_address(), "/metrics").await.unwrap().body;
        let skew = page.lines().find_map(|line| line.strip_prefix("esker_clock_skew_seconds "));
        (skew.expect("the metric").parse::<f64>().unwrap() - seconds as f64).abs() < 600.0
    })
    .await;
}

/// What `doctor` prints, whether or not other checks fail.
async fn doctor(node: &Esker) -> String {
    let mut doctor =
        Process::spawn(&mut node.command(&["doctor", "--bootstrap", &node.bootstrap()]));
    doctor.wait().await;
    doctor.stdout()
}

#[tokio::test]
async fn a_single_node_ignores_a_clock_jump_even_after_a_restart() {
    let clock = ShiftedClock::build().await;
    let mut node = clock.preload(Esker::new()).start().await;
    let client = connect(&node).await;
    create_topics_and_data(&client).await;
    node.run(&["tier", "flush", "kept"]).await;

    clock.shift(YEAR_SECONDS);
    assert_nothing_deleted(&client, "kept").await;
    await_skew(&node, YEAR_SECONDS).await;
    assert_has(&doctor(&node).await, "ahead of the time that it has counted itself, so its expiry");

    node.kill();
    node.restart().await;
    assert_nothing_deleted(&connect(&node).await, "kept").await;
    await_skew(&node, YEAR_SECONDS).await;

    // Records that the node timestamps while its clock is behind must not look a year old once the
    // clock is corrected.
    node.kill();
    clock.shift(-YEAR_SECONDS);
    node.restart().await;
    let client = connect(&node).await;
    create_topic(&client, "stamped", 3, &[("message.timestamp.type", "LogAppendTime")]).await;
    append(&client, "stamped", LONG_AGO_MS).await;
    clock.shift(0);
    await_skew(&node, 0).await;
    assert_nothing_deleted(&client, "stamped").await;
    assert_has(&doctor(&node).await, "none is off by more than a minute");
}

/// Waits until the removals have their times. Until then, their undo periods' ends move with the
/// clock.
async fn await_fixed_undo_periods(client: &Client, truncated: &str) {
    let mut previous = Vec::new();
    eventually("the undo periods have begun", async || {
        let deleted = client.deleted_topics().await.unwrap();
        let rows = client.tier_status(Some(truncated)).await.complete().unwrap().rows;
        let mut ends = Vec::from_iter(deleted.iter().map(|it| it.until_ms));
        ends.extend(rows.values().filter_map(|row| row.recoverable).map(|it| it.until_ms));
        let is_fixed = ends.len() == 2 && ends == previous;
        previous = ends;
        is_fixed
    })
    .await;
}

#[tokio::test]
async fn a_clock_jump_does_not_shorten_the_undo_period() {
    // In the second case, the removals happen while the clock is behind.
    for (before, after) in [(0, YEAR_SECONDS), (-YEAR_SECONDS, 0)] {
        let clock = ShiftedClock::build().await;
        let node = clock.preload(Esker::new()).start().await;
        let client = connect(&node).await;
        create_topics_and_data(&client).await;
        create_topic(&client, "deleted", 3, &[]).await;
        append(&client, "deleted", Timestamp::now().as_millisecond()).await;
        node.run(&["tier", "flush"]).await;

        clock.shift(before);
        await_skew(&node, before).await;
        client.delete_topic("deleted").await.unwrap();
        assert_eq!(client.truncate("kept", 0, 1).await, Ok(1));
        await_fixed_undo_periods(&client, "kept").await;

        clock.shift(after);
        await_skew(&node, after).await;
        // A change of settings makes the leader look at its removals now. Deleted topics are looked
        // at every second, and a look that ends nothing leaves no trace to wait for.
        let change = ("retention.ms".to_owned(), Some("-1".to_owned()));
        client.alter_settings("kept", &[change]).await.unwrap();
        tokio::time::sleep(Duration::from_secs(3)).await;
        for topic in ["deleted", "kept"] {
            node.run(&["topic", "recover", topic]).await;
            assert_eq!(node.run(&["consume", topic]).await, "kept\n".repeat(3), "{topic}");
        }
    }
}

#[tokio::test]
async fn a_single_node_expires_by_a_clock_that_has_jumped_once_its_operator_trusts_it() {
    let clock = ShiftedClock::build().await;
    let mut node = clock.preload(Esker::new()).start().await;
    create_topics_and_data(&connect(&node).await).await;
    clock.shift(YEAR_SECONDS);
    await_skew(&node, YEAR_SECONDS).await;
    assert_has(&doctor(&node).await, "`trust-clock`");

    node.kill();
    let trust_file = node.data_directory().join("trust-clock");
    std::fs::write(&trust_file, "").unwrap();
    node.restart().await;
    await_skew(&node, 0).await;
    assert!(!trust_file.exists(), "`trust-clock` would vouch for a later jump too");
    let client = connect(&node).await;
    eventually("the records have expired", async || {
        offsets(&client, "kept", OffsetQuery::Earliest).await.values().all(|start| *start == 1)
    })
    .await;
}

#[tokio::test]
async fn a_node_that_is_restored_with_a_wrong_clock_deletes_nothing() {
    let (clock, objects) = (ShiftedClock::build().await, TempDir::new().unwrap());
    let store = format!("file://{}", objects.path().display());
    let mut node = clock.preload(Esker::new().flag("--object-store", &store)).start().await;
    create_topics_and_data(&connect(&node).await).await;
    node.run(&["tier", "flush"]).await;
    node.kill();
    node.wipe();

    clock.shift(YEAR_SECONDS);
    let directory = node.data_directory().display().to_string();
    let restore = ["restore", "--take-over", "--object-store", &store, "--data-dir", &directory];
    Process::run(&mut node.command(&restore), "").await;
    node.restart().await;
    assert_nothing_deleted(&connect(&node).await, "kept").await;
    await_skew(&node, YEAR_SECONDS).await;
}

#[tokio::test]
async fn a_single_node_compares_its_clock_with_the_object_stores_clock() {
    let (clock, minio) = tokio::join!(ShiftedClock::build(), Minio::start());
    let mut node = clock.preload(Esker::new().on(&minio)).start().await;
    create_topics_and_data(&connect(&node).await).await;

    // Empty the clock files, so that the node has no saved time to count from.
    node.kill();
    for name in ["clock.0", "clock.1"] {
        std::fs::write(node.data_directory().join(name), "").unwrap();
    }
    // The store accepts signatures that are up to 15 minutes off.
    clock.shift(14 * 60);
    node.restart().await;
    let client = connect(&node).await;
    create_topic(&client, "brief", 3, &[("retention.ms", "600000")]).await;
    append(&client, "brief", Timestamp::now().as_millisecond()).await;
    assert_nothing_deleted(&client, "kept").await;
    assert_eq!(offsets(&client, "brief", OffsetQuery::Earliest).await[&0], 0);

    clock.shift(YEAR_SECONDS);
    await_skew(&node, YEAR_SECONDS).await;
    assert_nothing_deleted(&client, "kept").await;
    assert_has(&doctor(&node).await, "ahead of the only other clock that it hears");
}

#[tokio::test]
async fn the_majority_outvotes_a_clock_that_is_ahead_or_behind() {
    let (clock, bucket) = (ShiftedClock::build().await, TempDir::new().unwrap());
    let store = format!("file://{}", bucket.path().display());
    let is_first = std::cell::Cell::new(true);
    let mut nodes = Esker::start_cluster(3, |node| {
        let node = node.flag("--object-store", &store);
        if is_first.replace(false) { clock.preload(node) } else { node }
    })
    .await;
    let client = connect(&nodes[1]).await;
    create_topics_and_data(&client).await;
    create_topic(&client, "stamped", 3, &[("message.timestamp.type", "LogAppendTime")]).await;
    let await_node_1_leads = async |topic: &str| {
        eventually("node 1 leads a partition", async || {
            client.topic(topic).await.unwrap().partitions.iter().any(|it| it.leader == Some(1))
        })
        .await;
    };

    await_node_1_leads("kept").await;
    clock.shift(YEAR_SECONDS);
    assert_nothing_deleted(&client, "kept").await;
    await_skew(&nodes[0], YEAR_SECONDS).await;
    let report = doctor(&nodes[1]).await;
    assert_has(&report, "node 1 has a clock that is 11months");
    assert_has(&report, "ahead of the others");
    assert!(!report.contains("node 2 has a clock"), "{report}");

    nodes[0].kill();
    clock.shift(-YEAR_SECONDS);
    nodes[0].restart().await;
    await_node_1_leads("stamped").await;
    append(&client, "stamped", LONG_AGO_MS).await;
    await_skew(&nodes[0], -YEAR_SECONDS).await;
    clock.shift(0);
    await_skew(&nodes[0], 0).await;
    assert_nothing_deleted(&client, "stamped").await;
    assert_has(&nodes[0].log(), "this machine's clock is");
}
