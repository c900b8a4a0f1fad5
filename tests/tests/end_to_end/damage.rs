//! A lone node's files are damaged or go missing, or it runs out of descriptors.

use std::fs;
use std::path::PathBuf;

use esker_client::Client;
use esker_segment::batch::Builder;
use esker_tests::{Esker, PATIENCE, eventually, flip_bit, largest_file};
use fastrand::Rng;
use kafka_protocol::ResponseError::KafkaStorageError;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, batch};
use crate::startup::assert_refuses;

/// A node, and a topic whose records are in one segment and not in the bucket.
async fn scene(rng: &mut Rng) -> (Esker, Log, PathBuf) {
    let esker = Esker::new().start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(PATIENCE);
    let settings = [FOREVER, ("local.retention.ms", "-2"), ("segment.bytes", "1048576")];
    let mut log = Log::create(&client, "events", &settings).await;
    log.fill(rng, LONG_AGO_MS, 256).await;
    let segment = largest_file(&esker.data_directory(), "segment");
    (esker, log, segment)
}

async fn await_words(esker: &Esker, words: &str) {
    eventually(&format!("the log says `{words}`"), async || esker.log().contains(words)).await;
}

#[tokio::test]
async fn the_scrub_finds_a_flipped_bit_and_the_bucket_mends_it() {
    let (mut esker, log, segment) = scene(&mut Rng::with_seed(1)).await;
    esker.run(&["tier", "flush"]).await;
    let original = fs::read(&segment).unwrap();
    flip_bit(&segment);

    await_words(&esker, "the damage is repaired").await;
    assert!(esker.log().contains(segment.to_str().unwrap()), "{}", esker.log());
    assert!(fs::read(&segment).unwrap().starts_with(&original), "the file is not as it was");
    log.assert_holds_from(0).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_partition_with_no_good_copy_stops_until_the_records_are_given_up() {
    let rng = &mut Rng::with_seed(1);
    let (mut esker, mut log, segment) = scene(rng).await;
    let mut bystander = Log::create(&log.client, "bystander", &[FOREVER]).await;
    flip_bit(&segment);

    await_words(&esker, "there is no good copy").await;
    let named = format!("{} is damaged at byte", segment.display());
    assert!(esker.log().contains(&named) && esker.log().contains("offsets 120 to 127"));
    let leader = log.client.leader(&log.topic, 0).await.unwrap();
    let sent = batch(Builder::new(), &[Entry::random(rng, LONG_AGO_MS, 16)]);
    let refusal = leader.produce(&log.topic, 0, -1, sent).await.unwrap().await.unwrap_err();
    assert_eq!(refusal.code(), Some(KafkaStorageError));
    bystander.fill(rng, LONG_AGO_MS, 8).await;
    bystander.assert_holds_from(0).await;

    log.client.truncate(&log.topic, 0, 128).await.unwrap();
    log.fill(rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(128).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn service_returns_once_there_are_descriptors_again() {
    let rng = &mut Rng::with_seed(1);
    let (mut esker, mut log, _) = scene(rng).await;
    let (process, usual) =
        (Pid::from_raw(esker.process().id() as i32), getrlimit(Resource::Nofile));
    let usual = prlimit(process, Resource::Nofile, Rlimit { current: Some(8), ..usual }).unwrap();

    // This batch needs a new segment.
    let (leader, large) = (log.client.leader(&log.topic, 0).await, 900 << 10);
    let sent = batch(Builder::new(), &[Entry::random(rng, LONG_AGO_MS, large)]);
    let refusal = leader.unwrap().produce(&log.topic, 0, -1, sent).await.unwrap().await;
    assert!(refusal.unwrap_err().is_retriable());
    await_words(&esker, "Too many open files").await;

    prlimit(process, Resource::Nofile, usual).unwrap();
    log.fill(rng, LONG_AGO_MS, 1024).await;
    log.assert_holds_from(0).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_replica_comes_back_by_itself_once_its_segment_does() {
    let mut rng = Rng::with_seed(1);
    let (mut esker, mut log, segment) = scene(&mut rng).await;
    let client = log.client.clone();
    let mut bystander = Log::create(&client, "bystander", &[FOREVER]).await;
    assert!(esker.terminate().await.success());

    let aside = esker.data_directory().with_file_name("aside");
    fs::rename(&segment, &aside).unwrap();
    esker.restart().await;
    await_words(&esker, segment.parent().unwrap().to_str().unwrap()).await;

    // A change to the catalog must not make the node forget to try again.
    bystander.set("max.message.bytes", "500000").await;
    bystander.fill(&mut rng, LONG_AGO_MS, 8).await;
    bystander.assert_holds_from(0).await;
    assert_eq!(client.topic(&log.topic).await.unwrap().partitions[0].leader, None);

    fs::rename(&aside, &segment).unwrap();
    log.fill(&mut rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_replica_goes_on_from_the_bucket_only_with_consent_to_the_loss() {
    let rng = &mut Rng::with_seed(1);
    let (mut esker, mut log, segment) = scene(rng).await;
    esker.run(&["tier", "flush"]).await;
    log.fill(rng, LONG_AGO_MS, 8).await;
    assert!(esker.terminate().await.success());

    fs::remove_file(&segment).unwrap();
    esker.restart().await;
    await_words(&esker, "there is no other copy of offsets 256 to 263").await;
    fs::write(segment.with_file_name("accept-loss"), "").unwrap();
    log.entries.truncate(256);
    log.fill(rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_node_that_has_lost_its_catalog_does_not_start() {
    let mut esker = Esker::new().start().await;
    assert!(esker.terminate().await.success());
    fs::remove_dir_all(esker.data_directory().join("logs/catalog")).unwrap();
    assert_refuses(esker, &["logs/catalog", "it has gone", "put the files back"]).await;
}
