//! Records are uploaded to the object store, read back unchanged, and deleted from the store when
//! they expire.

use esker_client::{Client, NewTopic};
use esker_tests::{Esker, Minio, eventually, files_under};
use fastrand::Rng;
use kafka_protocol::ResponseError;

use crate::log::{
    EARLIEST, EARLIEST_LOCAL, FOREVER, LARGEST_TIMESTAMP, LATEST_TIERED, LONG_AGO_MS, Log, NO_UNDO,
    turn_tails_off,
};

const KIB: u64 = 1024;
const SMALL_FRAGMENTS: (&str, &str) = ("fragment.bytes", "65536");
const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");
const KEEP_LOCAL: (&str, &str) = ("local.retention.ms", "-2");
const SETTINGS: &[(&str, &str)] = &[FOREVER, NO_UNDO, KEEP_LOCAL, SMALL_FRAGMENTS, SMALL_SEGMENTS];

async fn start(esker: Esker) -> (Esker, Client, Rng) {
    let esker = esker.start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap();
    (esker, client, Rng::with_seed(1))
}

async fn evict(esker: &Esker, log: &Log) {
    log.set("local.retention.ms", "1").await;
    esker.run(&["tier", "flush", &log.topic]).await;
    assert_eq!(log.offset(LATEST_TIERED).await, log.end() - 1);
    log.await_offset(EARLIEST_LOCAL, log.end()).await;
    log.set(KEEP_LOCAL.0, KEEP_LOCAL.1).await;
}

fn total_kib(files: Vec<(String, u64)>) -> u64 {
    files.iter().map(|(_, size_bytes)| size_bytes).sum::<u64>() / KIB
}

async fn await_bucket_below(minio: &Minio, size_kib: u64) {
    let what = format!("the bucket holds less than {size_kib} KiB");
    eventually(&what, async || total_kib(minio.objects()) < size_kib).await;
}

async fn assert_timestamp_lookups_are_exact(log: &Log, start: i64, rng: &mut Rng) {
    let timestamps = log.entries.iter().map(|entry| entry.timestamp_ms);
    let largest_ms = timestamps.skip(start as usize).max().unwrap();
    assert_eq!(log.look_up(LARGEST_TIMESTAMP).await, log.first_at(start, largest_ms));

    let near_records =
        (0..100).map(|_| rng.choice(&log.entries).unwrap().timestamp_ms + rng.i64(-1..=1));
    for time_ms in near_records.chain([0, largest_ms, largest_ms + 1]) {
        assert_eq!(log.look_up(time_ms).await, log.first_at(start, time_ms), "at {time_ms}");
    }
}

#[tokio::test]
async fn fragments_are_cut_by_size_and_by_age() {
    let minio = Minio::start().await;
    let (mut esker, client, mut rng) = start(Esker::new().on(&minio)).await;
    let now_ms = jiff::Timestamp::now().as_millisecond();
    let mut with_defaults = Log::create(&client, "unhurried", &[]).await;
    with_defaults.fill(&mut rng, now_ms, 8).await;

    let mut by_size = Log::create(&client, "by-size", &[SMALL_FRAGMENTS]).await;
    by_size.fill(&mut rng, now_ms, 1024).await;
    by_size.await_offset(LATEST_TIERED, by_size.end() - 1 - 64).await;
    let fragments = minio.objects().into_iter().filter(|(key, _)| key.ends_with(".fragment"));
    let sizes_kib = fragments.map(|(_, size_bytes)| size_bytes / KIB);
    let fragments_kib: Vec<_> = sizes_kib.filter(|&size_kib| size_kib > 32).collect();
    assert!(fragments_kib.len() >= 14, "{fragments_kib:?}");
    assert!(fragments_kib.iter().all(|size_kib| (56..76).contains(size_kib)), "{fragments_kib:?}");

    let mut by_age = Log::create(&client, "by-age", &[("fragment.ms", "100")]).await;
    for _ in 0..3 {
        by_age.fill(&mut rng, now_ms, 8).await;
        by_age.await_offset(LATEST_TIERED, by_age.end() - 1).await;
    }

    assert_eq!(with_defaults.offset(LATEST_TIERED).await, -1);
    assert_eq!(by_size.offset(EARLIEST_LOCAL).await, 0, "uploading alone evicts nothing");
    esker.assert_quiet();
}

