//! A lone node starts from an older copy of its disk, or finds that the bucket has lost a root.

use std::fs;
use std::time::Duration;

use esker_client::Offsets;
use esker_tests::{Esker, Process, Snapshot, StoreFault, eventually};

use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

/// A running node with 32 published records, and a snapshot of its disk from then.
async fn node_with_snapshot(store: &Store) -> (Esker, Log, Snapshot) {
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(32).await;
    node.process().pause();
    let snapshot = Snapshot::take(&node.data_directory());
    node.process().resume();
    (node, log, snapshot)
}

/// Starts the node twice. Each time it must exit before it is ready, with `error_part` in its
/// error, and leave the bucket's history unchanged.
async fn assert_refuses_to_start(store: &Store, node: &mut Esker, error_part: &str) {
    let published = store.keys("/topics/").await;
    for _ in 0..2 {
        node.spawn();
        let process = node.process();
        eventually("the node is ready or refuses", async || {
            !process.stdout().is_empty() || process.stderr().contains("esker restore")
        })
        .await;
        assert_eq!(process.stdout(), "", "a node that is behind its bucket is ready");
        assert_fails_saying(process, error_part).await;
    }
    assert_eq!(store.keys("/topics/").await, published);
}

#[tokio::test]
async fn a_node_that_lacks_published_records_refuses_to_run() {
    let store = Store::start().await;
    let (mut node, mut log, snapshot) = node_with_snapshot(&store).await;
    log.publish(32).await;
    node.kill();
    snapshot.put_back_in_place();
    assert_refuses_to_start(&store, &mut node, "partition 0 of \"events\"").await;

    let restored = store.node();
    assert_eq!(store.restore(&restored).await, [("events".to_owned(), 0, 0, 64)]);
    let restored = restored.start().await;
    log.through(&connect(&restored).await).assert_holds_from(0).await;
}

#[tokio::test]
async fn a_node_that_lacks_published_records_refuses_to_run_though_only_fragments_are_left() {
    let store = Store::start().await;
    let (mut node, mut log, snapshot) = node_with_snapshot(&store).await;
    log.publish(32).await;
    node.kill();
    snapshot.put_back_in_place();
    for key in [store.keys("/state/").await, store.keys("/roots/").await].concat() {
        store.delete(&key).await;
    }
    assert_refuses_to_start(&store, &mut node, "\"events\" up to offset 64").await;
}

#[tokio::test]
async fn a_node_that_lacks_the_records_of_a_tail_object_refuses_to_run() {
    let store = Store::start().await;
    let (mut node, mut log, snapshot) = node_with_snapshot(&store).await;
    log.write(32).await;
    log.await_tail(&store).await;
    node.kill();
    snapshot.put_back_in_place();
    assert_refuses_to_start(&store, &mut node, "\"events\" up to offset 64").await;
}

#[tokio::test]
async fn a_node_that_lacks_a_published_topic_refuses_to_run() {
    let store = Store::start().await;
    let (mut node, log, snapshot) = node_with_snapshot(&store).await;
    Log::create(&log.client, "later", &[]).await.publish(32).await;
    node.kill();
    snapshot.put_back_as_copy();
    let catalogs = store.keys("/state/catalog/").await;
    assert_refuses_to_start(&store, &mut node, "the catalog").await;
    assert_eq!(store.keys("/state/catalog/").await, catalogs);

    for key in store.keys("/state/").await {
        store.delete(&key).await;
    }
    assert_refuses_to_start(&store, &mut node, "a topic that this node does not know").await;
    assert_eq!(store.keys("/state/catalog/").await, [""; 0]);
}

#[tokio::test]
async fn a_catalog_that_was_rolled_back_and_then_changed_is_never_published() {
    let store = Store::start().await;
    let (mut node, log, snapshot) = node_with_snapshot(&store).await;
    node.run(&["topic", "alter", "events", "--retention", "forever"]).await;
    log.flush().await;
    node.kill();
    snapshot.put_back_in_place();
    let published = [store.keys("/topics/").await, store.keys("/state/catalog/").await];

    // This looks like a crash, so the node serves, and its catalog overtakes the published version.
    store.proxy.set(StoreFault::Down);
    node.restart().await;
    for retention_ms in ["3000", "2000", "1000", "1"] {
        let change = ("retention.ms".to_owned(), Some(retention_ms.to_owned()));
        connect(&node).await.alter_settings("events", &[change]).await.unwrap();
    }
    store.proxy.set(StoreFault::None);
    assert_fails_saying(node.process(), "changes to the catalog").await;
    node.spawn();
    assert_fails_saying(node.process(), "changes to the catalog").await;
    assert_eq!([store.keys("/topics/").await, store.keys("/state/catalog/").await], published);
}

