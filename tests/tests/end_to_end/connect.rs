//! Kafka Connect in distributed mode, with a connector that copies a file's lines to a topic.

use std::collections::BTreeSet;
use std::io::Write;

use esker_client::Client;
use esker_tests::{Deployment, Esker, eventually};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::connect_worker::{INTERNAL_TOPICS, Worker};
use crate::log::create_topic;
use crate::read::read_topic;

const TOPIC: &str = "lines";

async fn await_lines(client: &Client, worker: &mut Worker, expected: &[&str]) {
    eventually(&format!("{expected:?} is copied"), async || {
        worker.process.assert_running();
        let stored = read_topic(client, TOPIC).await;
        let lines = Vec::from_iter(stored.into_iter().map(|each| each.record.value.unwrap()));
        let is_prefix = expected.get(..lines.len()).is_some_and(|prefix| lines == prefix);
        assert!(is_prefix, "unexpected lines were copied: {lines:?}");
        lines.len() == expected.len()
    })
    .await;
}

async fn repeats_a_key(client: &Client, topic: &str) -> bool {
    let mut keys = BTreeSet::new();
    read_topic(client, topic).await.into_iter().any(|each| !keys.insert(each.record.key))
}

async fn upload_and_compact(client: &Client, node: &Esker) {
    assert!(repeats_a_key(client, "offset").await, "there is nothing to compact");
    node.run(&["tier", "flush"]).await;
    for topic in INTERNAL_TOPICS {
        let what = format!("{topic} is compacted");
        eventually(&what, async || !repeats_a_key(client, topic).await).await;
    }
}

async fn kill_and_restart(nodes: &mut [Esker]) {
    nodes.iter_mut().for_each(Esker::kill);
    nodes.iter_mut().for_each(Esker::spawn);
    for node in nodes {
        node.ready().await;
    }
}

#[tokio::test]
async fn kafka_connect_restarts_with_its_connectors_and_offsets_during_a_store_outage() {
    let mut deployment = Deployment::chosen().await;
    let (client, mut file) = (deployment.client().await, NamedTempFile::new().unwrap());
    create_topic(&client, TOPIC, 1, &[]).await;
    let mut worker = Worker::start(&deployment.bootstrap(), "");
    let connector = json!({"connector.class": "Lines", "file": file.path(), "topic": TOPIC});
    worker.create_connector("lines", &connector).await;
    file.write_all(b"one\n").unwrap();
    await_lines(&client, &mut worker, &["one"]).await;
    file.write_all(b"two\n").unwrap();
    await_lines(&client, &mut worker, &["one", "two"]).await;

    worker.process.terminate().await;
    if let Deployment::Esker { nodes, minio } = &mut deployment {
        upload_and_compact(&client, &nodes[0]).await;
        minio.process.kill();
        kill_and_restart(nodes).await;
    }
    file.write_all(b"three\n").unwrap();
    worker.restart();
    await_lines(&client, &mut worker, &["one", "two", "three"]).await;
    deployment.finish_without_crash();
}
