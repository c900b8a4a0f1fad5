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
    // By the time that this has uploaded and evicted a later record, the other has had its chance.
    let mut witness = Log::create(&client, "witness", &eager).await;
    let mut let_time_pass = async || {
        witness.write(1).await;
        witness.await_offset(EARLIEST_LOCAL, witness.end()).await;
    };

    log.write(128).await;
    let_time_pass().await;
    let of_witness = store.fragments().await;
    assert_eq!(of_witness.len(), 1, "only the witness uploads: {of_witness:#?}");
    let uploaded = async || {
        let mut fragments = store.fragments().await;
        fragments.retain(|key| topic_folder(key) != topic_folder(&of_witness[0]));
        fragments
    };
    log.assert_holds_from(0).await;

    log.set(TIERING, "true").await;
    log.await_offset(EARLIEST_LOCAL, 128).await;
    log.assert_holds_from(0).await;

    log.set(TIERING, "false").await;
    let before = uploaded().await;
    log.write(128).await;
    let_time_pass().await;
    node.run(&["tier", "gc"]).await;
    assert_eq!(uploaded().await, before, "with tiering off, the bucket stays as it is");
    node.kill();
    node.restart().await;
    log.assert_holds_from(0).await;

    log.set(TIERING, "true").await;
    log.await_offset(EARLIEST_LOCAL, 256).await;
    log.assert_holds_from(0).await;
    node.assert_unharmed();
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
    eventually("the node speaks of the refusal", async || node.log().ends_with('\n')).await;

    let said = node.log();
    assert!(said.contains(ENCRYPTION_FLAG), "{said:?} does not name the flag");
    assert!(said.lines().count() == 1 && !said.contains('<'), "{said:?} is not one sentence");
    let requests = store.proxy.requests();
    assert!(requests.iter().any(|request| request.header(ENCRYPTION_HEADER) == Some("AES256")));
    assert_eq!(store.keys("").await, [""; 0], "these were stored without encryption");
}
