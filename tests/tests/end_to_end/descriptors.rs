//! A node has more files than it may have descriptors.

use esker_client::Client;
use esker_segment::batch::Compression;
use esker_tests::{Esker, WAIT_LIMIT, files_under};
use fastrand::Rng;

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, create_topic};

const DESCRIPTORS_MAX: u64 = 256;
const PARTITIONS: usize = 150;
const SEALED_SEGMENTS: usize = 120;
/// Two such records don't fit in one segment.
const LARGE_RECORD_BYTES: usize = 520 << 10;

async fn append(log: &mut Log, rng: &mut Rng, size_bytes: usize) {
    log.append(Compression::None, vec![Entry::random(rng, LONG_AGO_MS, size_bytes)]).await;
}

async fn append_to_each_and_read_all(logs: &mut [Log], rng: &mut Rng) {
    for log in logs.iter_mut() {
        append(log, rng, 100).await;
    }
    for log in logs.iter() {
        log.assert_holds_from(0).await;
    }
}

#[tokio::test]
async fn a_node_serves_and_restarts_with_more_segments_than_descriptors() {
    let rng = &mut Rng::with_seed(1);
    // Each thread takes a few descriptors, so their number must not depend on the machine.
    let esker = Esker::new().descriptor_limit(DESCRIPTORS_MAX).flag("--threads", "2");
    let mut esker = esker.start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let settings = [FOREVER, ("local.retention.ms", "-2"), ("segment.bytes", "1048576")];
    let mut logs = Vec::new();
    for number in 0..PARTITIONS {
        let topic = format!("events-{number}");
        create_topic(&client, &topic, 1, &settings).await;
        // `Log::create` would open a connection for each.
        logs.push(Log { client: client.clone(), topic, entries: Vec::new() });
    }
    for _ in 0..=SEALED_SEGMENTS {
        append(&mut logs[0], rng, LARGE_RECORD_BYTES).await;
    }
    append_to_each_and_read_all(&mut logs, rng).await;
    let files = files_under(&esker.data_directory());
    let segments = files.iter().filter(|(name, _)| name.ends_with(".segment")).count();
    assert!(segments as u64 > DESCRIPTORS_MAX, "there are only {segments} segments");

    esker.kill();
    esker.restart().await;
    append_to_each_and_read_all(&mut logs, rng).await;

    assert!(esker.terminate().await.success());
    esker.restart().await;
    append_to_each_and_read_all(&mut logs, rng).await;
    assert!(!esker.log().contains("Too many open files"), "{}", esker.log());
    esker.assert_no_crash();
}
