//! Nodes that start from older copies of their disks.

use esker_client::NewTopic;
use esker_tests::{Snapshot, eventually};
use fastrand::Rng;

use crate::cluster::{Cluster, FOUNDERS};
use crate::log::{FOREVER, LONG_AGO_MS, Log};

fn snapshot(cluster: &mut Cluster, id: i32) -> Snapshot {
    let node = cluster.node(id);
    node.process().pause();
    let snapshot = Snapshot::take(&node.data_directory());
    node.process().resume();
    snapshot
}

#[tokio::test]
async fn the_only_replica_of_a_partition_goes_on_from_the_bucket() {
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
    // The snapshot has no log at all of the last of these.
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
    let old_disks = FOUNDERS.map(|id| snapshot(&mut cluster, id));
    log.fill(&mut rng, LONG_AGO_MS, 16).await;
    cluster.run(&["tier", "flush"]).await;
    cluster.kill(&FOUNDERS);
    old_disks.iter().for_each(Snapshot::put_back_as_copy);

    cluster.spawn(&FOUNDERS);
    eventually("no majority is left", async || {
        let refusals = cluster.nodes.values().filter(|it| it.log().contains("`esker restore`"));
        refusals.count() >= 2
    })
    .await;
}