#[tokio::test]
async fn a_node_that_lacks_published_group_offsets_refuses_to_run() {
    let store = Store::start().await;
    let (mut node, log, snapshot) = node_with_snapshot(&store).await;
    log.client.commit("readers", "events", &Offsets::from([(0, 7)])).await.unwrap();
    log.flush().await;
    node.kill();
    snapshot.put_back_as_copy();
    let documents = store.keys("/state/groups-").await;
    assert_refuses_to_start(&store, &mut node, "the groups in").await;
    assert_eq!(store.keys("/state/groups-").await, documents);
}

#[tokio::test]
async fn a_copied_disk_takes_no_writes_until_the_store_is_back() {
    let store = Store::start().await;
    let (mut node, mut log, snapshot) = node_with_snapshot(&store).await;
    let mut rolled_back_log = log.through(&log.client);
    log.publish(32).await;
    node.kill();
    snapshot.put_back_as_copy();
    let published = store.keys("/topics/").await;

    store.proxy.set(StoreFault::Down);
    node.spawn();
    let process = node.process();
    eventually("the node is ready or waits", async || {
        !process.stdout().is_empty() || process.stderr().contains("trust-disk")
    })
    .await;
    rolled_back_log.client = connect(&node).await.with_retry_timeout(Duration::from_secs(2));
    assert!(rolled_back_log.try_write(1).await.is_err(), "a published offset was used again");

    store.proxy.set(StoreFault::None);
    assert_fails_saying(node.process(), "`esker restore`").await;
    assert_eq!(store.keys("/topics/").await, published);
}

#[tokio::test]
async fn a_copied_disk_that_its_operator_trusts_serves_without_the_store() {
    let store = Store::start().await;
    let (mut node, mut log, snapshot) = node_with_snapshot(&store).await;
    node.kill();
    snapshot.put_back_as_copy();
    store.proxy.set(StoreFault::Down);
    let trust_file = node.data_directory().join("trust-disk");
    fs::write(&trust_file, "").unwrap();
    node.restart().await;
    log.write(32).await;
    assert!(!trust_file.exists(), "`trust-disk` would apply to a later start too");

    let mut doctor = node.command(&["doctor"]);
    let mut doctor = Process::spawn(doctor.env("ESKER_BOOTSTRAP", node.bootstrap()));
    doctor.wait().await;
    assert!(doctor.stdout().contains("has not been compared"), "{}", doctor.stdout());

    store.proxy.set(StoreFault::None);
    log.evict().await;
    log.assert_holds_from(0).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn a_missing_root_is_reported_and_published_again() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(32).await;
    let keys = store.keys("/topics/").await;
    let root = store.keys("/roots/").await.remove(0);
    let content = store.get(&root).await;

    store.delete(&root).await;
    let mut verify = node.command(&["tier", "verify"]);
    let mut verify = Process::spawn(verify.env("ESKER_BOOTSTRAP", node.bootstrap()));
    assert!(!verify.wait().await.success(), "`tier verify` passes without the root");
    assert!(verify.stdout().contains("root was missing"), "{}", verify.stdout());
    assert_eq!(store.get(&root).await, content);
    assert!(node.log().contains(&root), "{}", node.log());

    for command in ["flush", "gc"] {
        store.delete(&root).await;
        node.run(&["tier", command]).await;
        assert_eq!(store.keys("/topics/").await, keys, "after `tier {command}`");
    }

    node.kill();
    store.delete(&root).await;
    node.restart().await;
    store.await_keys("/roots/", 1).await;
    let is_reported = async || node.process().stderr().contains(&root);
    eventually("the root that was lost during the stop is reported", is_reported).await;
    assert_eq!(store.replay(&["events"]).await, log.lines(0..32));
}
