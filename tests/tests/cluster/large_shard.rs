//! A shard that is larger than a chunk of a snapshot, and than a segment of its log.

use std::path::PathBuf;

use esker_client::{Client, Positions};
use esker_metadata::catalog::shard_of;
use esker_tests::{
    Esker, Process, WAIT_LIMIT, assert_has, eventually, files_under, flip_bit, http, largest_file,
};

use crate::cluster::{Cluster, others};
use crate::log::create_topic;

const TOPIC: &str = "events";
const PARTITIONS: i32 = 16;
/// Their offsets take 6 MiB.
const GROUPS: usize = 96;
const SHARD: &str = "groups-0";

fn groups() -> Vec<String> {
    let names = (0..).map(|number: u32| format!("readers-{number}"));
    names.filter(|name| shard_of(name) == 0).take(GROUPS).collect()
}

/// The partitions are empty, and a restore would move a later offset back. So only the metadata tells
/// one round of commits from another.
fn positions(round: u32) -> Positions {
    let position = |index| ((TOPIC.to_owned(), index), (0, format!("{round:m>4096}")));
    (0..PARTITIONS).map(position).collect()
}

async fn connect(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

async fn commit(client: &Client, groups: &[String], round: u32) {
    for group in groups {
        client.commit_positions(group, &positions(round)).await.unwrap();
    }
}

/// The first group has the commit of `last_round`, and all others that of round 1.
async fn assert_committed(client: &Client, last_round: u32) {
    for (number, group) in groups().iter().enumerate() {
        let expected = positions(if number == 0 { last_round } else { 1 });
        assert!(client.positions(group).await.unwrap() == expected, "{group} has other offsets");
    }
}

fn log_directory(node: &Esker) -> PathBuf {
    node.data_directory().join("logs").join(SHARD)
}

fn files_of(node: &Esker, kind: &str) -> Vec<(String, u64)> {
    let mut files = files_under(&log_directory(node));
    files.retain(|(name, _)| name.ends_with(kind));
    files
}

/// Waits until the shard is in a snapshot file, and its log's first segment is gone.
async fn await_eviction(node: &Esker) {
    eventually("the shard's log is evicted", async || {
        let has_first =
            files_of(node, ".segment").iter().any(|it| it.0.starts_with("000000000000"));
        !has_first && matches!(files_of(node, ".snapshot")[..], [(_, size)] if size > 3 << 20)
    })
    .await;
}

async fn flush(client: &Client) {
    client.tier_flush(None).await.complete().unwrap();
}

async fn store_bytes(node: &Esker, operation: &str) -> f64 {
    let page = http::get(&node.http_address(), "/metrics").await.unwrap().body;
    let name = format!("esker_store_bytes_total{{operation=\"{operation}\"}} ");
    page.lines().find_map(|line| line.strip_prefix(name.as_str())).unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_small_change_costs_little_and_survives_a_restart_and_a_restore() {
    let mut node = Esker::new().start().await;
    let client = connect(&node).await;
    create_topic(&client, TOPIC, PARTITIONS, &[]).await;
    commit(&client, &groups(), 1).await;
    await_eviction(&node).await;
    // A new term begins with a whole document, whatever was published while the shard grew.
    assert!(node.terminate().await.success());
    node.restart().await;
    let client = connect(&node).await;
    commit(&client, &groups()[..1], 2).await;
    flush(&client).await;

    let (snapshots, before) = (files_of(&node, ".snapshot"), store_bytes(&node, "put").await);
    let state_files = files_of(&node, ".state");
    commit(&client, &groups()[..1], 3).await;
    flush(&client).await;
    let uploaded = store_bytes(&node, "put").await - before;
    assert!(uploaded < 1e6, "{uploaded} bytes were uploaded");
    eventually("a checkpoint is written", async || files_of(&node, ".state") != state_files).await;
    node.kill();
    assert_eq!(files_of(&node, ".snapshot"), snapshots);
    node.restart().await;
    assert_committed(&connect(&node).await, 3).await;
    node.kill();

    let store = format!("file://{}", node.data_directory().join("objects").display());
    let restored = Esker::new().flag("--object-store", &store);
    let mut restore = restored.command(&["restore", "--take-over", "--object-store", &store]);
    Process::run(restore.arg("--data-dir").arg(restored.data_directory()), "").await;
    let restored = restored.start().await;
    let client = connect(&restored).await;
    assert_committed(&client, 3).await;
    assert_eq!(files_of(&restored, ".snapshot").len(), 1);
}

/// It has the commits of rounds 1 and 2, and so has the bucket.
async fn stopped_lone_node() -> Esker {
    let mut node = Esker::new().start().await;
    let client = connect(&node).await;
    create_topic(&client, TOPIC, PARTITIONS, &[]).await;
    commit(&client, &groups(), 1).await;
    await_eviction(&node).await;
    commit(&client, &groups()[..1], 2).await;
    flush(&client).await;
    assert!(node.terminate().await.success());
    node
}

#[tokio::test]
async fn a_lone_node_that_was_stopped_continues_from_its_checkpoint_without_the_log() {
    let mut node = stopped_lone_node().await;
    for (name, _) in files_of(&node, ".segment") {
        std::fs::remove_file(log_directory(&node).join(name)).unwrap();
    }
    node.restart().await;
    assert_committed(&connect(&node).await, 2).await;
}

#[tokio::test]
async fn a_lone_node_reads_a_lost_shard_from_the_bucket_only_once_the_loss_is_accepted() {
    let mut node = stopped_lone_node().await;
    flip_bit(&largest_file(&log_directory(&node), "snapshot"));
    node.restart().await;
    let message = "there is no other copy of the groups' last commits";
    eventually("the shard is offline", async || node.log().contains(message)).await;
    let read = store_bytes(&node, "get").await;
    assert!(read < 1e6, "{read} bytes were read");

    std::fs::write(log_directory(&node).join("accept-loss"), "").unwrap();
    assert_committed(&connect(&node).await, 2).await;
}

#[tokio::test]
async fn a_replica_with_a_damaged_snapshot_file_is_sent_the_shard_and_can_lead() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    create_topic(&client, TOPIC, PARTITIONS, &[]).await;
    commit(&client, &groups(), 1).await;
    for node in cluster.nodes.values() {
        await_eviction(node).await;
    }
    let [first, second] = others(cluster.coordinator(&groups()[0]).await);
    let leader = 6 - first - second;

    cluster.kill(&[first]);
    commit(&cluster.client(leader).await, &groups()[..1], 2).await;
    let client = cluster.client(leader).await;
    eventually("the catalog and the shards are under-replicated", async || {
        client.cluster_status().await.unwrap().under_replicated_coordinators.len() == 5
    })
    .await;
    let status = cluster.nodes[&leader].run(&["cluster", "status"]).await;
    assert_has(&status, "5 under-replicated (catalog, groups-0, ");

    let damaged = largest_file(&log_directory(&cluster.nodes[&first]), "snapshot");
    flip_bit(&damaged);
    cluster.restart(&[first]).await;
    eventually("the damaged file is replaced", async || {
        !damaged.exists() && files_of(&cluster.nodes[&first], ".snapshot").len() == 1
    })
    .await;
    // Only the repaired replica has the next commit, once the leader is gone. So it must lead.
    cluster.kill(&[second]);
    commit(&cluster.client(leader).await, &groups()[..1], 3).await;
    cluster.kill(&[leader]);
    let client = cluster.client(first).await;
    eventually("the catalog and the shards have no leader", async || {
        client.cluster_status().await.unwrap().leaderless_coordinators.len() == 5
    })
    .await;
    cluster.spawn(&[second]);
    cluster.await_ready(&[second]).await;
    assert_committed(&cluster.client(first).await, 3).await;
    cluster.restart(&[leader]).await;
    cluster.finish();
}
