//! Uploads widen for a backlog, and the node notices when the store says Slow Down.

use std::time::Duration;

use esker_tests::{Esker, StoreFault, eventually, http};

use crate::log::{Log, turn_tails_off};
use crate::store::{Store, connect};

async fn metric(node: &Esker, name: &str) -> u64 {
    let page = http::get(&node.http_address(), "/metrics").await.unwrap().body;
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("there is no {name}")).parse().unwrap()
}

#[tokio::test]
async fn uploads_widen_for_a_backlog_and_slow_down_is_counted() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    turn_tails_off(&client).await;
    let mut log = Log::create(&client, "events", &[("fragment.bytes", "65536")]).await;
    log.publish(1).await;

    store.proxy.set(StoreFault::Throttle);
    log.write(2048).await;
    eventually("the node has seen a Slow Down", async || {
        metric(&node, "esker_store_slow_downs_total").await > 0
    })
    .await;
    assert_eq!(metric(&node, "esker_upload_width").await, 4);

    // The node holds its width for a few rounds after a Slow Down, so the backlog must outlast them.
    log.write(4096).await;
    store.proxy.shape(Duration::from_millis(200), None);
    store.proxy.set(StoreFault::None);
    eventually("uploads have widened", async || metric(&node, "esker_upload_width").await > 4)
        .await;
    store.proxy.shape(Duration::ZERO, None);
    log.evict().await;
    log.assert_reads(0..log.end()).await;
    node.assert_no_crash();
}
