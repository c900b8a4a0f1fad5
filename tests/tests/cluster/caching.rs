//! `flush.messages` and `flush.ms` bound what `write.caching` leaves unsynced.

use std::time::Duration;

use esker_client::Client;
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Esker, WAIT_LIMIT, eventually};
use fastrand::Rng;
use tokio::time::timeout;

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, batch};
use crate::shim::Shim;

/// A node whose segment syncs are blocked, and a topic with `write.caching` and this limit.
async fn start(limit: (&str, &str)) -> (Shim, Esker, Log) {
    let shim = Shim::build().await;
    let node = shim.preload(Esker::new()).start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let settings = [FOREVER, ("write.caching", "true"), ("remote.storage.enable", "false"), limit];
    let log = Log::create(&client, "events", &settings).await;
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
