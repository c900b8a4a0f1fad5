//! Nodes reach their `--disk-limit`, alone or as a majority.

use esker_client::Partition;
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Process, WAIT_LIMIT, eventually, files_under, tools};
use fastrand::Rng;
use kafka_protocol::ResponseError::KafkaStorageError;
use tokio::time::timeout;

use crate::cluster::{Cluster, others};
use crate::log::{Entry, FOREVER, LATEST, LONG_AGO_MS, Log, NO_UNDO, batch, fetch_request};
use crate::wait::{expect, until};

/// Four records make a MiB, and three fill a segment.
const RECORD_BYTES: usize = 256 << 10;
const SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");
const UNTIERED: (&str, &str) = ("remote.storage.enable", "false");

/// Returns the log, and its preferred leader.
async fn create_log(cluster: &Cluster, settings: &[(&str, &str)]) -> (Log, i32) {
    let log = Log::create(&cluster.client(1).await, "events", settings).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    (log, leader)
}

async fn restart_with_limit(cluster: &mut Cluster, id: i32, limit: &str) {
    cluster.kill(&[id]);
    let node = cluster.nodes.remove(&id).unwrap().flag("--disk-limit", limit);
    cluster.nodes.insert(id, node);
    cluster.restart(&[id]).await;
}

async fn write(log: &mut Log, rng: &mut Rng, records: usize) {
    for _ in 0..records {
        log.append(Compression::None, vec![Entry::random(rng, LONG_AGO_MS, RECORD_BYTES)]).await;
    }
}

/// Writes 12 records, which are 3 MiB, and kills a follower that has them. Returns the follower.
async fn fill_and_kill_follower(cluster: &mut Cluster, log: &mut Log, leader: i32) -> i32 {
    let [follower, _] = others(leader);
    write(log, &mut Rng::with_seed(2), 12).await;
    eventually("the follower has the records", async || records_on_disk(cluster, follower) == 12)
        .await;
    cluster.kill(&[follower]);
    follower
}

/// Starts a stopped node with a limit that it has exceeded, so the cluster does not become healthy.
async fn start_full(cluster: &mut Cluster, id: i32, limit: &str) {
    let node = cluster.nodes.remove(&id).unwrap().flag("--disk-limit", limit);
    cluster.nodes.insert(id, node.start().await);
}

/// How many records' worth of segments a node has.
fn records_on_disk(cluster: &Cluster, id: i32) -> u64 {
    let files = files_under(&cluster.nodes[&id].data_directory().join("logs"));
    let segments = files.iter().filter(|(name, _)| name.ends_with(".segment"));
    segments.map(|(_, size_bytes)| size_bytes).sum::<u64>() / RECORD_BYTES as u64
}

async fn await_out_of_sync(cluster: &Cluster, log: &Log, id: i32) {
    let is_left_out = |partition: &Partition| {
        partition.leader.is_some_and(|leader| leader != id)
            && partition.in_sync.len() == 2
            && !partition.in_sync.contains(&id)
    };
    cluster.await_partitions(&log.topic, "goes on without the full node", is_left_out).await;
}

async fn await_finding(cluster: &Cluster, words: &str) {
    until(&format!("doctor says that {words}"), async || {
        let mut doctor = tools::esker();
        doctor.args(["doctor", "--json", "--bootstrap", &cluster.addresses.join(",")]);
        let mut doctor = Process::spawn(&mut doctor);
        doctor.wait().await;
        expect(doctor.stdout(), |findings| findings.contains(words))
    })
    .await;
}

#[tokio::test]
async fn a_full_leader_hands_over_and_catches_up_after_a_truncation() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let settings = [FOREVER, UNTIERED, SEGMENTS, ("min.insync.replicas", "2")];
    let (mut log, full) = create_log(&cluster, &settings).await;
    restart_with_limit(&mut cluster, full, "6MiB").await;
    cluster.settled_leaders(&log.topic).await;

    write(&mut log, &mut rng, 28).await;
    await_out_of_sync(&cluster, &log, full).await;
    let held = records_on_disk(&cluster, full);
    write(&mut log, &mut rng, 6).await;
    await_finding(&cluster, &format!("node {full} is full, so its replicas are out of sync")).await;
    assert!(records_on_disk(&cluster, full) <= held + 1, "the full node still takes records");
    await_out_of_sync(&cluster, &log, full).await;
    log.assert_holds_from(0).await;

    // The full node has records beyond this offset, so Raft sends it no snapshot. And it has no room
    // for the entries before the truncation's own.
    assert_eq!(log.client.truncate(&log.topic, 0, 18).await, Ok(18));
    assert_eq!(cluster.settled_leaders(&log.topic).await, [full]);
    log.assert_holds_from(18).await;
    cluster.finish();
}

