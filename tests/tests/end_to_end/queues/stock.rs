//! Java's share consumer, and Kafka's tools.

use esker_tests::{Deployment, Process, Shape, tools};

use super::*;
use crate::kafka_tools::{assert_shows, run};

const GROUPS: &str = "org.apache.kafka.tools.consumer.group.ShareGroupCommand";
const CONSUMER: &str = "org.apache.kafka.tools.consumer.ConsoleShareConsumer";

pub fn worker(bootstrap: &str) -> Process {
    Process::spawn(tools::java(tools::SMALL_JVM, "Worker").args([bootstrap, "q", "t"]))
}

#[tokio::test]
async fn two_workers_share_a_partition_under_the_queues_policies() {
    let mut node = node_with_queue("--topic t --tries 3 --lease 1h --backoff 100ms").await;
    publish(&node, "t", ["hold"]).await;
    let mut stuck = worker(&node.bootstrap());
    eventually("the first worker holds a record", async || stuck.stdout() == "holding\n").await;
    let other = worker(&node.bootstrap());
    await_status(&node, json!({"members": 2})).await;
    // Java's consumer may keep fetching in the background while its application is stuck, and would
    // then take the next records too. So the test pauses the process, and this pull waits until the
    // consumer's last fetch has ended.
    stuck.pause();
    assert_eq!(pull_with(&node, json!({"wait_ms": 1500})).await, Vec::<Value>::new());
    publish(&node, "t", ["reject", "release", "renew", "fine"]).await;
    let expected = [
        "fine 1 accept",
        "reject 1 reject",
        "release 1 release",
        "release 2 release",
        "release 3 release",
        "renew 1 accept",
        "renew 1 renew",
    ];
    eventually("the second worker has handled every record", async || {
        other.stdout().lines().count() >= expected.len()
    })
    .await;
    let printed = other.stdout();
    let mut lines = Vec::from_iter(printed.lines());
    lines.sort();
    assert_eq!(lines, expected);
    await_status(&node, json!({"members": 2, "leased": 1, "accepted": 2, "dead": 2})).await;

    stuck.kill();
    eventually("the second worker gets the held record", async || {
        other.stdout().ends_with("holding\n")
    })
    .await;
    let redelivered =
        call_ok(&node, "GET", "queues/q/records", "").await["records"].as_array().unwrap().clone();
    assert_eq!((values(&redelivered), &redelivered[0]["tries"]), (vec!["hold"], &json!(2)));
    node.assert_quiet();
}

#[tokio::test]
async fn kafkas_tools_read_describe_reset_and_delete() {
    let deployment = Deployment::start(Shape::Node).await;
    let Deployment::Esker { nodes, .. } = &deployment else { unreachable!() };
    let groups = async |arguments| run(&deployment, GROUPS, arguments).await;
    esker(&nodes[0], "topic create t").await;
    publish(&nodes[0], "t", ["a", "b", "c"]).await;
    deployment.evict("t").await;
    assert_shows(
        &groups("--group q --topic t --reset-offsets --to-earliest --execute").await,
        &["q t 0 0"],
    );
    assert_eq!(run(&deployment, CONSUMER, "--group q --topic t --max-messages 3").await, "a b c");
    assert_shows(&groups("--list --state").await, &["q Empty"]);
    assert_shows(&groups("--describe --group q").await, &["q t 0 3"]);
    assert_shows(&groups("--describe --group q --state").await, &["Empty 0"]);
    assert_shows(&groups("--delete-offsets --group q --topic t").await, &["t Successful"]);
    assert_shows(&groups("--delete --group q").await, &["successful"]);
    assert_eq!(groups("--list").await, "");
    deployment.finish_quietly();
}
