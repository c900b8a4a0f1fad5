//! The disk fills up: uploaded data is evicted first, then producers wait, and nothing is lost.

use esker_tests::{StoreFault, eventually};
use kafka_protocol::ResponseError::KafkaStorageError;

use crate::log::{EARLIEST, EARLIEST_LOCAL, LATEST, Log};
use crate::store::{Store, connect};

/// The disk limit and the segment size, in records of 1 KiB each.
const LIMIT: i64 = 8 * 1024;
const SEGMENT: i64 = 1024;

#[tokio::test]
async fn a_full_disk_evicts_uploaded_data_and_then_refuses_producers() {
    let store = Store::start().await;
    let mut node = store.node().flag("--disk-limit", "8MiB").start().await;
    let a_month = ("local.retention.ms", "2592000000");
    let settings = [a_month, ("segment.bytes", "1048576"), ("fragment.bytes", "524288")];
    let mut log = Log::create(&connect(&node).await, "events", &settings).await;

    log.publish(2 * SEGMENT).await;
    assert_eq!(log.offset(EARLIEST_LOCAL).await, 0, "a disk with room keeps what is uploaded");
    log.publish(LIMIT).await;
    log.await_offset(EARLIEST_LOCAL, log.end() - LIMIT).await;

    store.proxy.set(StoreFault::Down);
    let uploaded_end = log.end();
    eventually("producers are refused, with all that was uploaded off the disk", async || {
        let outcome = log.try_write(128).await;
        let backlog = log.end() - uploaded_end;
        assert!(backlog <= LIMIT + SEGMENT, "a disk of {LIMIT} KiB took {backlog} KiB");
        let Err(error) = outcome else { return false };
        assert_eq!(error.code(), Some(KafkaStorageError), "a full disk answered {error:?}");
        // Eviction works in whole segments, and may take a moment.
        log.offset(EARLIEST_LOCAL).await > uploaded_end - SEGMENT && backlog >= LIMIT / 4
    })
    .await;
    assert_eq!(log.offset(EARLIEST).await..log.offset(LATEST).await, 0..log.end());
    log.assert_reads(uploaded_end..log.end()).await;

    store.proxy.set(StoreFault::None);
    log.write(2 * SEGMENT).await;
    log.assert_holds_from(0).await;
    node.assert_no_crash();
}
