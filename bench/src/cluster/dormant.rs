//! What a dormant partition costs, and what its next write pays for that.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::acked_records::AckedRecords;
use crate::machine;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Topic;

/// Long enough to go dormant, and then for the node to return its freed memory.
const REST: Duration = Duration::from_secs(25);
const WRITES: usize = 200;

pub async fn run(plan: &Plan, table: &mut Table, nodes: usize) {
    let count = plan.count(5000);
    table.note(format!(
        "{count} partitions × {nodes} replica(s) with default settings, and one record in each. After \
         {REST:?} of rest, up to {WRITES} of them are written twice, one write at a time. Memory is \
         the rise in the costliest node's `RssAnon`."
    ));
    let mut servers = Servers::start(Product::Esker, nodes).await;
    let before_mib = servers.measure(machine::anonymous_mib);
    let topic = Topic::create(&servers, "dormant", count, &[]).await;
    let mut acked = AckedRecords::open(&topic).await;
    topic.await_in_sync(nodes).await;
    for _ in plan.rounds() {
        sleep(REST).await;
        let after_mib = servers.measure(machine::anonymous_mib);
        let rises = after_mib.iter().zip(&before_mib).map(|(after, before)| after - before);
        let each_kib = rises.fold(0.0, f64::max) * 1024.0 / f64::from(count);
        table.row("Memory for an idle replica, KiB", Target::AtMost(16.0)).esker(each_kib);

        let mut extra_ms = Vec::new();
        for &partition in topic.partitions.iter().take(WRITES) {
            let mut times_ms = [0.0; 2];
            for time_ms in &mut times_ms {
                let began = Instant::now();
                acked.write(&topic, &[partition]).await;
                *time_ms = began.elapsed().as_secs_f64() * 1000.0;
            }
            extra_ms.push(times_ms[0] - times_ms[1]);
        }
        extra_ms.sort_by(f64::total_cmp);
        for (name, percent) in [("median", 50), ("p95", 95)] {
            let measure = format!("The write that wakes it takes longer by, {name}, ms");
            table
                .row(&measure, Target::Under(10.0))
                .esker(extra_ms[extra_ms.len() * percent / 100]);
        }
    }
    acked.check(&topic, &topic.partitions).await;
}
