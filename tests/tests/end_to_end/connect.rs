//! Kafka Connect in distributed mode, with a connector that copies a file's lines to a topic.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use esker_tests::{Deployment, Port, Process, eventually, tools};
use serde_json::json;
use tempfile::TempDir;

use crate::log::create_topic;

const TOPIC: &str = "lines";
const INTERNAL_TOPICS: [&str; 3] = ["config", "offset", "status"];

fn start_worker(deployment: &Deployment, port: &Port, directory: &Path) -> Process {
    let mut settings = format!(
        "bootstrap.servers={}
        listeners=http://{port}
        group.id=connect
        key.converter=org.apache.kafka.connect.storage.StringConverter
        value.converter=org.apache.kafka.connect.storage.StringConverter
        plugin.discovery=service_load
        exactly.once.source.support=enabled
        scheduled.rebalance.max.delay.ms=0
        offset.storage.partitions=2
        status.storage.partitions=1\n",
        deployment.bootstrap()
    );
    for topic in INTERNAL_TOPICS {
        settings +=
            &format!("{topic}.storage.topic={topic}\n{topic}.storage.replication.factor=-1\n");
    }
    let file = directory.join("worker.properties");
    fs::write(&file, settings).unwrap();
    Process::spawn(
        tools::java(tools::SMALL_JVM, "org.apache.kafka.connect.cli.ConnectDistributed").arg(file),
    )
}

async fn await_lines(deployment: &Deployment, worker: &mut Process, expected: &str) {
    eventually(&format!("{expected:?} is copied"), async || {
        worker.assert_running();
        let arguments = ["consume", TOPIC, "--bootstrap", &deployment.bootstrap()];
        let printed = Process::run(tools::esker().args(arguments), "").await;
        assert!(expected.starts_with(&printed), "unexpected lines were copied: {printed:?}");
        printed == expected
    })
    .await;
}

#[tokio::test]
async fn kafka_connect_keeps_its_connectors_and_offsets_across_a_restart() {
    let mut deployment = Deployment::chosen().await;
    let (port, directory) = (Port::reserve(), TempDir::new().unwrap());
    let path = directory.path().join("lines");
    let mut file = fs::File::create(&path).unwrap();
    file.write_all(b"one\ntwo\n").unwrap();
    create_topic(&deployment.client().await, TOPIC, 1, &[]).await;
    let mut worker = start_worker(&deployment, &port, directory.path());
    let connector = json!({"connector.class": "Lines", "file": path, "topic": TOPIC});
    eventually("the connector is created", async || {
        worker.assert_running();
        let mut put = Command::new("curl");
        put.args(["--silent", "--fail", "--noproxy", "*", "--request", "PUT", "--json"]);
        put.arg(connector.to_string()).arg(format!("http://{port}/connectors/lines/config"));
        Process::spawn(&mut put).wait().await.success()
    })
    .await;
    await_lines(&deployment, &mut worker, "one\ntwo\n").await;

    worker.terminate().await;
    if let Deployment::Esker { nodes, .. } = &mut deployment {
        nodes[0].run(&["tier", "flush"]).await;
        nodes[0].kill();
        nodes[0].restart().await;
    }
    file.write_all(b"three\n").unwrap();
    let mut worker = start_worker(&deployment, &port, directory.path());
    await_lines(&deployment, &mut worker, "one\ntwo\nthree\n").await;
    deployment.finish_without_crash();
}
