//! A single node's files are damaged or go missing, or the node runs out of file descriptors.

use std::fs;
use std::path::PathBuf;

use esker_client::Client;
use esker_segment::batch::Builder;
use esker_tests::{Esker, WAIT_LIMIT, eventually, flip_bit, largest_file};
use fastrand::Rng;
use kafka_protocol::ResponseError::KafkaStorageError;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, batch, turn_tails_off};
use crate::startup::assert_refuses;

/// Starts a node with a topic whose records are in one segment and not in the bucket. Also returns
/// the segment's path.
async fn node_with_one_segment(rng: &mut Rng) -> (Esker, Log, PathBuf) {
    let esker = Esker::new().start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    turn_tails_off(&client).await;
    let settings = [FOREVER, ("local.retention.ms", "-2"), ("segment.bytes", "1048576")];
    let mut log = Log::create(&client, "events", &settings).await;
    log.fill(rng, LONG_AGO_MS, 256).await;
    let segment = largest_file(&esker.data_directory(), "segment");
    (esker, log, segment)
}

async fn await_log_message(esker: &Esker, message: &str) {
    eventually(&format!("the log says `{message}`"), async || esker.log().contains(message)).await;
}

#[tokio::test]
async fn the_scrub_finds_a_flipped_bit_and_repairs_it_from_the_bucket() {
    let (mut esker, log, segment) = node_with_one_segment(&mut Rng::with_seed(1)).await;
    esker.run(&["tier", "flush"]).await;
    let original = fs::read(&segment).unwrap();
    flip_bit(&segment);

    await_log_message(&esker, "the damage is repaired").await;
    assert!(esker.log().contains(segment.to_str().unwrap()), "{}", esker.log());
    assert!(
        fs::read(&segment).unwrap().starts_with(&original),
        "the repaired segment differs from the original"
    );
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn a_partition_with_no_good_copy_stops_until_the_damaged_records_are_deleted() {
    let rng = &mut Rng::with_seed(1);
    let (mut esker, mut log, segment) = node_with_one_segment(rng).await;
    let mut healthy_log = Log::create(&log.client, "bystander", &[FOREVER]).await;
    flip_bit(&segment);

    await_log_message(&esker, "there is no good copy").await;
    let damage_message = format!("{} is damaged at byte", segment.display());
    assert!(esker.log().contains(&damage_message) && esker.log().contains("offsets 120 to 127"));
    let leader = log.client.leader(&log.topic, 0).await.unwrap();
    let sent = batch(Builder::new(), &[Entry::random(rng, LONG_AGO_MS, 16)]);
    let error = leader.produce(&log.topic, 0, -1, sent).await.unwrap().await.unwrap_err();
    assert_eq!(error.code(), Some(KafkaStorageError));
    healthy_log.fill(rng, LONG_AGO_MS, 8).await;
    healthy_log.assert_holds_from(0).await;

    log.client.truncate(&log.topic, 0, 128).await.unwrap();
    log.fill(rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(128).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn a_node_recovers_once_file_descriptors_are_available_again() {
    let rng = &mut Rng::with_seed(1);
    let (mut esker, mut log, _) = node_with_one_segment(rng).await;
    let (process, original_limit) =
        (Pid::from_raw(esker.process().id() as i32), getrlimit(Resource::Nofile));
    let original_limit =
        prlimit(process, Resource::Nofile, Rlimit { current: Some(8), ..original_limit }).unwrap();

    // This batch needs a new segment.
    let (leader, size_bytes) = (log.client.leader(&log.topic, 0).await, 900 << 10);
    let sent = batch(Builder::new(), &[Entry::random(rng, LONG_AGO_MS, size_bytes)]);
    let error = leader.unwrap().produce(&log.topic, 0, -1, sent).await.unwrap().await;
    assert!(error.unwrap_err().is_retriable());
    await_log_message(&esker, "Too many open files").await;

    prlimit(process, Resource::Nofile, original_limit).unwrap();
    log.fill(rng, LONG_AGO_MS, 1024).await;
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn a_replica_recovers_by_itself_once_its_missing_segment_is_put_back() {
    let mut rng = Rng::with_seed(1);
    let (mut esker, mut log, segment) = node_with_one_segment(&mut rng).await;
    let client = log.client.clone();
    let mut healthy_log = Log::create(&client, "bystander", &[FOREVER]).await;
    assert!(esker.terminate().await.success());

    let moved_segment = esker.data_directory().with_file_name("aside");
    fs::rename(&segment, &moved_segment).unwrap();
    esker.restart().await;
    await_log_message(&esker, segment.parent().unwrap().to_str().unwrap()).await;

    // The node must keep trying to open the replica, even after a change to the catalog.
    healthy_log.set("max.message.bytes", "500000").await;
    healthy_log.fill(&mut rng, LONG_AGO_MS, 8).await;
    healthy_log.assert_holds_from(0).await;
    assert_eq!(client.topic(&log.topic).await.unwrap().partitions[0].leader, None);

    fs::rename(&moved_segment, &segment).unwrap();
    log.fill(&mut rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn a_replica_resumes_from_the_bucket_only_after_the_operator_accepts_the_loss() {
    let rng = &mut Rng::with_seed(1);
    let (mut esker, mut log, segment) = node_with_one_segment(rng).await;
    esker.run(&["tier", "flush"]).await;
    log.fill(rng, LONG_AGO_MS, 8).await;
    assert!(esker.terminate().await.success());

    fs::remove_file(&segment).unwrap();
    esker.restart().await;
    await_log_message(&esker, "there is no other copy of offsets 256 to 263").await;
    fs::write(segment.with_file_name("accept-loss"), "").unwrap();
    log.entries.truncate(256);
    log.fill(rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn a_node_that_has_lost_its_catalog_does_not_start() {
    let mut esker = Esker::new().start().await;
    assert!(esker.terminate().await.success());
    fs::remove_dir_all(esker.data_directory().join("logs/catalog")).unwrap();
    assert_refuses(esker, &["logs/catalog", "it has gone", "put the files back"]).await;
}
