//! What `write.caching` leaves unsynced: within `flush.messages` and `flush.ms`, and across a kill.

use std::fs;
use std::path::Path;
use std::time::Duration;

use esker_client::Client;
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Esker, WAIT_LIMIT, eventually, files_under, largest_file};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, batch};
use crate::shim::Shim;

/// A node whose segment syncs are blocked, and a topic with `write.caching` and this limit.
async fn start(limit: (&str, &str)) -> (Shim, Esker, Log) {
    let shim = Shim::build().await;
    let node = shim.preload(Esker::new()).start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let settings = [FOREVER, ("write.caching", "true"), ("remote.storage.enable", "false"), limit];
    let log = Log::create(&client, "events", &settings).await;
    shim.spare_small_segments();
    shim.hold_segment_syncs();
    (shim, node, log)
}

/// Too large for the journal, so that it is synced in its segment.
fn record() -> Vec<Entry> {
    vec![Entry::random(&mut Rng::with_seed(1), LONG_AGO_MS, 300_000)]
}

#[tokio::test]
async fn the_record_that_reaches_flush_messages_waits_for_a_sync() {
    let (shim, mut node, mut log) = start(("flush.messages", "3")).await;
    for _ in 0..2 {
        log.append(Compression::None, record()).await;
    }
    let mut third = Box::pin(log.produce(batch(Builder::new(), &record())));
    assert!(timeout(Duration::from_secs(1), &mut third).await.is_err(), "acknowledged unsynced");
    eventually("the sync has begun", async || shim.is_holding_a_sync()).await;
    shim.release_segment_syncs();
    assert_eq!(third.await, Ok(2));

    shim.hold_segment_syncs();
    assert_eq!(log.produce(batch(Builder::new(), &record())).await, Ok(3));
    node.assert_no_crash();
}

#[tokio::test]
async fn a_record_is_synced_after_flush_ms() {
    let (shim, mut node, mut log) = start(("flush.ms", "200")).await;
    log.append(Compression::None, record()).await;
    // Without the limit, the first sync would be that of a checkpoint, a minute later.
    let has_begun = eventually("the sync has begun", async || shim.is_holding_a_sync());
    timeout(Duration::from_secs(30), has_begun).await.unwrap();
    node.assert_no_crash();
}

#[tokio::test]
async fn a_killed_node_serves_its_cached_records_before_they_are_synced() {
    let (_shim, mut node, mut log) = start(("flush.ms", &i64::MAX.to_string())).await;
    for _ in 0..2 {
        log.append(Compression::None, record()).await;
        node.kill();
        node.restart().await;
        log.assert_holds_from(0).await;
    }
    log.append(Compression::None, record()).await;
    node.assert_no_crash();
}

/// How much of a file the node has touched through its mappings, as a scan does.
fn touched_kib(node: &mut Esker, file: &Path) -> u64 {
    let name = file.file_name().unwrap().to_str().unwrap();
    let mappings = fs::read_to_string(format!("/proc/{}/smaps", node.process().id())).unwrap();
    let resident_kib = |after_name: &str| {
        let (_, size) = after_name.split_once("\nRss:").unwrap();
        size.split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    mappings.split(name).skip(1).map(resident_kib).sum()
}

#[tokio::test]
async fn a_killed_node_reads_little_of_its_cached_records_before_it_serves() {
    let (_shim, mut node, mut log) = start(("flush.ms", &i64::MAX.to_string())).await;
    for _ in 0..40 {
        log.append(Compression::None, record()).await;
    }
    let segment = largest_file(&node.data_directory(), "segment");
    let modified = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
    for _ in 0..2 {
        let checkpoint = segment.with_file_name("cached-checkpoint");
        let is_recent = async || modified(&checkpoint) >= modified(&segment);
        eventually("a cached checkpoint follows the last record", is_recent).await;
        node.kill();
        node.restart().await;
        log.append(Compression::None, record()).await;
        let at_start_kib = touched_kib(&mut node, &segment);
        log.assert_holds_from(0).await;
        let all_kib = touched_kib(&mut node, &segment);
        assert!(at_start_kib < all_kib / 2, "the start touched {at_start_kib} of {all_kib} KiB");
    }
    node.assert_no_crash();
}

#[tokio::test]
async fn a_killed_node_syncs_its_cached_records_first_if_they_have_a_limit() {
    let (shim, mut node, mut log) = start(("flush.messages", "3")).await;
    log.append(Compression::None, record()).await;
    node.kill();
    node.spawn();
    eventually("the sync has begun", async || shim.is_holding_a_sync()).await;
    let mut next = Box::pin(log.produce(batch(Builder::new(), &record())));
    assert!(timeout(Duration::from_secs(1), &mut next).await.is_err(), "acknowledged unsynced");
    shim.release_segment_syncs();
    assert_eq!(next.await, Ok(1));
}

#[tokio::test]
async fn a_manifest_edit_is_synced_before_it_is_published_and_holds_up_no_cached_append() {
    let (shim, mut node, mut log) = start(("fragment.ms", "100")).await;
    shim.release_segment_syncs();
    log.set("remote.storage.enable", "true").await;
    log.append(Compression::None, record()).await;
    log.client.tier_flush(Some("events")).await.complete().unwrap();

    shim.hold_segment_syncs();
    log.append(Compression::None, record()).await;
    eventually("the edit's sync has begun", async || shim.is_holding_a_sync()).await;
    let roots = || {
        let objects = files_under(&node.data_directory().join("objects")).into_iter();
        Vec::from_iter(objects.map(|(name, _)| name).filter(|name| name.contains("/roots/")))
    };
    let published = roots();
    assert_eq!(published.len(), 1);
    let appended = timeout(Duration::from_secs(20), log.append(Compression::None, record())).await;
    appended.expect("an append waits for the edit's sync");
    sleep(Duration::from_secs(1)).await;
    assert_eq!(roots(), published);

    shim.release_segment_syncs();
    log.client.tier_flush(Some("events")).await.complete().unwrap();
    assert_ne!(roots(), published);
    node.assert_no_crash();
}
