//! Producing and consuming large batches flat out at equal durability, on one node or on three.

use bytesize::ByteSize;

use crate::floor;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Durability;
use crate::trial::{self, Measured, PARTITIONS, Trial};

/// The targets for throughput and for CPU.
const PRODUCING: [Target; 2] = [Target::RatioAtLeast(1.75), Target::RatioAtMost(0.5)];
const REPLICATING: [Target; 2] = [Target::RatioAtLeast(2.0), Target::RatioAtMost(0.5)];
const SHARING: [Target; 2] = [Target::RatioAtLeast(1.2), Target::RatioAtMost(0.85)];
const CONSUMING: [Target; 2] = [Target::RatioAtLeast(1.0), Target::RatioAtMost(1.0)];
const NEAR_THE_FLOOR: Target = Target::RatioAtMost(1.5);

fn record(table: &mut Table, work: &str, targets: [Target; 2], product: Product, spent: &Measured) {
    table.row(&format!("{work}, MiB/s"), targets[0]).record(product, spent.report.mib_per_second);
    table
        .row(&format!("{work}, server CPU s/GiB"), targets[1])
        .record(product, spent.cpu_seconds_per_gib());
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
        warm_up(&mut servers, cached).await;
        sides.push(servers);
    }
    for (durability, size) in Durability::BOTH.into_iter().zip([cached, synced]) {
        let work = format!("Produce, {durability}");
        for side in plan.turns(sides.len()) {
            let mut trial = Trial::begin(&mut sides[side], PARTITIONS, durability, size).await;
            let product = trial.product();
            let settings = durability.settings(product).join(" ");
            table.note(format!("{work}, on {product:?}: `{settings}`"));

            let produced = trial.produce(&format!("--size {}", size.0)).await;
            let targets = if nodes == 1 { PRODUCING } else { REPLICATING };
            record(table, &work, targets, product, &produced);
            if (durability == Durability::Synced) == (product == Product::Esker) {
                let work = "Produce, defaults (only Esker syncs)";
                record(table, work, [Target::None; 2], product, &produced);
            }
            let (mut consumed, mut memory_mib) = (None, produced.memory_mib);
            if durability == Durability::Cached && nodes == 1 {
                let (one, eight) = (trial.consume(1).await, trial.consume(8).await);
                record(table, "Consume, 1 group", CONSUMING, product, &one);
                record(table, "Consume, 8 groups", CONSUMING, product, &eight);
                (memory_mib, consumed) = (memory_mib.max(eight.memory_mib), Some(one));
            }
            table
                .row(&format!("Memory under load, {durability}, MiB"), Target::RatioAtMost(0.15))
                .record(product, memory_mib);
            trial.end().await;
            if nodes == 1 && product == Product::Esker {
                let floor = floor::measure(size, durability);
                let mut compare = |work: &str, spent: &Measured, floor| {
                    let row = table.row(&format!("{work}, CPU s/GiB"), NEAR_THE_FLOOR);
                    row.esker(spent.cpu_seconds_per_gib()).against("Floor", floor);
                };
                compare(&work, &produced, floor.produce);
                consumed.inspect(|consumed| compare("Consume", consumed, floor.consume));
            }
        }
    }
    if nodes == 1 {
        share_one_partition(plan, table, &mut sides).await;
    }
}

async fn share_one_partition(plan: &Plan, table: &mut Table, sides: &mut [Servers]) {
    let size = plan.mib(512);
    for side in plan.turns(sides.len()) {
        let mut trial = Trial::begin(&mut sides[side], 1, Durability::Cached, size).await;
        trial.produce(&format!("--size {}", size.0)).await;
        let spent = trial.consume(8).await;
        record(table, "Consume, 8 readers of one partition", SHARING, trial.product(), &spent);
        trial.end().await;
    }
}

/// The JVM takes several GiB to warm up.
pub async fn warm_up(servers: &mut Servers, size: ByteSize) {
    let synced = (Durability::Synced, ByteSize(size.0 / 8));
    for (durability, size) in [(Durability::Cached, size), (Durability::Cached, size), synced] {
        trial::produce(servers, PARTITIONS, durability, size, &format!("--size {}", size.0)).await;
    }
}
