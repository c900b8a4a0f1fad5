//! Moving replicas and leaders, with Esker's commands and with Kafka's tools.

use std::time::Duration;

use esker_api_types::operator::{ClusterStatus, Operation};
use esker_client::{Client, NewTopic, check, text};
use esker_segment::batch::Compression;
use esker_tests::{Esker, Process, tools};
use fastrand::Rng;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::faults::under_load;
use crate::load::TOPIC;
use crate::log::{EARLIEST_LOCAL, Entry, FOREVER, LONG_AGO_MS, Log, create_topic};
use crate::wait::{expect, until};

const REASSIGN: &str = "org.apache.kafka.tools.reassign.ReassignPartitionsCommand";
const ELECT: &str = "org.apache.kafka.tools.LeaderElectionCommand";
const LEADER_RATE: &str = "leader.replication.throttled.rate";
const FOLLOWER_RATE: &str = "follower.replication.throttled.rate";
const BROKER: i8 = 4;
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

async fn rate(cluster: &Cluster, id: i32, name: &str) -> String {
    let broker = DescribeConfigsResource::default()
        .with_resource_type(BROKER)
        .with_resource_name(text(&id.to_string()))
        .with_configuration_keys(Some(vec![text(name)]));
    let request = DescribeConfigsRequest::default().with_resources(vec![broker]);
    let response = cluster.connection(id).await.call(&request).await.unwrap();
    response.results[0].configs[0].value.as_deref().unwrap().to_owned()
}

async fn set_rate(cluster: &Cluster, id: i32, name: &str, value: &str) {
    let change = AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)));
    let broker = AlterConfigsResource::default()
        .with_resource_type(BROKER)
        .with_resource_name(text(&id.to_string()))
        .with_configs(vec![change]);
    let request = &IncrementalAlterConfigsRequest::default().with_resources(vec![broker]);
    let set = async |client: &Client| {
        check(client.any_broker().await?.call(request).await?.responses[0].error_code, None)
    };
    cluster.rotating_client.retry("the rate is set", set).await;
}

async fn assert_still_moving(cluster: &Cluster) {
    sleep(Duration::from_secs(1)).await;
    assert_eq!(
        cluster.client(1).await.topic("events").await.unwrap().partitions[0].replicas.len(),
        2
    );
}

#[tokio::test]
async fn kafkas_tools_reassign_with_a_throttle_elect_and_list_log_directories() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    // Untiered, so that every replica's directory must hold all the records.
    let settings = [FOREVER, ("remote.storage.enable", "false")];
    let settings = settings.map(|(key, value)| (key.to_owned(), value.to_owned())).to_vec();
    let one_replica = NewTopic { partitions: Some(1), replicas: Some(1), settings };
    let created = client.create_topic("events", &one_replica).await.unwrap();
    let mut log = Log { client, topic: "events".to_owned(), entries: Vec::new() };
    let mut rng = Rng::with_seed(1);
    for _ in 0..12 {
        log.append(Compression::None, vec![Entry::random(&mut rng, LONG_AGO_MS, 256 << 10)]).await;
    }

    let old = created.partitions[0].replicas[0];
    let newcomer = others(old)[0];
    let (plan, node) = (NamedTempFile::new().unwrap(), &cluster.nodes[&old]);
    let moved = json!({ "topic": "events", "partition": 0, "replicas": [newcomer] });
    serde_json::to_writer(&plan, &json!({ "version": 1, "partitions": [moved] })).unwrap();
    let with_plan = |action| format!("{action} --reassignment-json-file {}", plan.path().display());
    tool(node, REASSIGN, &with_plan("--execute --throttle 1000"), "Successfully started").await;
    assert_eq!(rate(&cluster, old, LEADER_RATE).await, "1000");
    // Each of the two rates holds the move up by itself.
    set_rate(&cluster, newcomer, FOLLOWER_RATE, "1000000000").await;
    assert_still_moving(&cluster).await;
    set_rate(&cluster, newcomer, FOLLOWER_RATE, "1000").await;
    set_rate(&cluster, old, LEADER_RATE, "1000000000").await;
    assert_still_moving(&cluster).await;
    set_rate(&cluster, newcomer, FOLLOWER_RATE, "1000000000").await;
    cluster.await_partitions("events", "has moved", |it| it.replicas == [newcomer]).await;
    cluster.await_health().await;
    tool(node, REASSIGN, &with_plan("--verify"), "events-0 is completed").await;
    assert_eq!(rate(&cluster, old, LEADER_RATE).await, i64::MAX.to_string());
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
            if id == newcomer { size_bytes >= Some(3 << 20) } else { size_bytes.is_none() };
        assert!(is_right, "broker {id}, after broker {old} gave its replica up: {report}");
    }

    cluster.kill(&[newcomer]);
    cluster
        .await_partitions("events", "has lost its leader", |partition| {
            partition.leader != Some(newcomer)
        })
        .await;
    let (succeeded, output) = try_tool(&cluster.nodes[&old], ELECT, election).await;
    assert!(!succeeded && output.contains("PreferredLeaderNotAvailable"), "{output}");
    cluster.restart(&[newcomer]).await;
    cluster.finish();
}

#[tokio::test]
async fn a_throttled_replica_does_not_keep_uploaded_records_on_the_leaders_disk() {
    let cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    let settings = vec![("retention.ms".to_owned(), "-1".to_owned())];
    let one_replica = NewTopic { partitions: Some(1), replicas: Some(1), settings };
    let old = client.create_topic("events", &one_replica).await.unwrap().partitions[0].replicas[0];
    let mut log = Log { client, topic: "events".to_owned(), entries: Vec::new() };
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 16).await;
    set_rate(&cluster, old, LEADER_RATE, "0").await;
    log.client.start_moves(&Operation::Drain { node: old }).await.unwrap();
    assert_still_moving(&cluster).await;

    log.set("local.retention.ms", "1").await;
    cluster.run(&["tier", "flush", "events"]).await;
    log.await_offset(EARLIEST_LOCAL, log.end()).await;
    cluster.finish();
}
