//! A topic's whole life, on each kind of S3 server.

use esker_tests::Seaweed;

use crate::history::assert_same_lines;
use crate::log::{EARLIEST, Log};
use crate::store::{Store, connect};

async fn upload_evict_read_expire_replay_and_restore(store: Store) {
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    for _ in 0..4 {
        log.publish(128).await;
    }
    log.evict().await;
    log.assert_holds_from(0).await;
    assert!(!store.fragment_requests("GET").is_empty(), "evicted records came from elsewhere");
    let time_ms = log.entries[300].timestamp_ms;
    assert_eq!(log.look_up(time_ms).await, (300, time_ms));

    // Two and a half fragments' worth, so that the first can go and the second cannot.
    log.set("retention.bytes", &(320 * 1024).to_string()).await;
    log.await_offset(EARLIEST, 128).await;
    store.await_keys(".fragment", 3).await;
    log.set("retention.bytes", "-1").await;
    log.assert_holds_from(128).await;
    log.flush().await;
    node.assert_quiet();
    node.kill();

    assert_same_lines(&store.replay(&["events"]).await, &log.lines(128..512));

    let heir = store.node();
    assert_eq!(store.restore(&heir).await, [("events".to_owned(), 0, 128, 512)]);
    let mut heir = heir.start().await;
    let mut log = log.through(&connect(&heir).await);
    log.write(128).await;
    log.evict().await;
    log.assert_holds_from(128).await;
    heir.run(&["tier", "verify"]).await;

    log.client.delete_topic("events").await.unwrap();
    store.await_keys("/topics/", 0).await;
    heir.assert_unharmed();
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
