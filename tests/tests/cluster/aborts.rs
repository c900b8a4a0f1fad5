//! More aborted transactions than a checkpoint lists outside its chunks.

use std::fs;

use esker_client::Consumer;
use esker_tests::{eventually, files_under};
use futures::future::join_all;

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::log::{FOREVER, create_topic};
use crate::transactional_producer::TransactionalProducer;

const TOPIC: &str = "ledger";
const PRODUCERS: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
const ABORTS_EACH: usize = 25;

fn has_chunks(cluster: &Cluster, id: i32) -> bool {
    let logs = cluster.nodes[&id].data_directory().join("logs");
    let mut states = files_under(&logs).into_iter().filter(|(name, _)| name.ends_with(".state"));
    states.any(|(name, _)| {
        fs::read(logs.join(name)).unwrap().windows(11).any(|window| window == b"first_chunk")
    })
}

#[tokio::test]
async fn aborted_records_stay_hidden_after_a_restart_from_chunks() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    create_topic(&client, TOPIC, 1, &[FOREVER, ("remote.storage.enable", "false")]).await;
    let producing = PRODUCERS.map(async |name| {
        let mut producer = TransactionalProducer::start(&client, name).await;
        for _ in 0..ABORTS_EACH {
            producer.write("aborted").await;
            producer.abort().await;
        }
        producer.write("committed").await;
        producer.commit().await;
    });
    join_all(producing).await;

    // A node writes a checkpoint as it stops, so the next start replays none of the aborts.
    cluster.settled_leaders(TOPIC).await;
    for id in INITIAL_NODES {
        cluster.node(id).terminate().await;
        assert!(has_chunks(&cluster, id), "node {id} has listed every abort in its checkpoint");
    }
    cluster.restart(&INITIAL_NODES).await;

    // Each transaction is one record and one marker.
    let (client, end) = (cluster.client(1).await, (2 * PRODUCERS.len() * (ABORTS_EACH + 1)) as i64);
    let (mut consumer, mut read) = (Consumer::new(&client, TOPIC, [(0, 0)].into()), Vec::new());
    eventually("the topic is read to its end", async || {
        let fetched = consumer.poll().await.unwrap();
        let records = fetched.iter().flat_map(|it| it.records().unwrap());
        read.extend(records.map(|(_, record)| record.value.unwrap()));
        read.len() >= PRODUCERS.len() && consumer.positions()[&0] >= end
    })
    .await;
    assert_eq!(read, ["committed"; PRODUCERS.len()]);
    cluster.finish();
}
