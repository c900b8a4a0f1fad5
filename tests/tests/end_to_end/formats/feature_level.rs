//! An upgrade rolls through a cluster, which takes up what is new only when every node can.
//!
//! `--max-feature-level 1` makes a node of this build stand for one of an earlier release.

use std::collections::BTreeSet;

use esker_client::{Client, NewTopic};
use esker_tests::{Esker, PATIENCE, assert_has, eventually};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use tempfile::TempDir;

const LEVEL: &str = "ESKER_MAX_FEATURE_LEVEL";

fn on(bucket: &TempDir, node: Esker) -> Esker {
    node.flag("--object-store", &format!("file://{}", bucket.path().display()))
}

async fn client(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_patience(PATIENCE)
}

async fn assert_refused_at_level_one(node: &mut Esker, id: u32) {
    node.spawn();
    assert_eq!(node.process().wait().await.code(), Some(1));
    let refusal =
        format!("Node {id} supports feature levels up to 1, and the cluster is at level 2");
    assert_has(node.process().stderr().lines().last().unwrap(), &refusal);
    assert_eq!(node.process().stdout(), "", "it said that it was ready");
}

#[tokio::test]
async fn a_new_cluster_starts_at_the_top_and_never_goes_down() {
    let mut node = Esker::new().start().await;
    assert_has(&node.run(&["cluster", "status"]).await, "Feature level: 2.\n");
    // A killed node has the level only in its log, and a stopped one has it in its checkpoint.
    for is_killed in [true, false] {
        match is_killed {
            true => node.kill(),
            false => assert!(node.terminate().await.success()),
        }
        node = node.variable(LEVEL, "1");
        assert_refused_at_level_one(&mut node, 1).await;
        node = node.variable(LEVEL, "2").start().await;
    }
    node.assert_unharmed();
}

#[tokio::test]
async fn commands_that_arrive_together_are_decided_one_after_another() {
    let bucket = TempDir::new().unwrap();
    let mut nodes =
        Esker::start_cluster(3, |node| on(&bucket, node).flag("--max-topics", "8")).await;
    // Each of twelve names is asked for three times, and there is room for eight.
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
            BTreeSet::from_iter(topics.into_iter().map(|topic| topic.name)) == created
        })
        .await;
        node.assert_unharmed();
    }
}
