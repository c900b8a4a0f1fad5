//! Moving replicas and leaders, with Esker's commands and with Kafka's tools.

use esker_api_types::operator::ClusterStatus;
use esker_client::NewTopic;
use esker_tests::{Esker, Process, tools};
use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::faults::under_load;
use crate::load::TOPIC;
use crate::log::{FOREVER, LONG_AGO_MS, Log, create_topic};
use crate::wait::{expect, until};

const REASSIGN: &str = "org.apache.kafka.tools.reassign.ReassignPartitionsCommand";
const ELECT: &str = "org.apache.kafka.tools.LeaderElectionCommand";
const LOG_DIRS: &str = "org.apache.kafka.tools.LogDirsCommand";

/// Waits until `esker cluster status` shows these nodes, with this many replicas each.
async fn await_replicas(cluster: &Cluster, expected: &[(i32, u64)]) -> ClusterStatus {
    until(&format!("the nodes and their replicas are {expected:?}"), async || {
        let printed = cluster.run(&["cluster", "status", "--json"]).await;
        expect(serde_json::from_str(&printed).unwrap(), |status: &ClusterStatus| {
            let found = status.nodes.iter().map(|node| (node.id, node.replicas));
            found.eq(expected.iter().copied())
                && status.nodes.iter().map(|node| node.leaders).sum::<u64>() == 4
        })
    })
    .await
}

#[tokio::test]
async fn a_node_is_replaced_under_load() {
    under_load(async |cluster, load| {
        create_topic(&cluster.client(1).await, "idle", 2, &[]).await;
        let status = await_replicas(cluster, &[(1, 4), (2, 4), (3, 4)]).await;
        let table = cluster.run(&["cluster", "status"]).await;
        for part in cluster.addresses.iter().chain([&status.cluster_id]) {
            assert!(table.contains(part), "{part} is not in:\n{table}");
        }

        cluster.join(4, Esker::new()).await;
        cluster.run(&["cluster", "rebalance"]).await;
        await_replicas(cluster, &[(1, 3), (2, 3), (3, 3), (4, 3)]).await;
        let again = cluster.run(&["cluster", "rebalance"]).await;
        assert!(again.contains("in 0 moves"), "{again}");
        load.check(cluster).await;

        let bootstrap = cluster.node(2).bootstrap();
        let mut bad_drain = tools::esker();
        let mut bad_drain =
            Process::spawn(bad_drain.args(["cluster", "drain", "9", "--bootstrap", &bootstrap]));
        assert_eq!(bad_drain.wait().await.code(), Some(1));
        assert!(bad_drain.stderr().contains("no node 9"), "{}", bad_drain.stderr());

        cluster.log_step("node 1 is drained, put back in service, and removed");
        cluster.run(&["cluster", "drain", "1"]).await;
        let status = await_replicas(cluster, &[(1, 0), (2, 4), (3, 4), (4, 4)]).await;
        assert!(status.nodes.iter().all(|node| node.draining == (node.id == 1)), "{status:?}");
        cluster.run(&["cluster", "drain", "1", "--cancel"]).await;
        cluster.run(&["cluster", "rebalance"]).await;
        await_replicas(cluster, &[(1, 3), (2, 3), (3, 3), (4, 3)]).await;

        cluster.run(&["cluster", "remove", "1", "--yes"]).await;
        let mut removed = cluster.nodes.remove(&1).unwrap();
        let (status, logged) = (removed.process().wait().await, removed.log());
        assert_eq!(status.code(), Some(1), "{logged}");
        assert!(logged.contains("node 1 was removed") && !logged.contains("panicked"), "{logged}");
        await_replicas(cluster, &[(2, 4), (3, 4), (4, 4)]).await;

        // Node 4 has replaced node 1 as a voter in every Raft group, so another initial node can
        // stop.
        cluster.kill(&[2]);
        load.await_service().await;
        let change = ("retention.ms".to_owned(), Some("86400000".to_owned()));
        cluster.client(4).await.alter_settings(TOPIC, &[change]).await.unwrap();
        cluster.restart(&[2]).await;
        load.check(cluster).await;
    })
    .await;
}

