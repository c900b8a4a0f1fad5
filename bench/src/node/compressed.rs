//! Batches of the size that a producer with default settings sends, in each codec.

use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Durability::Cached;
use crate::trial;

const PARTITIONS: i32 = 4;
const FLAGS: &str =
    "--values json --record-size 190 --batch-size 15200 --connections 8 --in-flight 5";
/// Each codec, with its targets for throughput and for CPU.
const CODECS: [(&str, Target, Target); 4] = [
    ("lz4", Target::RatioAtLeast(2.0), Target::RatioAtMost(0.4)),
    ("zstd", Target::RatioAtLeast(1.75), Target::RatioAtMost(0.5)),
    ("snappy", Target::RatioAtLeast(1.75), Target::None),
    ("gzip", Target::RatioAtLeast(1.75), Target::None),
];

pub async fn run(plan: &Plan, table: &mut Table) {
    let (seconds, warming, size) = (plan.count(2), plan.count(5), plan.mib(512));
    table.note(format!(
        "`{FLAGS}`, which is 80 records a batch, for {seconds} s to {PARTITIONS} partitions, \
         cached. Kafka is first warmed up for {warming} s with each codec."
    ));
    let flags = |codec, seconds| format!("{FLAGS} --compression {codec} --duration {seconds}s");
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, 1).await;
        for (codec, ..) in CODECS.iter().filter(|_| product.needs_warming()) {
            trial::produce(&mut servers, PARTITIONS, Cached, size, &flags(*codec, warming)).await;
        }
        sides.push(servers);
    }
    for (codec, speed, cost) in CODECS {
        for side in plan.turns(sides.len()) {
            let (product, flags) = (sides[side].product(), flags(codec, seconds));
            let spent = trial::produce(&mut sides[side], PARTITIONS, Cached, size, &flags).await;
            table
                .row(&format!("Batches in {codec}, thousands of records a second"), speed)
                .record(product, spent.report.records_per_second / 1000.0);
            table
                .row(&format!("Batches in {codec}, server CPU µs a record"), cost)
                .record(product, spent.cpu_us_per_record());
        }
    }
}
