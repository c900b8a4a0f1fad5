//! A part of the data directory goes missing while its node is down.

use std::fs;

use esker_client::Client;
use esker_tests::{Esker, PATIENCE, eventually, files_under};
use fastrand::Rng;

use crate::log::{FOREVER, LONG_AGO_MS, Log};
use crate::startup::assert_refuses;

#[tokio::test]
async fn a_replica_comes_back_by_itself_once_its_segment_does() {
    let (mut esker, mut rng) = (Esker::new().start().await, Rng::with_seed(1));
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_patience(PATIENCE);
    let mut log = Log::create(&client, "events", &[FOREVER]).await;
    log.fill(&mut rng, LONG_AGO_MS, 256).await;
    let mut bystander = Log::create(&client, "bystander", &[FOREVER]).await;
    assert!(esker.terminate().await.success());

    let logs = esker.data_directory().join("logs");
    let (largest, _) = files_under(&logs).into_iter().max_by_key(|(_, size)| *size).unwrap();
    let (segment, aside) = (logs.join(largest), esker.data_directory().with_file_name("aside"));
    fs::rename(&segment, &aside).unwrap();
    esker.restart().await;
    let directory = segment.parent().unwrap().to_str().unwrap();
    eventually("the log names the replica", async || esker.log().contains(directory)).await;

    // A change to the catalog must not make the node forget to try again.
    bystander.set("max.message.bytes", "500000").await;
    bystander.fill(&mut rng, LONG_AGO_MS, 8).await;
    bystander.assert_holds_from(0).await;
    assert_eq!(client.topic(&log.topic).await.unwrap().partitions[0].leader, None);

    fs::rename(&aside, &segment).unwrap();
    log.fill(&mut rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_node_that_has_lost_its_catalog_does_not_start() {
    let mut esker = Esker::new().start().await;
    assert!(esker.terminate().await.success());
    fs::remove_dir_all(esker.data_directory().join("logs/catalog")).unwrap();
    assert_refuses(esker, &["logs/catalog has gone", "put it back"]).await;
}
