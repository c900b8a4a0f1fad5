//! Nodes that start from older copies of their disks.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use esker_client::NewTopic;
use esker_tests::{Snapshot, eventually};
use fastrand::Rng;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{FOREVER, LONG_AGO_MS, Log};

fn snapshot(cluster: &mut Cluster, id: i32) -> Snapshot {
    let node = cluster.node(id);
    node.process().pause();
    let snapshot = Snapshot::take(&node.data_directory());
    node.process().resume();
    snapshot
}

/// Writes until a node has saved its progress several times.
async fn write_for_a_while(cluster: &mut Cluster, log: &mut Log, watched: i32) {
    let file = cluster.node(watched).data_directory().join("progress.0");
    let (mut rng, mut seen) = (Rng::with_seed(1), BTreeSet::new());
    let began = Instant::now();
    eventually("the node has saved its progress three times", async || {
        log.fill(&mut rng, LONG_AGO_MS, 8).await;
        seen.extend(fs::read(&file).ok());
        // A release that saves no progress file must fail on the records that it loses, not by
        // timing out here.
        seen.len() > 3 || (seen.is_empty() && began.elapsed().as_secs() > 5)
    })
    .await;
}

#[tokio::test]
async fn a_rolled_back_voter_elects_no_leader_that_lacks_acknowledged_records() {
    let mut cluster = Cluster::start().await;
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    let [rolled_back, behind] = others(leader);
    let old_disk = snapshot(&mut cluster, rolled_back);
    write_for_a_while(&mut cluster, &mut log, behind).await;

    // With the vote of `rolled_back`, `behind` would lead without these records.
    cluster.kill(&[behind]);
    log.client = cluster.client(leader).await;
    log.fill(&mut Rng::with_seed(2), LONG_AGO_MS, 64).await;
    cluster.kill(&[leader, rolled_back]);
    old_disk.put_back_in_place();

    cluster.spawn(&[rolled_back, behind]);
    eventually("the rollback is noticed, or the two elect leaders", async || {
        cluster.nodes[&rolled_back].log().contains("older than its peers remember")
            || !cluster.node(behind).process().stdout().is_empty()
    })
    .await;
    // An election would be over in well under this time.
    tokio::time::sleep(Duration::from_secs(3)).await;

    cluster.restart(&[leader]).await;
    cluster.settled_leaders(&log.topic).await;
    log.assert_holds_from(0).await;

    // The rolled-back node counts as a voter again.
    cluster.kill(&[leader]);
    log.client = cluster.client(rolled_back).await;
    log.fill(&mut Rng::with_seed(3), LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    cluster.node(rolled_back).assert_no_crash();
}

#[tokio::test]
async fn a_rolled_back_sole_replica_recovers_from_the_bucket() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let client = cluster.client(1).await;
    let create = async |name: &str| {
        let settings = [(FOREVER.0.to_owned(), FOREVER.1.to_owned())].into();
        let topic = NewTopic { partitions: Some(1), replicas: Some(1), settings };
        client.create_topic(name, &topic).await.unwrap();
        Log { client: client.with_own_connections(), topic: name.to_owned(), entries: Vec::new() }
    };
    let mut logs = vec![create("events").await];
    let holder = cluster.settled_leaders("events").await[0];
    logs[0].fill(&mut rng, LONG_AGO_MS, 16).await;
    let old_disk = snapshot(&mut cluster, holder);
    // Create topics until one lands on `holder`. The snapshot has no log at all for that topic.
    while logs.len() < 2 {
        let name = format!("later-{}", rng.u32(..));
        let log = create(&name).await;
        if cluster.settled_leaders(&name).await[0] == holder {
            logs.push(log);
        }
    }
    for log in &mut logs {
        log.fill(&mut rng, LONG_AGO_MS, 16).await;
    }
    cluster.run(&["tier", "flush"]).await;

    cluster.kill(&[holder]);
    old_disk.put_back_as_copy();
    cluster.restart(&[holder]).await;
    for log in &mut logs {
        log.fill(&mut rng, LONG_AGO_MS, 16).await;
    }
    for command in ["flush", "gc", "verify"] {
        cluster.run(&["tier", command]).await;
    }
    for log in &logs {
        log.assert_holds_from(0).await;
    }
    cluster.finish();
}

#[tokio::test]
async fn a_cluster_whose_disks_were_all_rolled_back_refuses_to_run() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    log.fill(&mut rng, LONG_AGO_MS, 16).await;
    let old_disks = INITIAL_NODES.map(|id| snapshot(&mut cluster, id));
    log.fill(&mut rng, LONG_AGO_MS, 16).await;
    cluster.run(&["tier", "flush"]).await;
    cluster.kill(&INITIAL_NODES);
    old_disks.iter().for_each(Snapshot::put_back_as_copy);

    cluster.spawn(&INITIAL_NODES);
    eventually("no majority is left", async || {
        let refusals = cluster.nodes.values().filter(|node| node.log().contains("`esker restore`"));
        refusals.count() >= 2
    })
    .await;
}