/// Whether the tool succeeded, and all that it printed.
async fn try_tool(node: &Esker, class: &str, arguments: &str) -> (bool, String) {
    let mut command = tools::java(tools::SMALL_JVM, class);
    command.args(["--bootstrap-server", &node.bootstrap()]).args(arguments.split(' '));
    let mut process = Process::spawn(&mut command);
    (process.wait().await.success(), process.stdout() + &process.stderr())
}

async fn tool(node: &Esker, class: &str, arguments: &str, expected: &str) -> String {
    let (succeeded, output) = try_tool(node, class, arguments).await;
    assert!(
        succeeded && output.contains(expected),
        "{arguments} should say {expected:?}:\n{output}"
    );
    output
}

#[tokio::test]
async fn kafkas_tools_reassign_elect_and_list_log_directories() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    // Untiered, so that every replica's directory must hold all the records.
    let settings = [FOREVER, ("remote.storage.enable", "false")];
    let settings = settings.map(|(key, value)| (key.to_owned(), value.to_owned())).to_vec();
    let two_replicas = NewTopic { partitions: Some(1), replicas: Some(2), settings };
    let before =
        client.create_topic("events", &two_replicas).await.unwrap().partitions.remove(0).replicas;
    let mut log = Log { client, topic: "events".to_owned(), entries: Vec::new() };
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 64).await;

    let (kept_replica, removed_replica) = (before[0], before[1]);
    let newcomer = INITIAL_NODES.into_iter().find(|id| !before.contains(id)).unwrap();
    let (plan, node) = (NamedTempFile::new().unwrap(), &cluster.nodes[&kept_replica]);
    let moved = json!({ "topic": "events", "partition": 0, "replicas": [newcomer, kept_replica] });
    serde_json::to_writer(&plan, &json!({ "version": 1, "partitions": [moved] })).unwrap();
    let with_plan = |action| format!("{action} --reassignment-json-file {}", plan.path().display());
    tool(node, REASSIGN, &with_plan("--execute"), "Successfully started").await;
    cluster
        .await_partitions("events", "has moved", |partition| {
            partition.replicas == [newcomer, kept_replica]
        })
        .await;
    cluster.await_health().await;
    tool(node, REASSIGN, &with_plan("--verify"), "events-0 is completed").await;
    tool(node, REASSIGN, "--list", "No partition reassignments found").await;

    // The leader may have moved by itself already, which the tool also counts as a success.
    let election = "--election-type preferred --topic events --partition 0";
    tool(node, ELECT, election, "events-0").await;
    assert_eq!(cluster.settled_leaders("events").await, [newcomer]);
    log.assert_holds_from(0).await;

    let output = tool(node, LOG_DIRS, "--describe --topic-list events", "events-0").await;
    let report = output.lines().find(|line| line.starts_with('{')).unwrap();
    let report: Value = serde_json::from_str(report).unwrap();
    for id in INITIAL_NODES {
        let broker =
            report["brokers"].as_array().unwrap().iter().find(|broker| broker["broker"] == id);
        let directory = &broker.unwrap_or_else(|| panic!("no broker {id}: {report}"))["logDirs"][0];
        let size_bytes = directory["partitions"][0]["size"].as_u64();
        let is_right =
            if id == removed_replica { size_bytes.is_none() } else { size_bytes >= Some(64 << 10) };
        assert!(
            is_right,
            "broker {id}, after broker {removed_replica} gave its replica up: {report}"
        );
    }

    cluster.kill(&[newcomer]);
    cluster
        .await_partitions("events", "has lost its leader", |partition| {
            partition.leader != Some(newcomer)
        })
        .await;
    let (succeeded, output) = try_tool(&cluster.nodes[&kept_replica], ELECT, election).await;
    assert!(!succeeded && output.contains("PreferredLeaderNotAvailable"), "{output}");
    cluster.restart(&[newcomer]).await;
    cluster.finish();
}
