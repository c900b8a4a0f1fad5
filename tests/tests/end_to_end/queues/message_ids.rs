//! The window in which a record's `id` is written only once.

use std::ops::Range;

use esker_api_types::MESSAGE_IDS_FROM;
use esker_client::Client;
use esker_segment::batch::Builder;
use esker_tests::WAIT_LIMIT;
use kafka_protocol::ResponseError;

use super::*;
use crate::log::{FOREVER, create_topic};

/// Publishes a record for each id, and returns the records' places.
async fn publish_ids(node: &Esker, ids: Range<u32>) -> Value {
    let records = Value::from_iter(ids.map(|it| json!({"id": it.to_string(), "value": it})));
    call_ok(node, "POST", "topics/t/records", &records.to_string()).await
}

#[tokio::test]
async fn ids_outnumber_producers_and_outlast_failovers_and_restarts() {
    let minio = esker_tests::Minio::start().await;
    let configure = |node: Esker| node.on(&minio).flag("--max-producer-ids", "2");
    let mut nodes = Esker::start_cluster(3, configure).await;
    esker(&nodes[0], "topic create t --partitions 1").await;
    let first = publish_ids(&nodes[0], 0..300).await;
    for victim in 0..3 {
        nodes[victim].kill();
        assert_eq!(publish_ids(&nodes[(victim + 1) % 3], 0..300).await, first);
        nodes[victim].restart().await;
    }
    // A node that stops in good order writes a checkpoint, and takes the ids from there.
    for node in &mut nodes {
        node.terminate().await;
        node.restart().await;
    }
    assert_eq!(publish_ids(&nodes[0], 0..300).await, first);
    assert_eq!(publish_ids(&nodes[0], 300..301).await["records"][0]["offset"], 300);
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_kafka_client_cannot_use_the_producer_ids_of_http_records() {
    let node = Esker::new().start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    create_topic(&client, "t", 1, &[FOREVER]).await;
    let refused = Err(Some(ResponseError::InvalidRecord));
    for (producer_id, sequence, expected) in [
        (MESSAGE_IDS_FROM, 0, refused),
        (i64::MAX, 1, refused),
        (MESSAGE_IDS_FROM - 1, 0, Ok(0)),
        (MESSAGE_IDS_FROM - 1, 1, Ok(1)),
    ] {
        let mut batch = Builder::new().producer(producer_id, 0, sequence);
        batch.push(42, None, None, &[]);
        let appended = client.append("t", 0, batch.finish()).await;
        assert_eq!(appended.map_err(|it| it.code()), expected, "producer {producer_id}");
    }
}

#[tokio::test]
async fn ids_outlast_restarts_in_the_chunks_of_a_checkpoint() {
    let mut node = Esker::new().start().await;
    esker(&node, "topic create t --partitions 1").await;
    // An orderly stop writes a checkpoint. A start seals the newest ids, so the next checkpoint has
    // them in a chunk, and those after it only name that chunk.
    for first in [0, 100, 200] {
        publish_ids(&node, first..first + 100).await;
        node.terminate().await;
        node.restart().await;
    }
    publish_ids(&node, 300..400).await;
    node.kill();
    node.restart().await;
    let places = publish_ids(&node, 0..401).await;
    (0..401_usize).for_each(|id| assert_eq!(places["records"][id]["offset"], id));
}
