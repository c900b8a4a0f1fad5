//! Kafka's own producer and consumer with their default settings, side by side on a tiered topic.

use std::io::Write;
use std::path::Path;

use bytesize::KIB;
use esker_tests::{Process, tools};
use tempfile::NamedTempFile;

use super::NODES;
use crate::load;
use crate::node::tools::{JVM_OPTIONS, fields};
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic};
use crate::trial::{Measured, spend};

const PARTITIONS: i32 = 100;

/// What the producer reports for the records after its warm-up.
struct Produced {
    records_per_second: f64,
    p99_ms: f64,
}

pub async fn run(plan: &Plan, table: &mut Table) {
    let records = plan.mib(256).0 / KIB;
    table.note(format!(
        "`ProducerPerformance` writes {records} records of 1 KiB to {PARTITIONS} partitions × \
         {NODES} replicas, cached, while `ConsumerPerformance` reads them. The producer's figures \
         leave out its first half. Esker tiers to MinIO, and Kafka does not tier."
    ));
    let mut payload = NamedTempFile::new().unwrap();
    payload.write_all(&[b'x'; KIB as usize]).unwrap();
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, NODES).await;
        if product.needs_warming() {
            exchange(&mut servers, "warm", payload.path(), 4 * records, None).await;
        }
        sides.push(servers);
    }
    // The fastest round of the last side, which is Kafka's if it runs.
    let mut top: f64 = 0.0;
    for (turn, side) in plan.turns(sides.len()).enumerate() {
        let (product, name) = (sides[side].product(), format!("full-{turn}"));
        let spent = exchange(&mut sides[side], &name, payload.path(), records, None).await;
        let speed = spent.report.records_per_second;
        table.row("Mixed workload, MiB/s", Target::None).record(product, speed / KIB as f64);
        table
            .row("Mixed workload, server CPU µs a record", Target::None)
            .record(product, spent.cpu_seconds * 1e6 / records as f64);
        if side == sides.len() - 1 {
            top = top.max(speed);
        }
    }
    let rate = (top / 2.0) as u64;
    table.note(format!("Half load is {rate} records a second."));
    for (turn, side) in plan.turns(sides.len()).enumerate() {
        let (product, name) = (sides[side].product(), format!("half-{turn}"));
        let records = rate * plan.seconds(16).as_secs();
        let spent = exchange(&mut sides[side], &name, payload.path(), records, Some(rate)).await;
        table
            .row("Mixed workload, produce p99 at half load, ms", Target::None)
            .record(product, spent.report.p99_ms);
    }
}

/// Writes and reads `records` in a new topic, at `rate` a second or flat out.
async fn exchange(
    servers: &mut Servers,
    name: &str,
    payload: &Path,
    records: u64,
    rate: Option<u64>,
) -> Measured<Produced> {
    let settings: &[&str] = match servers.product() {
        // The deleted topic must leave the disks and the store before the next turn.
        Product::Esker => &[CACHED, "fragment.ms=5000", "undo.ms=0"],
        Product::Kafka => &[],
    };
    let topic = Topic::create(servers, name, PARTITIONS, settings).await;
    topic.await_in_sync(NODES).await;
    let tool = |class: &str| {
        let mut java = tools::java(&JVM_OPTIONS, &format!("org.apache.kafka.tools.{class}"));
        java.args(["--bootstrap-server", &topic.bootstrap, "--topic", name]);
        java.args(["--num-records", &records.to_string()]);
        java
    };
    let (mut producer, mut consumer) = (tool("ProducerPerformance"), tool("ConsumerPerformance"));
    producer.args(["--throughput", &rate.map_or("-1".to_owned(), |rate| rate.to_string())]);
    producer.args(["--warmup-records", &(records / 2).to_string(), "--payload-file"]).arg(payload);
    consumer.args(["--hide-header", "--timeout", "60000"]);

    let both =
        async { tokio::join!(Process::run(&mut producer, ""), Process::run(&mut consumer, "")) };
    let Measured { report: (produced, consumed), cpu_seconds, memory_mib } =
        spend(servers, both).await;
    let (read, _) = fields(&consumed, [4, 9]);
    assert!(read >= records as f64, "the consumer read {read} of {records} records");
    load::read_back(&topic, records).await;
    topic.delete(servers, records * KIB).await;
    let (records_per_second, p99_ms) = fields(&produced, [1, 6]);
    Measured { report: Produced { records_per_second, p99_ms }, cpu_seconds, memory_mib }
}
