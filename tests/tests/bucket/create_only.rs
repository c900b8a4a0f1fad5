//! A store that ignores create-only writes is refused.

use esker_tests::{Process, StoreFault};

use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

const EXPECTED_ERROR: &str = "ignores If-None-Match";

#[tokio::test]
async fn a_new_node_a_restarted_node_and_a_restore_refuse_the_store() {
    let store = Store::start().await;
    let mut node = store.node();
    store.proxy.set(StoreFault::IgnoreCreateOnly);
    node.spawn();
    assert_fails_saying(node.process(), EXPECTED_ERROR).await;
    assert_eq!(store.keys("owners/").await, [""; 0]);

    store.proxy.set(StoreFault::None);
    node.restart().await;
    Log::create(&connect(&node).await, "events", &[]).await.publish(8).await;
    node.kill();
    store.proxy.set(StoreFault::IgnoreCreateOnly);
    node.spawn();
    assert_fails_saying(node.process(), EXPECTED_ERROR).await;

    let restored = store.node();
    assert_fails_saying(&mut Process::spawn(&mut store.restore_command(&restored)), EXPECTED_ERROR)
        .await;
    assert_eq!(store.keys("owners/").await.len(), 1);
}

#[tokio::test]
async fn the_store_is_refused_when_it_comes_up_after_the_node() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[("fragment.ms", "100")]).await;
    node.kill();
    store.proxy.set(StoreFault::Down);
    node.restart().await;
    log.write(8).await;

    store.proxy.clear();
    store.proxy.set(StoreFault::IgnoreCreateOnly);
    assert_fails_saying(node.process(), EXPECTED_ERROR).await;
    for request in store.proxy.requests().iter().filter(|request| request.method != "GET") {
        assert!(request.path.ends_with("/create-only-check"), "{request:?}");
    }
}

#[tokio::test]
async fn a_store_that_resets_the_connection_after_rejecting_a_write_is_accepted() {
    let store = Store::start().await;
    store.proxy.set(StoreFault::ResetAfterRefusal);
    let node = store.node().start().await;
    Log::create(&connect(&node).await, "events", &[]).await.publish(8).await;
    assert_eq!(store.keys("owners/").await.len(), 1);
}
