//! A node has more files than it may have descriptors and memory mappings together.

use std::fs;

use esker_client::Client;
use esker_segment::batch::Compression;
use esker_tests::{Esker, WAIT_LIMIT, eventually, files_under};
use fastrand::Rng;

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, create_topic};
use crate::shim::Shim;

const DESCRIPTORS_MAX: u64 = 256;
const MAX_MAP_COUNT: usize = 128;
const PARTITIONS: usize = 60;
/// What a node keeps open while all its files are idle.
const IDLE_DESCRIPTORS_MAX: usize = 32;

fn mapped_files(node: &mut Esker) -> usize {
    let maps = fs::read_to_string(format!("/proc/{}/maps", node.process().id())).unwrap();
    maps.matches(node.data_directory().canonicalize().unwrap().to_str().unwrap()).count()
}

fn open_log_files(node: &mut Esker) -> usize {
    let data = node.data_directory().canonicalize().unwrap();
    let descriptors = fs::read_dir(format!("/proc/{}/fd", node.process().id())).unwrap().flatten();
    let paths = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
    paths
        .filter(|it| it.starts_with(data.join("logs")) || it.starts_with(data.join("held")))
        .count()
}

/// Adds a sealed segment to each log, and reads them all.
async fn grow_and_read(node: &mut Esker, logs: &mut [Log], rng: &mut Rng) {
    for log in logs.iter_mut() {
        log.append(Compression::None, vec![Entry::random(rng, LONG_AGO_MS, 100)]).await;
    }
    let sealed: usize = logs.iter().map(|log| log.entries.len()).sum();
    let directory = node.data_directory().join("logs");
    eventually("every record is in a sealed segment", async || {
        files_under(&directory).iter().filter(|(name, _)| name.ends_with(".index")).count()
            >= sealed
    })
    .await;
    for log in logs.iter() {
        log.assert_holds_from(0).await;
    }
    let is_within_budget = async || (1..=MAX_MAP_COUNT / 2).contains(&mapped_files(node));
    eventually("the files have at most half of the mappings", is_within_budget).await;
}

#[tokio::test]
async fn a_node_serves_and_restarts_with_more_files_than_descriptors_and_mappings() {
    let (shim, rng) = (Shim::build().await, &mut Rng::with_seed(1));
    shim.report_max_map_count(MAX_MAP_COUNT);
    // Each thread takes a few descriptors, so their number must not depend on the machine.
    let node = shim.preload(Esker::new()).descriptor_limit(DESCRIPTORS_MAX).flag("--threads", "2");
    let mut node = node.start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let settings = [FOREVER, ("remote.storage.enable", "false"), ("segment.ms", "1")];
    let mut logs = Vec::new();
    for number in 0..PARTITIONS {
        let topic = format!("events-{number}");
        create_topic(&client, &topic, 1, &settings).await;
        // `Log::create` would open a connection for each.
        logs.push(Log { client: client.clone(), topic, entries: Vec::new() });
    }
    for _ in 0..2 {
        grow_and_read(&mut node, &mut logs, rng).await;
    }
    node.kill();
    node.restart().await;
    grow_and_read(&mut node, &mut logs, rng).await;

    let are_closed = async || (1..=IDLE_DESCRIPTORS_MAX).contains(&open_log_files(&mut node));
    eventually("the idle partitions hold no descriptors", are_closed).await;
    grow_and_read(&mut node, &mut logs, rng).await;
    assert!(!node.log().contains("ERROR"), "{}", node.log());
    node.assert_no_crash();
}