#[tokio::test]
async fn a_reader_sees_the_same_log_on_the_disk_and_in_the_bucket() {
    let minio = Minio::start().await;
    let (mut esker, client, mut rng) = start(Esker::new().on(&minio)).await;
    turn_tails_off(&client).await;
    let mut log = Log::create(&client, "events", SETTINGS).await;

    // The second fill's timestamps start before the first fill's last timestamp. The third fill's
    // timestamps, further down, all lie before the second fill's last timestamp.
    log.fill(&mut rng, LONG_AGO_MS, 1536).await;
    log.fill(&mut rng, LONG_AGO_MS - 5_000, 1024).await;
    log.assert_holds_from(0).await;
    assert_timestamp_lookups_are_exact(&log, 0, &mut rng).await;

    evict(&esker, &log).await;
    assert!(total_kib(minio.objects()) >= 2560);
    log.assert_holds_from(0).await;
    assert_timestamp_lookups_are_exact(&log, 0, &mut rng).await;

    log.fill(&mut rng, LONG_AGO_MS - 9_000, 128).await;
    assert_timestamp_lookups_are_exact(&log, 0, &mut rng).await;
    log.fill(&mut rng, LONG_AGO_MS, 128).await;
    assert_eq!(log.offset(EARLIEST_LOCAL).await, 2560);
    esker.assert_quiet();

    // Read again with nothing cached, and with the log start in the middle of a batch in the
    // bucket.
    assert_eq!(client.truncate(&log.topic, 0, 1003).await, Ok(1003));
    esker.kill();
    esker.restart().await;
    log.assert_holds_from(1003).await;
    assert_timestamp_lookups_are_exact(&log, 1003, &mut rng).await;
    assert_eq!(log.fetch(1002).await, Err(ResponseError::OffsetOutOfRange.into()));
    await_bucket_below(&minio, 2100).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn eviction_frees_the_disk_but_only_of_uploaded_records() {
    let mut minio = Minio::start().await;
    let (mut esker, client, mut rng) = start(Esker::new().on(&minio)).await;
    let eager = [FOREVER, SMALL_SEGMENTS, ("fragment.ms", "100"), ("local.retention.ms", "1")];
    let mut log = Log::create(&client, "events", &eager).await;

    minio.process.kill();
    log.fill(&mut rng, LONG_AGO_MS, 4096).await;
    assert_eq!((log.offset(EARLIEST_LOCAL).await, log.offset(LATEST_TIERED).await), (0, -1));
    log.assert_holds_from(0).await;
    let disk_kib = || total_kib(files_under(&esker.data_directory()));
    let full_kib = disk_kib();

    minio.restart().await;
    log.await_offset(EARLIEST_LOCAL, log.end()).await;
    eventually("the disk is freed", async || disk_kib() + 3500 < full_kib).await;
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn retention_and_deletion_free_the_bucket() {
    let minio = Minio::start().await;
    let (mut esker, client, mut rng) = start(Esker::new().on(&minio)).await;
    turn_tails_off(&client).await;
    let mut log = Log::create(&client, "events", SETTINGS).await;
    log.fill(&mut rng, LONG_AGO_MS, 1024).await;
    evict(&esker, &log).await;
    let recently_ms = jiff::Timestamp::now().as_millisecond() - 60_000;
    log.fill(&mut rng, recently_ms, 1024).await;
    evict(&esker, &log).await;
    log.fill(&mut rng, recently_ms, 256).await;

    log.set("retention.ms", "3600000").await;
    log.await_offset(EARLIEST, 1024).await;
    await_bucket_below(&minio, 1400).await;
    log.assert_holds_from(1024).await;

    // The limit covers both tiers, and counts a record that is in both tiers only once.
    log.set("retention.bytes", &(512 * KIB).to_string()).await;
    log.await_offset(EARLIEST, log.end() - 512 - 72).await;
    await_bucket_below(&minio, 700).await;
    let start = log.offset(EARLIEST).await;
    assert!(log.end() - start >= 496, "retention.bytes left only {start}..{}", log.end());
    log.assert_holds_from(start).await;

    // All records of an idle topic expire, and new records continue from the same offset.
    log.set("retention.ms", "1").await;
    log.await_offset(EARLIEST, log.end()).await;
    await_bucket_below(&minio, 48).await;
    log.set(FOREVER.0, FOREVER.1).await;
    let start = log.end();
    log.fill(&mut rng, recently_ms, 256).await;
    evict(&esker, &log).await;
    log.assert_holds_from(start).await;

    client.delete_topic(&log.topic).await.unwrap();
    await_bucket_below(&minio, 48).await;
    Log::create(&client, "events", SETTINGS).await.assert_holds_from(0).await;
    esker.assert_quiet();
}

#[tokio::test]
async fn the_default_store_is_a_directory() {
    let (mut esker, client, mut rng) = start(Esker::new()).await;
    let mut log = Log::create(&client, "events", SETTINGS).await;
    log.fill(&mut rng, LONG_AGO_MS, 512).await;
    evict(&esker, &log).await;
    esker.assert_quiet();

    esker.kill();
    esker.restart().await;
    assert_eq!(log.offset(EARLIEST_LOCAL).await, log.end());
    log.assert_holds_from(0).await;
    assert_timestamp_lookups_are_exact(&log, 0, &mut rng).await;
}

#[tokio::test]
async fn without_a_store_everything_stays_on_the_disk() {
    let (mut esker, client, mut rng) = start(Esker::new().flag("--object-store", "none")).await;
    let settings = vec![("remote.storage.enable".to_owned(), "true".to_owned())];
    let tiered = client.create_topic("tiered", &NewTopic { settings, ..NewTopic::default() }).await;
    assert_eq!(tiered.unwrap_err().code(), Some(ResponseError::InvalidConfig));

    let mut log = Log::create(&client, "events", &[FOREVER, SMALL_SEGMENTS]).await;
    log.fill(&mut rng, LONG_AGO_MS, 3072).await;
    assert_eq!((log.offset(EARLIEST_LOCAL).await, log.offset(LATEST_TIERED).await), (0, -1));
    log.assert_holds_from(0).await;
    assert_timestamp_lookups_are_exact(&log, 0, &mut rng).await;

    log.set("retention.ms", "3600000").await;
    log.await_offset(EARLIEST, log.end()).await;
    esker.assert_quiet();
}
