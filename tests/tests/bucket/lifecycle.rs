//! A topic's whole lifecycle, on each kind of S3 server.

use esker_tests::Seaweed;

use crate::history::assert_same_lines;
use crate::log::{EARLIEST, Log, NO_UNDO};
use crate::store::{Store, connect};

async fn upload_evict_read_expire_replay_and_restore(store: Store) {
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[NO_UNDO]).await;
    for _ in 0..4 {
        log.publish(128).await;
    }
    log.evict().await;
    log.assert_holds_from(0).await;
    assert!(!store.fragment_requests("GET").is_empty(), "the read did not use the bucket");
    let time_ms = log.entries[300].timestamp_ms;
    assert_eq!(log.look_up(time_ms).await, (300, time_ms));

    // Two and a half fragments' worth, so that the first fragment expires and the second does not.
    log.set("retention.bytes", &(320 * 1024).to_string()).await;
    log.await_offset(EARLIEST, 128).await;
    store.await_keys(".fragment", 3).await;
    log.set("retention.bytes", "-1").await;
    log.assert_holds_from(128).await;
    log.flush().await;
    node.assert_quiet();
    node.kill();

    assert_same_lines(&store.replay(&["events"]).await, &log.lines(128..512));

    let restored = store.node();
    assert_eq!(store.restore(&restored).await, [("events".to_owned(), 0, 128, 512)]);
    let mut restored = restored.start().await;
    let mut log = log.through(&connect(&restored).await);
    log.write(128).await;
    log.evict().await;
    log.assert_holds_from(128).await;
    restored.run(&["tier", "verify"]).await;

    log.client.delete_topic("events").await.unwrap();
    store.await_keys("/topics/", 0).await;
    restored.assert_no_crash();
}

#[tokio::test]
async fn on_minio() {
    upload_evict_read_expire_replay_and_restore(Store::start().await).await;
}

#[tokio::test]
async fn on_seaweedfs() {
    let store = Store::on_seaweed(Seaweed::start().await).await;
    upload_evict_read_expire_replay_and_restore(store).await;
}
