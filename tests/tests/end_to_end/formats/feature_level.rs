//! In a rolling upgrade, a cluster enables new features only when every node supports them.
//!
//! `--max-feature-level 1` makes a node of this build act as a node of an earlier release.

use std::collections::BTreeSet;

use esker_client::{Client, NewTopic};
use esker_tests::{Esker, Process, WAIT_LIMIT, assert_has, eventually};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use tempfile::TempDir;

const LEVEL: &str = "ESKER_MAX_FEATURE_LEVEL";

fn with_bucket(bucket: &TempDir, node: Esker) -> Esker {
    node.flag("--object-store", &format!("file://{}", bucket.path().display()))
}

async fn client(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

fn topic_with(name: &str, value: &str) -> NewTopic {
    NewTopic { settings: vec![(name.into(), value.into())], ..NewTopic::default() }
}

async fn await_level(nodes: &[Esker], described: &str) {
    let line = format!("Feature level: {described}.\n");
    for node in nodes {
        eventually(&line, async || node.run(&["cluster", "status"]).await.contains(&line)).await;
    }
}

/// The verdict and the detail of the doctor's check of the level.
async fn doctor_finding(node: &Esker) -> String {
    let mut doctor = node.command(&["doctor", "--json", "--bootstrap", &node.bootstrap()]);
    let mut doctor = Process::spawn(&mut doctor);
    doctor.wait().await;
    let findings: Vec<serde_json::Value> = serde_json::from_str(&doctor.stdout()).unwrap();
    let finding = findings.iter().find(|finding| finding["check"] == "features").unwrap();
    format!("{}: {}", finding["verdict"].as_str().unwrap(), finding["detail"].as_str().unwrap())
}

async fn produce(node: &Esker, line: &str) {
    let mut produce = node.command(&["produce", "events", "--bootstrap", &node.bootstrap()]);
    Process::run(&mut produce, line).await;
}

async fn assert_refused_at_level_one(node: &mut Esker, id: u32) {
    node.spawn();
    assert_eq!(node.process().wait().await.code(), Some(1));
    let refusal =
        format!("Node {id} supports feature levels up to 1, and the cluster is at level 2");
    assert_has(node.process().stderr().lines().last().unwrap(), &refusal);
    assert_eq!(node.process().stdout(), "", "the node printed its ready line");
}

#[tokio::test]
async fn the_level_rises_after_the_last_node_of_a_rolling_upgrade() {
    let bucket = TempDir::new().unwrap();
    let mut nodes =
        Esker::start_cluster(3, |node| with_bucket(&bucket, node).variable(LEVEL, "1")).await;
    await_level(&nodes, "1, held back by nodes 1, 2, 3").await;
    let events = topic_with("compression.type", "producer");
    client(&nodes[0]).await.create_topic("events", &events).await.unwrap();
    let (lz4, flush) =
        (topic_with("compression.type", "lz4"), [("flush.ms".into(), Some("5".into()))]);

    for (index, level) in
        ["1, held back by nodes 2, 3", "1, held back by node 3", "2"].into_iter().enumerate()
    {
        if index == 2 {
            assert_eq!(doctor_finding(&nodes[0]).await, "warning: level 1, held back by node 3");
            let client = client(&nodes[0]).await;
            let created = client.create_topic("lz4", &lz4).await.map(drop);
            let of_cluster = [("num.partitions".into(), Some("2".into()))];
            let of_cluster = client.alter_cluster_settings(&of_cluster, false).await;
            for refused in [created, client.alter_settings("events", &flush).await, of_cluster] {
                let refusal = refused.unwrap_err();
                assert_eq!(refusal.code(), Some(ResponseError::InvalidConfig));
                let why =
                    "needs feature level 2, and the cluster is at level 1: upgrade node(s) 3,";
                assert_has(&refusal.to_string(), why);
            }
        }
        let mut node = nodes.remove(index);
        assert!(node.terminate().await.success());
        produce(&nodes[0], &format!("{index}\n")).await;
        nodes.insert(index, node.variable(LEVEL, "2").start().await);
        await_level(&nodes, level).await;
    }
    assert_eq!(doctor_finding(&nodes[0]).await, "ok: level 2");
    let client = client(&nodes[2]).await;
    client.create_topic("lz4", &lz4).await.unwrap();
    client.alter_settings("events", &flush).await.unwrap();

    // A node of the lower level is now refused, whether it is new or already a member.
    let newcomer = with_bucket(&bucket, Esker::new()).in_cluster(4, &nodes[0].peer_address());
    assert_refused_at_level_one(&mut newcomer.variable(LEVEL, "1"), 4).await;
    let mut member = nodes.remove(2).variable(LEVEL, "1");
    member.kill();
    assert_refused_at_level_one(&mut member, 3).await;
    nodes.push(member.variable(LEVEL, "2").start().await);
    await_level(&nodes, "2").await;
    assert_eq!(client.cluster_status().await.unwrap().nodes.len(), 3);
    assert_eq!(nodes[2].run(&["consume", "events"]).await, "0\n1\n2\n");
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_new_cluster_starts_at_the_latest_level_and_cannot_be_downgraded() {
    let mut node = Esker::new().start().await;
    assert_has(&node.run(&["cluster", "status"]).await, "Feature level: 2.\n");
    // A killed node has the level only in its log, and a cleanly stopped node has it in its
    // checkpoint.
    for is_killed in [true, false] {
        match is_killed {
            true => node.kill(),
            false => assert!(node.terminate().await.success()),
        }
        node = node.variable(LEVEL, "1");
        assert_refused_at_level_one(&mut node, 1).await;
        node = node.variable(LEVEL, "2").start().await;
    }
    node.assert_no_crash();
}

#[tokio::test]
async fn concurrent_catalog_commands_are_validated_one_at_a_time() {
    let bucket = TempDir::new().unwrap();
    let mut nodes =
        Esker::start_cluster(3, |node| with_bucket(&bucket, node).flag("--max-topics", "8")).await;
    // Each of twelve topics is requested three times, and `--max-topics` allows eight.
    let attempts = nodes.iter().flat_map(|node| {
        (0..12).map(move |number| async move {
            let name = format!("topic-{number}");
            client(node).await.create_topic(&name, &NewTopic::default()).await.map(|_| name)
        })
    });
    let mut created = BTreeSet::new();
    for outcome in join_all(attempts).await {
        match outcome {
            Ok(name) => _ = created.insert(name),
            Err(error) => {
                let expected = [ResponseError::TopicAlreadyExists, ResponseError::PolicyViolation];
                assert!(error.code().is_some_and(|code| expected.contains(&code)), "{error}");
            }
        }
    }
    assert_eq!(created.len(), 8);
    for node in &mut nodes {
        let client = client(node).await;
        eventually("the node lists what was created", async || {
            let topics = client.metadata(None).await.unwrap().topics;
            BTreeSet::from_iter(topics.into_iter().filter(|it| !it.internal).map(|it| it.name))
                == created
        })
        .await;
        node.assert_no_crash();
    }
}
