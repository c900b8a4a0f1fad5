//! Turning tiering on and off, and how objects are stored.

use esker_tests::{Minio, eventually};

use crate::history::EAGER_UPLOADS;
use crate::log::{EARLIEST_LOCAL, Log};
use crate::store::{Store, connect, topic_folder};

const TIERING: &str = "remote.storage.enable";
const ENCRYPTION_FLAG: &str = "--server-side-encryption";
const ENCRYPTION_HEADER: &str = "x-amz-server-side-encryption";

#[tokio::test]
async fn tiering_is_turned_on_for_a_topic_with_data_and_off_with_nothing_lost() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let eager = [EAGER_UPLOADS, ("local.retention.ms", "1")];
    let mut log = Log::create(&client, "events", &[eager[0], eager[1], (TIERING, "false")]).await;
    // A control topic with tiering on. Once it has uploaded and evicted a later record, `events`
    // has had time to do the same.
    let mut control = Log::create(&client, "witness", &eager).await;
    let mut await_control_eviction = async || {
        control.write(1).await;
        control.await_offset(EARLIEST_LOCAL, control.end()).await;
    };

    log.write(128).await;
    await_control_eviction().await;
    let control_fragments = store.fragments().await;
    assert_eq!(
        control_fragments.len(),
        1,
        "only the control topic uploads: {control_fragments:#?}"
    );
    let uploaded = async || {
        let mut fragments = store.fragments().await;
        fragments.retain(|key| topic_folder(key) != topic_folder(&control_fragments[0]));
        fragments
    };
    log.assert_holds_from(0).await;

    log.set(TIERING, "true").await;
    log.await_offset(EARLIEST_LOCAL, 128).await;
    log.assert_holds_from(0).await;

    log.set(TIERING, "false").await;
    let before = uploaded().await;
    log.write(128).await;
    await_control_eviction().await;
    node.run(&["tier", "gc"]).await;
    assert_eq!(uploaded().await, before, "with tiering off, the bucket stays as it is");
    node.kill();
    node.restart().await;
    log.assert_holds_from(0).await;

    log.set(TIERING, "true").await;
    log.await_offset(EARLIEST_LOCAL, 256).await;
    log.assert_holds_from(0).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn the_storage_class_and_encryption_are_sent_with_uploads() {
    let store = Store::on_minio(Minio::start_encrypting().await).await;
    let node = store.node().flag("--storage-class", "REDUCED_REDUNDANCY");
    let mut node = node.flag(ENCRYPTION_FLAG, "AES256").start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.write(64).await;
    log.evict().await;
    log.assert_holds_from(0).await;

    let fragments = store.fragment_requests("PUT");
    let classes: Vec<_> = fragments.iter().map(|put| put.header("x-amz-storage-class")).collect();
    assert_eq!(classes, [Some("REDUCED_REDUNDANCY")]);
    // A bucket's policy can refuse any object that is not encrypted.
    for put in store.proxy.requests().iter().filter(|request| request.method == "PUT") {
        assert_eq!(put.header(ENCRYPTION_HEADER), Some("AES256"), "for {}", put.path);
    }
    node.assert_quiet();
}

#[tokio::test]
async fn a_store_that_cannot_encrypt_is_explained_in_a_sentence() {
    let store = Store::start().await;
    let mut node = store.node().flag(ENCRYPTION_FLAG, "AES256");
    node.spawn();
    eventually("the node logs the store's error", async || node.log().ends_with('\n')).await;

    let logged = node.log();
    assert!(logged.contains(ENCRYPTION_FLAG), "{logged:?} does not name the flag");
    assert!(logged.lines().count() == 1 && !logged.contains('<'), "{logged:?} is not one sentence");
    let requests = store.proxy.requests();
    assert!(requests.iter().any(|request| request.header(ENCRYPTION_HEADER) == Some("AES256")));
    assert_eq!(store.keys("").await, [""; 0], "objects were stored without encryption");
}
