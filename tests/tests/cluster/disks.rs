//! One replica's disk is damaged, or has lost a log.

use std::fs;

use esker_client::NewTopic;
use esker_tests::{eventually, flip_bit, largest_file};
use fastrand::Rng;

use crate::cluster::{Cluster, others};
use crate::log::{FOREVER, LATEST, LONG_AGO_MS, Log};

#[tokio::test]
async fn a_replica_whose_directory_has_gone_does_not_vote() {
    let mut cluster = Cluster::start().await;
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    let [damaged, behind] = others(leader);

    // With the vote of `damaged`, `behind` would lead without these records.
    cluster.kill(&[behind]);
    log.client = cluster.client(leader).await;
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 256).await;
    cluster.kill(&[leader, damaged]);
    let segment = largest_file(&cluster.node(damaged).data_directory(), "segment");
    let directory = segment.parent().unwrap().to_owned();
    fs::remove_dir_all(&directory).unwrap();

    // These two nodes are a majority for every other Raft group.
    cluster.spawn(&[damaged, behind]);
    cluster.await_ready(&[behind]).await;
    let (node, warning) = (&cluster.nodes[&damaged], format!("{} is damaged", directory.display()));
    eventually("the log names the directory", async || node.log().contains(&warning)).await;
    let client = cluster.client(behind).await;
    client.create_topic("later", &NewTopic::default()).await.unwrap();
    assert_eq!(client.topic(&log.topic).await.unwrap().partitions[0].leader, None);
    assert!(!directory.exists(), "the replica was recreated empty");

    cluster.spawn(&[leader]);
    log.assert_holds_from(0).await;
    cluster.settled_leaders(&log.topic).await;
    cluster.finish();
}

#[tokio::test]
async fn a_damaged_replica_is_repaired_from_its_peers() {
    let mut cluster = Cluster::start().await;
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    let victim = cluster.settled_leaders(&log.topic).await[0];
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 256).await;
    let data = cluster.node(victim).data_directory();
    let segment = || largest_file(&data, "segment");
    let await_repairs = async |cluster: &Cluster, count| {
        let repairs = || cluster.nodes[&victim].log().matches("the damage is repaired").count();
        eventually(&format!("repair {count} is done"), async || repairs() >= count).await;
        // The repaired node leads again, so the read below comes from its own files.
        cluster.settled_leaders(&log.topic).await;
        log.assert_holds_from(0).await;
    };

    flip_bit(&segment());
    await_repairs(&cluster, 1).await;

    cluster.kill(&[victim]);
    fs::File::options().write(true).open(segment()).unwrap().set_len(100_000).unwrap();
    fs::remove_file(largest_file(segment().parent().unwrap(), "state")).unwrap();
    cluster.restart(&[victim]).await;
    await_repairs(&cluster, 2).await;
    cluster.finish();
}

#[tokio::test]
async fn a_follower_that_is_stuck_at_damage_gets_a_snapshot_once_those_records_are_deleted() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let settings = [FOREVER, ("remote.storage.enable", "false")];
    let mut log = Log::create(&cluster.client(1).await, "events", &settings).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    let [other, behind] = others(leader);
    cluster.kill(&[behind]);
    log.client = cluster.client(leader).await;
    log.fill(&mut rng, LONG_AGO_MS, 256).await;
    for id in [other, leader] {
        flip_bit(&largest_file(&cluster.node(id).data_directory(), "segment"));
    }
    cluster.restart(&[behind]).await;
    let has_found_damage = async || cluster.nodes[&leader].log().contains("there is no good copy");
    eventually("the leader has found the damage", has_found_damage).await;

    let start = log.client.truncate(&log.topic, 0, LATEST).await.unwrap();
    cluster.settled_leaders(&log.topic).await;
    cluster.kill(&[other]);
    log.fill(&mut rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(start).await;
    cluster.restart(&[other]).await;
    cluster.finish();
}
