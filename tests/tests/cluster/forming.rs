//! How a cluster forms, and which nodes it rejects.

use std::collections::BTreeSet;

use esker_client::{Client, NewTopic, Offsets};
use esker_tests::{Esker, Minio, Process, eventually, tools};
use fastrand::Rng;
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::log::{FOREVER, LONG_AGO_MS, Log, create_topic};
use crate::wait::{expect, until};

#[tokio::test]
async fn initial_nodes_start_in_any_order() {
    for order in [[3, 2, 1], [2, 1, 3], [1, 3, 2]] {
        let mut cluster = Cluster::unstarted().await;
        for id in order {
            cluster.spawn(&[id]);
            let node = cluster.node(id);
            eventually(&format!("node {id} listens for peers"), async || {
                node.process().assert_running();
                TcpStream::connect(node.peer_address()).await.is_ok()
            })
            .await;
        }
        cluster.await_ready(&INITIAL_NODES).await;
        let status = cluster.await_health().await;
        assert_eq!(status.nodes.iter().map(|node| node.id).collect::<Vec<_>>(), INITIAL_NODES);
        for id in INITIAL_NODES {
            let node_status = cluster.client(id).await.cluster_status().await.unwrap();
            assert_eq!(
                node_status.cluster_id, status.cluster_id,
                "node {id}, in the order {order:?}"
            );
        }

        let mut log = Log::create(&cluster.client(order[0]).await, "events", &[FOREVER]).await;
        cluster
            .await_partitions(&log.topic, "is on all three", |partition| {
                partition.in_sync.len() == 3
            })
            .await;
        log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 8).await;
        log.assert_holds_from(0).await;
        cluster.finish();
    }
}

async fn assert_rejected(mut node: Esker, cause: &str) {
    node.spawn();
    let status = node.process().wait().await;
    let message = node.process().stderr();
    assert!(status.code().is_some_and(|code| code != 0), "{status}: {message}");
    assert!(message.contains(cause), "{cause:?} is not in {message:?}");
    assert_eq!(message.lines().count(), 1, "{message}");
    assert_eq!(node.process().stdout(), "", "the rejected node reported ready");
}

#[tokio::test]
async fn misconfigured_nodes_are_rejected_with_the_reason() {
    let mut cluster = Cluster::start().await;
    let seeds = cluster.seeds.join(",");
    let with_prefix = |prefix: &str| {
        let node = Esker::new().variable("AWS_ENDPOINT_URL", &cluster.minio.endpoint());
        node.flag("--object-store", &format!("{}-{prefix}", cluster.minio.url()))
    };

    cluster.log_step("a node of another cluster");
    let mut foreign_node = with_prefix("foreign").flag("--node-id", "7").start().await;
    assert!(foreign_node.terminate().await.success());
    let peer_address = foreign_node.peer_address();
    let foreign_node = foreign_node.flag("--peer-listen", &peer_address).flag("--seeds", &seeds);
    assert_rejected(foreign_node, "another cluster").await;

    cluster.log_step("a second node 2");
    let duplicate = Esker::new().on(&cluster.minio).in_cluster(2, &seeds);
    assert_rejected(duplicate, "is held by a live node").await;

    cluster.log_step("a node with another prefix");
    assert_rejected(with_prefix("mistyped").in_cluster(5, &seeds), "another object store").await;

    cluster.log_step("a node whose bucket has the same name, at another endpoint");
    let other_minio = Minio::start().await;
    let wrong_endpoint = Esker::new().on(&other_minio).in_cluster(6, &seeds);
    assert_rejected(wrong_endpoint, "another object store").await;

    // The rejected nodes have left no trace, and a correctly configured node can join.
    cluster.await_health().await;
    cluster.join(4, Esker::new()).await;
    create_topic(&cluster.client(4).await, "spread", 4, &[]).await;
    let leaders = cluster.settled_leaders("spread").await;
    assert_eq!(BTreeSet::from_iter(leaders), [1, 2, 3, 4].into());
    cluster.finish();
}

#[tokio::test]
async fn one_node_grows_into_three_with_its_data() {
    let (minio, mut rng) = (Minio::start().await, Rng::with_seed(1));
    let mut first = Esker::new().on(&minio).start().await;
    let client = Client::connect(&first.bootstrap()).await.unwrap();
    let mut log = Log::create(&client, "events", &[FOREVER]).await;
    log.fill(&mut rng, LONG_AGO_MS, 64).await;
    first.run(&["tier", "flush"]).await;
    log.fill(&mut rng, LONG_AGO_MS, 64).await;
    create_topic(&client, "wide", 5, &[]).await;
    let single_replica = NewTopic { partitions: Some(1), replicas: Some(1), ..NewTopic::default() };
    client.create_topic("lone", &single_replica).await.unwrap();
    let offsets = Offsets::from([(0, 17)]);
    client.commit("readers", &log.topic, &offsets).await.unwrap();
    let cluster_id = client.cluster_status().await.unwrap().cluster_id;
    assert!(first.terminate().await.success());

    let initial_nodes = [first, Esker::new().on(&minio), Esker::new().on(&minio)];
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    for topic in [&log.topic, "wide"] {
        cluster
            .await_partitions(topic, "has grown to three replicas", |partition| {
                partition.in_sync.len() == 3
            })
            .await;
    }
    assert_eq!(cluster.await_health().await.cluster_id, cluster_id);

    cluster.run(&["cluster", "rebalance"]).await;
    until("each node leads at least two of the seven partitions", async || {
        let mut leaders = Vec::new();
        for topic in [&log.topic, "wide", "lone"] {
            leaders.extend(cluster.settled_leaders(topic).await);
        }
        let led = |leaders: &[i32], id| leaders.iter().filter(|&&leader| leader == id).count();
        expect(leaders, |leaders| INITIAL_NODES.into_iter().all(|id| led(leaders, id) >= 2))
    })
    .await;
    cluster
        .await_partitions("lone", "keeps its one replica", |partition| {
            partition.replicas.len() == 1
        })
        .await;

    // The new nodes have all the data, so the cluster works without node 1.
    cluster.kill(&[1]);
    log.client = cluster.client(2).await;
    log.assert_holds_from(0).await;
    assert_eq!(log.client.committed("readers").await.unwrap()[&log.topic], offsets);
    log.fill(&mut rng, LONG_AGO_MS, 8).await;
    log.client.create_topic("later", &NewTopic::default()).await.unwrap();
    cluster.restart(&[1]).await;
    cluster.finish();
}

#[tokio::test]
async fn the_demo_kills_a_leader_and_loses_nothing() {
    let (scratch, mut demo) = (TempDir::new().unwrap(), tools::esker());
    demo.env("TMPDIR", scratch.path()).args(["demo", "--nodes", "3", "--size", "4MiB"]);
    let output = Process::run(&mut demo, "").await;
    for part in ["died after", "records are there, each once and in order", "All is cleaned up"] {
        assert!(output.contains(part), "{part:?} is not in:\n{output}");
    }
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0, "the demo left files behind");
}
