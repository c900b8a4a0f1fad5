//! Apache Kafka's own command-line tools.

use std::process::Command;

use esker_tests::{Deployment, Process, eventually, tools};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::log::create_topic;

const TOPICS: &str = "org.apache.kafka.tools.TopicCommand";
pub const CONFIGS: &str = "org.apache.kafka.tools.ConfigCommand";
const PRODUCER: &str = "org.apache.kafka.tools.ConsoleProducer";
const CONSUMER: &str = "org.apache.kafka.tools.consumer.ConsoleConsumer";
const OFFSETS: &str = "org.apache.kafka.tools.GetOffsetShell";
const DELETE_RECORDS: &str = "org.apache.kafka.tools.DeleteRecordsCommand";
pub const GROUPS: &str = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand";

fn command(deployment: &Deployment, class: &str, arguments: &str) -> Command {
    let mut command = tools::java(tools::SMALL_JVM, class);
    command.args(["--bootstrap-server", &deployment.bootstrap()]).args(arguments.split(' '));
    command
}

/// Runs a tool, and returns its output with each run of white space replaced by one space.
pub async fn run(deployment: &Deployment, class: &str, arguments: &str) -> String {
    let output = Process::run(&mut command(deployment, class, arguments), "").await;
    output.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub fn assert_shows(output: &str, parts: &[&str]) {
    for part in parts {
        assert!(output.contains(part), "{part:?} is not in {output:?}");
    }
}

#[tokio::test]
async fn topics_and_their_settings() {
    let deployment = Deployment::chosen().await;
    let topics = async |arguments| run(&deployment, TOPICS, arguments).await;
    let configs = async |arguments| run(&deployment, CONFIGS, arguments).await;

    topics("--create --topic orders --partitions 2 --config retention.ms=86400000").await;
    topics("--alter --topic orders --partitions 3").await;
    assert_eq!(topics("--list --exclude-internal --topic orders").await, "orders");
    let description = topics("--describe --topic orders").await;
    assert_shows(&description, &["PartitionCount: 3", "retention.ms=86400000", "Partition: 2"]);

    configs(
        "--alter --topic orders --add-config retention.bytes=5000 --delete-config retention.ms",
    )
    .await;
    let settings = configs("--describe --topic orders").await;
    assert_shows(&settings, &["retention.bytes=5000"]);
    assert!(!settings.contains("retention.ms"), "{settings}");
    let settings = configs("--describe --topic orders --all").await;
    assert_shows(&settings, &[" retention.ms=604800000", " cleanup.policy=delete"]);

    let mut refused = Process::spawn(&mut command(&deployment, TOPICS, "--create --topic orders"));
    assert!(!refused.wait().await.success());
    assert_shows(&refused.stdout(), &["already exists"]);

    topics("--delete --topic orders").await;
    let client = deployment.client().await;
    eventually("the topic is gone", async || client.topic("orders").await.is_err()).await;
    deployment.finish_quietly();
}

#[tokio::test]
async fn records_offsets_and_groups() {
    let deployment = Deployment::chosen().await;
    let tool = async |class, arguments: &str| run(&deployment, class, arguments).await;
    create_topic(&deployment.client().await, "words", 1, &[]).await;

    let mut producer = command(&deployment, PRODUCER, "--topic words");
    Process::run(&mut producer, "one\ntwo\nthree\nfour\nfive\n").await;
    let read =
        tool(CONSUMER, "--topic words --group readers --from-beginning --max-messages 3").await;
    assert!(read.ends_with("one two three"), "{read}");
    assert_eq!(tool(OFFSETS, "--topic words").await, "words:0:5");

    assert_eq!(tool(GROUPS, "--list").await, "readers");
    assert_shows(&tool(GROUPS, "--describe --group readers").await, &["readers words 0 3 5 2"]);
    tool(GROUPS, "--reset-offsets --group readers --topic words --shift-by -1 --execute").await;

    let offsets_file = NamedTempFile::new().unwrap();
    let offsets =
        json!({ "version": 1, "partitions": [{ "topic": "words", "partition": 0, "offset": 1 }] });
    serde_json::to_writer(&offsets_file, &offsets).unwrap();
    let deleted =
        tool(DELETE_RECORDS, &format!("--offset-json-file {}", offsets_file.path().display()))
            .await;
    assert_shows(&deleted, &["words-0 low_watermark: 1"]);

    deployment.evict("words").await;
    assert_eq!(tool(OFFSETS, "--topic words --time earliest").await, "words:0:1");
    assert_eq!(tool(OFFSETS, "--topic words --time earliest-local").await, "words:0:5");
    assert_eq!(tool(OFFSETS, "--topic words --time latest-tiered").await, "words:0:4");
    let read = tool(CONSUMER, "--topic words --group readers --max-messages 3").await;
    assert!(read.ends_with("three four five"), "{read}");

    assert_shows(&tool(GROUPS, "--delete --group readers").await, &["was successful"]);
    assert!(deployment.client().await.groups().await.unwrap().is_empty());
    deployment.finish_quietly();
}
