//! One of three nodes reaches its `--disk-limit`. Kafka has no such limit.

use std::cell::Cell;
use std::time::Instant;

use esker_tests::{Esker, Minio, eventually};

use super::NODES;
use crate::acked_records::AckedRecords;
use crate::load::{self, Load};
use crate::machine::{self, mib};
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{Topic, UNTIERED};

const PARTITIONS: i32 = 6;
/// The first node has the limit.
const FULL_ID: i32 = 1;
/// As the offset of a truncation, the partition's end.
const END: i64 = -1;

pub async fn run(plan: &Plan, table: &mut Table) {
    let limit = plan.mib(128);
    table.note(format!(
        "One node has a limit of {limit}. An untiered topic of {PARTITIONS} partitions gets twice \
         that, and then {limit} more, which is measured. Then the topic is truncated to its end."
    ));
    let (minio, is_first) = (Minio::start().await, Cell::new(true));
    let nodes = Esker::start_cluster(NODES, |node| match is_first.replace(false) {
        true => node.on(&minio).flag("--disk-limit", &limit.0.to_string()),
        false => node.on(&minio),
    })
    .await;
    let servers = Servers::Esker { nodes, _minio: Some(minio.into()) };
    let topic = Topic::create(&servers, "filling", PARTITIONS, &[UNTIERED]).await;
    let size_flag = |size_bytes: u64| format!("--size {size_bytes}");

    for _ in plan.rounds() {
        topic.await_in_sync(NODES).await;
        let mut acked = AckedRecords::open(&topic).await;
        let filling = Load::start("produce", &topic, &size_flag(2 * limit.0)).finish().await;
        eventually("the full node leads nothing, and is out of sync", async || {
            let partitions = topic.describe().await;
            partitions.iter().all(|it| it.leader.is_some() && !it.in_sync.contains(&FULL_ID))
        })
        .await;

        let written = Load::start("produce", &topic, &size_flag(limit.0)).finish().await;
        table.row("Failed batches while a node fills", Target::None).esker(filling.errors as f64);
        table
            .row("Failed batches while a node is full", Target::Never)
            .esker(written.errors as f64);
        table
            .row("Written while a node is full, MiB/s", Target::None)
            .esker(written.mib_per_second);
        let stored_bytes = machine::stored_bytes(&servers.data_directory(0).join("logs"));
        table
            .row("On the full node's disk, MiB", Target::None)
            .esker(mib(stored_bytes))
            .against("Its limit", mib(limit.0));
        acked.write(&topic, &topic.partitions).await;
        acked.check(&topic, &topic.partitions).await;
        load::read_back(&topic, filling.records + written.records).await;

        let began = Instant::now();
        for &partition in &topic.partitions {
            topic.expect("truncate", topic.client.truncate(&topic.name, partition, END).await);
        }
        topic.await_in_sync(NODES).await;
        table
            .row("Truncation to all replicas in sync, s", Target::None)
            .esker(began.elapsed().as_secs_f64());
    }
}
