//! From when a record is due until a consumer has it, at half of the rate that Kafka can take.

use super::NODES;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::sync_probe::SyncProbe;
use crate::table::{Table, Target};
use crate::topic::Durability;
use crate::trial::{self, PARTITIONS, Trial};

const FLAGS: &str = "--batch-size 16KiB --connections 16 --end-to-end";

pub async fn run(plan: &Plan, table: &mut Table) {
    let (duration, warming) = (plan.seconds(6).as_secs(), plan.seconds(30).as_secs());
    let size = plan.mib(512);
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, NODES).await;
        let warming = if product.needs_warming() { warming } else { duration };
        let flags = format!("{FLAGS} --duration {warming}s");
        trial::produce(&mut servers, PARTITIONS, Durability::Cached, size, &flags).await;
        sides.push(servers);
    }
    let flags = format!("{FLAGS} --duration {duration}s");
    for durability in Durability::BOTH {
        let is_synced = durability == Durability::Synced;
        let pacer = sides.last_mut().expect("one side runs");
        let mut top = 0;
        for _ in 0..2 {
            let flat_out = trial::produce(pacer, PARTITIONS, durability, size, &flags).await;
            top = top.max(flat_out.report.records_per_second as u64);
        }
        table.note(format!(
            "`{flags}`, {durability}, to {PARTITIONS} partitions. {:?} takes {top} records a \
             second in the better of two runs flat out, and both are given half of that.",
            pacer.product()
        ));
        for side in plan.turns(sides.len()) {
            let (servers, flags) = (&mut sides[side], format!("{flags} --rate {}", top / 2));
            let mut trial = Trial::begin(servers, PARTITIONS, durability, size).await;
            let probe = is_synced.then(SyncProbe::start);
            let spent = trial.produce(&flags).await;
            if let Some(probe) = probe {
                table
                    .row("A bare program's syncs at the same time, p99, ms", Target::None)
                    .record(trial.product(), probe.p99_ms());
            }
            trial.end().await;
            let latency = spent.report.end_to_end_ms.expect("it was asked for");
            for (name, value, target) in [
                ("p50", latency.p50, Target::None),
                ("p99", latency.p99, Target::RatioAtMost(if is_synced { 0.25 } else { 0.5 })),
                ("p99.9", latency.p999, Target::RatioAtMost(0.5)),
            ] {
                let measure = format!("End to end, {durability}, {name}, ms");
                table.row(&measure, target).record(servers.product(), value);
            }
        }
    }
}
