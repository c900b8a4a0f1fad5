//! Objects that nothing refers to are deleted from the bucket.

use esker_tests::{Esker, StoreFault, eventually};
use serde_json::Value;

use crate::history::EAGER_UPLOADS;
use crate::log::{EARLIEST, Log, NO_UNDO};
use crate::store::{Store, connect, topic_folder};

/// The keys that `tier gc` prints.
async fn run_gc(node: &Esker, flags: &[&str]) -> Vec<String> {
    let printed = node.run(&[&["tier", "gc", "--json"], flags].concat()).await;
    let swept: Value = serde_json::from_str(&printed).unwrap();
    let objects = swept["objects"].as_array().unwrap().iter();
    objects.map(|object| object["key"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn the_orphans_of_a_crash_are_listed_and_removed() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(64).await;
    let committed = store.fragments().await;
    let foreign_key = committed[0].replace(".fragment", ".backup");
    store.put(&foreign_key, "not Esker's".into()).await;

    store.proxy.set(StoreFault::LoseReplies);
    log.write(64).await;
    log.set(EAGER_UPLOADS.0, EAGER_UPLOADS.1).await;
    eventually("an upload has reached the bucket", async || store.fragments().await != committed)
        .await;
    node.kill();
    let mut orphans = store.fragments().await;
    orphans.retain(|key| !committed.contains(key));
    store.proxy.set(StoreFault::None);
    node.restart().await;
    log.flush().await;

    for flags in [&["--dry-run"][..], &[]] {
        let present = store.fragments().await;
        let listed = run_gc(&node, flags).await;
        for orphan in &orphans {
            assert!(present.contains(orphan), "{orphan} was deleted before `tier gc {flags:?}`");
            let is_listed = listed.iter().any(|key| key.ends_with(orphan));
            assert!(is_listed, "`tier gc {flags:?}` leaves {orphan} out of {listed:#?}");
        }
    }
    let left = store.fragments().await;
    assert!(orphans.iter().all(|orphan| !left.contains(orphan)), "{orphans:#?} in {left:#?}");
    assert_eq!(left.len() as u64, log.status().await.fragments, "{left:#?}");
    assert_eq!(run_gc(&node, &["--dry-run"]).await, [""; 0]);
    assert_eq!(store.keys(".backup").await, [foreign_key], "a sweep must keep unknown objects");

    log.evict().await;
    log.assert_holds_from(0).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn an_orphan_of_a_topic_that_can_be_recovered_is_removed() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let mut log = Log::create(&client, "events", &[]).await;
    log.publish(32).await;
    let old_root = store.keys("/roots/").await.remove(0);
    let old_bytes = store.get(&old_root).await;
    log.publish(32).await;
    store.await_keys(&old_root, 0).await;
    let fragments = store.fragments().await;
    client.delete_topic("events").await.unwrap();

    store.put(&old_root, old_bytes).await;
    run_gc(&node, &[]).await;
    assert_eq!(store.keys(&old_root).await, [""; 0], "`tier gc` left an old root");
    assert_eq!(store.fragments().await, fragments);
    node.assert_quiet();
}

#[tokio::test]
async fn expired_fragments_and_old_roots_are_deleted_automatically() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[NO_UNDO]).await;
    for _ in 0..3 {
        log.publish(64).await;
    }
    let fragments = store.fragments().await;
    store.await_keys("/roots/", 1).await;

    assert_eq!(log.client.truncate(&log.topic, 0, 70).await, Ok(70));
    store.await_keys(".fragment", 2).await;
    assert_eq!(store.fragments().await, fragments[1..]);

    log.set("retention.ms", "1").await;
    log.await_offset(EARLIEST, log.end()).await;
    store.await_keys(".fragment", 0).await;
    store.await_keys("/roots/", 1).await;
    eventually("each document of the cluster's state has one version", async || {
        let keys = store.keys("/state/").await;
        let folders: Vec<_> = keys.iter().map(|key| key.rsplit_once('/').unwrap().0).collect();
        !folders.is_empty() && folders.windows(2).all(|pair| pair[0] != pair[1])
    })
    .await;
    node.assert_quiet();
}

#[tokio::test]
async fn a_deleted_topics_objects_are_removed_even_if_an_upload_finishes_later() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let mut deleted = Log::create(&client, "doomed", &[EAGER_UPLOADS, NO_UNDO]).await;
    deleted.publish(32).await;
    let folder = topic_folder(&store.fragments().await[0]);
    let mut kept = Log::create(&client, "kept", &[]).await;
    kept.publish(32).await;

    store.proxy.clear();
    store.proxy.set(StoreFault::HoldFragments);
    deleted.write(8).await;
    eventually("an upload is held", async || !store.fragment_requests("PUT").is_empty()).await;
    client.delete_topic("doomed").await.unwrap();
    store.await_keys(&folder, 0).await;

    store.proxy.set(StoreFault::None);
    eventually("the held upload has reached the bucket", async || {
        store.fragment_requests("PUT").iter().all(|upload| upload.ended.is_some())
    })
    .await;
    // The record of the deletion must survive a restart of the node.
    node.kill();
    node.restart().await;
    run_gc(&node, &[]).await;
    assert_eq!(store.keys(&folder).await, [""; 0], "`tier gc` left objects of a deleted topic");

    kept.evict().await;
    kept.assert_holds_from(0).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn an_old_copy_of_the_catalog_that_lands_late_is_removed_without_another_change() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    Log::create(&client, "first", &[]).await.publish(1).await;
    let old_key = store.keys("/state/catalog/").await.pop().unwrap();
    let old_copy = store.get(&old_key).await;
    Log::create(&client, "second", &[]).await.publish(1).await;
    store.await_keys(&old_key, 0).await;

    store.put(&old_key, old_copy).await;
    store.await_keys(&old_key, 0).await;
    assert_eq!(store.keys("/state/catalog/").await.len(), 1);
    node.assert_quiet();
}

#[tokio::test]
async fn the_small_fragments_of_a_slow_partition_are_merged() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "slow", &[EAGER_UPLOADS]).await;
    for _ in 0..20 {
        log.write(1).await;
        log.await_uploads().await;
    }
    assert!(store.fragment_requests("PUT").len() >= 20, "each record is uploaded separately");
    eventually("20 fragments have become a few", async || store.fragments().await.len() <= 5).await;

    log.evict().await;
    log.assert_holds_from(0).await;
    node.run(&["tier", "verify"]).await;
    node.assert_quiet();
}