#[tokio::test]
async fn a_full_follower_catches_up_after_an_upload() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let (mut log, leader) = create_log(&cluster, &[FOREVER, SEGMENTS]).await;
    let [full, _] = others(leader);
    restart_with_limit(&mut cluster, full, "2MiB").await;

    write(&mut log, &mut rng, 12).await;
    await_out_of_sync(&cluster, &log, full).await;
    write(&mut log, &mut rng, 4).await;

    log.client.tier_flush(Some(&log.topic)).await.complete().unwrap();
    cluster.settled_leaders(&log.topic).await;
    assert!(records_on_disk(&cluster, full) < 8, "the follower is still over its limit");
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn without_a_majority_that_has_room_producers_are_refused_and_truncation_works() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let (mut log, leader) = create_log(&cluster, &[FOREVER, UNTIERED, SEGMENTS]).await;
    let [first, second] = others(leader);
    restart_with_limit(&mut cluster, first, "1MiB").await;
    restart_with_limit(&mut cluster, second, "5MiB").await;
    cluster.settled_leaders(&log.topic).await;
    write(&mut log, &mut rng, 8).await;
    await_out_of_sync(&cluster, &log, first).await;
    let held = records_on_disk(&cluster, first);

    let node = cluster.connection(leader).await;
    let error = until("the leader refuses a producer", async || {
        let entries = [Entry::random(&mut rng, LONG_AGO_MS, RECORD_BYTES)];
        let reply = node.produce(&log.topic, 0, -1, batch(Builder::new(), &entries)).await;
        let outcome = reply.unwrap().await;
        log.entries.extend(entries.into_iter().filter(|_| outcome.is_ok()));
        outcome.err().ok_or_else(|| format!("the leader accepted record {}", log.end()))
    })
    .await;
    assert_eq!((error.code(), error.is_retriable()), (Some(KafkaStorageError), true));
    assert!(error.to_string().contains(&format!("node {second} is full")), "{error}");
    await_finding(&cluster, "refuses the producers of").await;
    assert!(records_on_disk(&cluster, first) <= held + 1, "the node that filled first took more");
    log.assert_holds_from(0).await;

    let start = log.client.truncate(&log.topic, 0, LATEST).await.unwrap();
    log.fill(&mut rng, LONG_AGO_MS, 8).await;
    cluster.settled_leaders(&log.topic).await;
    log.assert_holds_from(start).await;
    cluster.finish();
}

#[tokio::test]
async fn a_follower_serves_no_fetch_until_its_log_has_caught_up_with_its_state() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let (mut log, leader) = create_log(&cluster, &[FOREVER, UNTIERED, SEGMENTS, NO_UNDO]).await;
    let full = fill_and_kill_follower(&mut cluster, &mut log, leader).await;
    start_full(&mut cluster, full, "1MiB").await;
    let is_full = async || cluster.nodes[&full].log().contains("the disk is full");
    eventually("the follower is full", is_full).await;
    await_out_of_sync(&cluster, &log, full).await;
    write(&mut log, &mut rng, 24).await;

    // The follower learns of this only from its leader's state, and stays full.
    assert_eq!(log.client.truncate(&log.topic, 0, 6).await, Ok(6));
    eventually("the follower evicts", async || records_on_disk(&cluster, full) < 12).await;

    // For a moment, the next leader counts the follower as in sync. So the polls have no pause.
    let (node, request) = (cluster.connection(full).await, fetch_request(&log.topic, 0, 6));
    cluster.kill(&[leader]);
    let first_high_watermark = timeout(WAIT_LIMIT, async {
        loop {
            let mut response = node.call(&request).await.unwrap();
            let answer = response.responses.remove(0).partitions.remove(0);
            if answer.error_code == 0 {
                break answer.high_watermark;
            }
        }
    });
    assert_eq!(first_high_watermark.await, Ok(log.end()));
    cluster.nodes.remove(&leader);
    cluster.finish();
}

#[tokio::test]
async fn a_node_that_starts_full_takes_no_records() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let (mut log, leader) = create_log(&cluster, &[FOREVER, UNTIERED, SEGMENTS]).await;
    let full = fill_and_kill_follower(&mut cluster, &mut log, leader).await;
    write(&mut log, &mut rng, 8).await;

    start_full(&mut cluster, full, "2MiB").await;
    await_finding(&cluster, &format!("node {full} is full, so its replicas are out of sync")).await;
    assert_eq!(records_on_disk(&cluster, full), 12);
    cluster.finish();
}
