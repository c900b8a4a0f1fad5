//! Producing and consuming flat out at equal durability, on one node or on three.

use bytesize::ByteSize;

use crate::ledger::Ledger;
use crate::load::{self, Report};
use crate::machine::{self, gib};
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{Durability, Topic};

pub const PARTITIONS: i32 = 6;

pub struct Speed {
    pub mib_per_second: f64,
    pub cpu_seconds_per_gib: f64,
}

impl Speed {
    pub fn new(report: &Report, cpu_seconds: f64) -> Speed {
        let cpu_seconds_per_gib = cpu_seconds / gib(report.bytes);
        Speed { mib_per_second: report.mib_per_second, cpu_seconds_per_gib }
    }

    fn record(&self, table: &mut Table, work: &str, product: Product, judged: bool) {
        let target = |target| if judged { target } else { Target::None };
        table
            .row(&format!("{work}, MiB/s"), target(Target::RatioAtLeast(1.0)))
            .record(product, self.mib_per_second);
        table
            .row(&format!("{work}, server CPU s/GiB"), target(Target::RatioAtMost(1.0)))
            .record(product, self.cpu_seconds_per_gib);
    }
}

pub async fn run(plan: &Plan, table: &mut Table, nodes: usize) {
    let (cached, synced) = if nodes == 1 { (2048, 512) } else { (1024, 256) };
    let (cached, synced) = (plan.mib(cached), plan.mib(synced));
    table.note(format!(
        "{PARTITIONS} partitions × {nodes} replica(s), `acks=all`, 1 KiB records in 256 KiB \
         batches. A round writes {cached} cached and {synced} synced."
    ));
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, nodes).await;
        // The JVM takes several GiB to warm up.
        for number in 0..2 {
            turn(&mut servers, &format!("warm-{number}"), Durability::Cached, cached).await;
        }
        turn(&mut servers, "warm-synced", Durability::Synced, ByteSize(synced.0 / 2)).await;
        sides.push(servers);
    }
    for (durability, work, size) in [
        (Durability::Cached, "Produce, cached", cached),
        (Durability::Synced, "Produce, synced", synced),
    ] {
        for (number, side) in plan.turns(sides.len()).enumerate() {
            let (name, product) = (format!("{durability:?}-{number}"), sides[side].product());
            let settings = durability.settings(product).join(" ");
            table.note(format!("{work}, on {product:?}: `{settings}`"));
            let (produce, consume) = turn(&mut sides[side], &name, durability, size).await;
            produce.record(table, work, product, true);
            if durability == Durability::Cached {
                consume.record(table, "Consume", product, nodes == 1);
            }
            if (durability == Durability::Synced) == (product == Product::Esker) {
                produce.record(table, "Produce, defaults (only Esker syncs)", product, false);
            }
        }
    }
}

/// Writes a new topic, reads it back and deletes it.
async fn turn(
    servers: &mut Servers,
    name: &str,
    durability: Durability,
    size: ByteSize,
) -> (Speed, Speed) {
    let settings = durability.settings(servers.product());
    let topic = Topic::create(servers, name, PARTITIONS, settings).await;
    let ledger = Ledger::open(&topic).await;
    topic.await_in_sync(servers.count()).await;
    machine::level(size * servers.count() as u64);

    let before = servers.cpu_seconds();
    let written = load::produce(&topic, size).await;
    let between = servers.cpu_seconds();
    let read = load::read_back(&topic, written.records).await;
    let after = servers.cpu_seconds();

    ledger.check(&topic, &topic.partitions).await;
    topic.delete(servers, written.bytes).await;
    (Speed::new(&written, between - before), Speed::new(&read, after - between))
}
