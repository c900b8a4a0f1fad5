//! Whether a load that saturates the processors and the disk causes any leader election.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use esker_client::Client;
use esker_tests::eventually;
use kafka_protocol::messages::MetadataRequest;
use tokio::time::sleep;

use super::NODES;
use crate::acked_records::AckedRecords;
use crate::load::{self, Load};
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{Durability, Topic};

const PARTITIONS: i32 = 3;
const BYSTANDERS: i32 = 30;
const RETENTION: [&str; 2] = ["retention.bytes=67108864", "segment.bytes=67108864"];
/// Eviction waits for a sync, so cached writes can run ahead of it by what the kernel leaves dirty.
const STORED_MAX: ByteSize = ByteSize::gib(36);
/// Leaders that stay put for this long have finished balancing.
const CALM: Duration = Duration::from_secs(3);

pub async fn run(plan: &Plan, table: &mut Table) {
    let duration = plan.seconds(300);
    table.note(format!(
        "One round of {duration:?}. A cached and a synced topic of {PARTITIONS} partitions are \
         both written flat out, untiered and with `{}`, beside {BYSTANDERS} idle partitions.",
        RETENTION.join(" ")
    ));
    let servers = Servers::start(Product::Esker, NODES).await;
    let idle = Topic::create(&servers, "idle", BYSTANDERS, &[]).await;
    let acked = AckedRecords::open(&idle).await;
    let mut busy = Vec::new();
    for durability in Durability::BOTH {
        let settings = [durability.settings(Product::Esker), &RETENTION].concat();
        busy.push(Topic::create(&servers, &format!("{durability:?}"), PARTITIONS, &settings).await);
    }
    let mut before = epochs(&idle.client).await;
    eventually("the leaders of an idle cluster stay put", async || {
        sleep(CALM).await;
        let now = epochs(&idle.client).await;
        std::mem::replace(&mut before, now) == now
    })
    .await;

    let loads: Vec<_> = busy.iter().map(|topic| Load::produce_for(topic, duration, "")).collect();
    let began = Instant::now();
    while began.elapsed() < duration {
        sleep(Duration::from_secs(1)).await;
        let stored = ByteSize(servers.stored_bytes());
        assert!(stored < STORED_MAX, "retention has fallen behind: {stored} is on disk");
    }
    let reports = futures::future::join_all(loads.into_iter().map(Load::finish)).await;
    let elections = epochs(&idle.client).await - before;
    table.row("Elections, as the rise in leader epochs", Target::Never).esker(elections as f64);
    let failed: u64 = reports.iter().map(|report| report.errors).sum();
    table.row("Failed batches", Target::None).esker(failed as f64);
    let load = reports.iter().map(|report| report.mib_per_second).sum();
    table.row("The load, MiB/s", Target::None).esker(load);

    for topic in &busy {
        topic.set("retention.bytes", "-1").await;
    }
    // A trim that is already under way would move the log's start past the reader.
    sleep(CALM).await;
    for topic in &busy {
        load::read_back(topic, 1).await;
    }
    acked.check(&idle, &idle.partitions).await;
}

/// The sum of every partition's leader epoch.
async fn epochs(client: &Client) -> i64 {
    let everything = MetadataRequest::default().with_topics(None);
    let metadata = client.retry(|| async { client.any_broker().await?.call(&everything).await });
    let topics = metadata.await.expect("a node answers Metadata").topics;
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    let epochs: Vec<_> = partitions.map(|partition| i64::from(partition.leader_epoch)).collect();
    let is_whole = epochs.len() as i32 >= 2 * PARTITIONS + BYSTANDERS && !epochs.contains(&-1);
    assert!(is_whole, "Metadata lacks some leader epochs: {epochs:?}");
    epochs.iter().sum()
}
