//! A node with many partitions and much data, killed with none of it synced.

use std::time::Instant;

use esker_client::OffsetQuery;

use crate::acked_records::AckedRecords;
use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Durability;
use crate::trial::Trial;

pub async fn run(plan: &Plan, table: &mut Table) {
    let (partitions, size) = (plan.count(1000), plan.mib(5 << 10));
    table.note(format!(
        "Each round writes {size} to {partitions} new partitions, cached, and sends SIGKILL at \
         once. The time runs until every partition has acknowledged a record."
    ));
    let products = plan.products();
    for side in plan.turns(products.len()) {
        let mut servers = Servers::start(products[side], 1).await;
        let mut trial = Trial::begin(&mut servers, partitions, Durability::Cached, size).await;
        trial.produce(&format!("--size {}", size.0)).await;
        let end = trial.topic.offsets(OffsetQuery::Latest).await;
        trial.servers.process(0).kill();

        let began = Instant::now();
        trial.servers.launch(0).await;
        trial.topic.client = trial.servers.client().await;
        AckedRecords::open(&trial.topic).await;
        table
            .row("Start to serving after `kill -9`, s", Target::RatioAtMost(0.1))
            .record(trial.product(), began.elapsed().as_secs_f64());
        table
            .row("Read from the disk meanwhile, GiB", Target::None)
            .record(trial.product(), trial.servers.measure(machine::disk_read_gib)[0]);
        let read = trial.consume(1).await.report.records as i64;
        assert!(read >= end + i64::from(partitions), "{read} records are left of {end}");
    }
}
