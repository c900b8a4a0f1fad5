//! An idle partition's replicas give up their Raft instances, and nothing that clients see changes.

use esker_tests::{Esker, Minio, http};
use fastrand::Rng;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{FOREVER, LONG_AGO_MS, Log};
use crate::wait::{expect, until};

const WAKES: &str = "esker_replica_wakes_total";
const ELECTIONS: &str = "esker_elections_total";

/// Without a canary, the test's partition is the only one.
async fn start(settings: &[(&str, &str)]) -> (Cluster, Log, i32) {
    let minio = Minio::start().await;
    let nodes = INITIAL_NODES.map(|_| Esker::new().on(&minio).flag("--canary-interval", "0s"));
    let mut cluster = Cluster::of(minio, nodes);
    cluster.restart(&INITIAL_NODES).await;
    let mut log = Log::create(&cluster.client(1).await, "quiet", settings).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    // Enough entries that a leader needs several probes to find its followers' ends.
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 512).await;
    (cluster, log, leader)
}

async fn sum(cluster: &Cluster, ids: &[i32], series: &str) -> u64 {
    let mut sum = 0;
    for id in ids {
        let page = http::get(&cluster.nodes[id].http_address(), "/metrics").await.unwrap().body;
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        sum += value.unwrap().parse::<u64>().unwrap();
    }
    sum
}

async fn await_dormancy(cluster: &Cluster, ids: &[i32]) {
    until("the replicas are dormant", async || {
        let count = sum(cluster, ids, "esker_dormant_replicas").await;
        expect(count, |count| *count == ids.len() as u64)
    })
    .await;
}

#[tokio::test]
async fn reads_wake_no_replica_and_a_write_needs_no_election() {
    let (cluster, mut log, leader) = start(&[FOREVER]).await;
    // The second time, the flush has released the whole log.
    for seed in [2, 3] {
        await_dormancy(&cluster, &INITIAL_NODES).await;
        let wakes = sum(&cluster, &INITIAL_NODES, WAKES).await;
        let elections = sum(&cluster, &[leader], ELECTIONS).await;
        log.assert_holds_from(0).await;
        assert_eq!(cluster.settled_leaders(&log.topic).await, [leader]);
        assert_eq!(sum(&cluster, &INITIAL_NODES, WAKES).await, wakes);

        log.fill(&mut Rng::with_seed(seed), LONG_AGO_MS, 8).await;
        assert!(sum(&cluster, &INITIAL_NODES, WAKES).await >= wakes + 2);
        assert_eq!(cluster.settled_leaders(&log.topic).await, [leader]);
        assert_eq!(sum(&cluster, &[leader], ELECTIONS).await, elections);
        cluster.run(&["tier", "flush"]).await;
    }
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn dormant_replicas_catch_a_follower_up_and_replace_a_lost_leader() {
    let (mut cluster, mut log, leader) =
        start(&[FOREVER, ("remote.storage.enable", "false")]).await;
    let [absent, present] = others(leader);
    cluster.kill(&[absent]);
    log.fill(&mut Rng::with_seed(2), LONG_AGO_MS, 8).await;
    await_dormancy(&cluster, &[leader, present]).await;
    cluster.restart(&[absent]).await;
    await_dormancy(&cluster, &INITIAL_NODES).await;

    cluster.kill(&[leader]);
    log.client = cluster.client(present).await;
    log.assert_holds_from(0).await;
    cluster.restart(&[leader]).await;
    assert_eq!(cluster.settled_leaders(&log.topic).await, [leader]);
    log.fill(&mut Rng::with_seed(3), LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    cluster.finish();
}
