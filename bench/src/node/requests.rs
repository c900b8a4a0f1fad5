//! Many producers that each send one small record, and wait for its answer.

use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Durability::{Cached, Synced};
use crate::trial::{self, PARTITIONS};

pub fn flags(connections: i32, record_size: &str) -> String {
    format!("--connections {connections} --in-flight 1 --record-size {record_size} --batch-size 0")
}

pub async fn run(plan: &Plan, table: &mut Table) {
    let (duration, warming, size) = (plan.seconds(2), plan.seconds(15), plan.mib(256));
    table.note(format!(
        "64 connections, each with one request of one record in flight, for {duration:?}. The \
         cached rows have 100-byte records, and the synced rows have 1 KiB records. Kafka is first \
         warmed up for {warming:?}."
    ));
    let lasting = |time: std::time::Duration, record_size| {
        format!("{} --duration {}s", flags(64, record_size), time.as_secs())
    };
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, 1).await;
        let warming = if product.needs_warming() { warming } else { duration };
        trial::produce(&mut servers, PARTITIONS, Cached, size, &lasting(warming, "100")).await;
        trial::produce(&mut servers, PARTITIONS, Synced, size, &lasting(duration, "1KiB")).await;
        sides.push(servers);
    }
    for (work, partitions, durability, record_size, times) in [
        ("Small requests, cached, 64 partitions", 64, Cached, "100", 1.75),
        ("Small requests, cached, 1 partition", 1, Cached, "100", 1.75),
        ("Small requests, synced, 100 partitions", 100, Synced, "1KiB", 8.0),
        ("Small requests, synced, 1 partition", 1, Synced, "1KiB", 20.0),
    ] {
        for side in plan.turns(sides.len()) {
            let (product, flags) = (sides[side].product(), lasting(duration, record_size));
            let spent =
                trial::produce(&mut sides[side], partitions, durability, size, &flags).await;
            table
                .row(&format!("{work}, a second"), Target::RatioAtLeast(times))
                .record(product, spent.report.records_per_second);
            table
                .row(&format!("{work}, server CPU µs each"), Target::None)
                .record(product, spent.cpu_us_per_record());
        }
    }
}
