//! What tiering costs a producer.

use std::time::Instant;

use esker_tests::StoreFault;

use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::tier::FarStore;
use crate::topic::Durability;
use crate::trial::{PARTITIONS, Trial};

pub async fn run(plan: &Plan, table: &mut Table) {
    let size = plan.mib(1024);
    table.note(format!(
        "{size} to {PARTITIONS} partitions. To set the store's own work aside, a proxy at the \
         lowest priority receives the fragments and drops them. MinIO has the other objects. \
         Tail objects are off: `tails/produce` measures what they cost."
    ));
    let store = FarStore::start().await;
    store.proxy.set(StoreFault::SwallowRecords);
    machine::yield_cores(std::process::id());
    let mut servers = Servers::from(store.node().start().await);
    servers.set_tail_uploads(false).await;
    for durability in Durability::BOTH {
        for side in plan.turns(2) {
            let mut trial = Trial::begin(&mut servers, PARTITIONS, durability, size).await;
            let flags = format!("--size {}", size.0);
            let speed = format!("Produce while tiering, {durability}, MiB/s");
            let target =
                Target::RatioAtLeast(if durability == Durability::Cached { 0.8 } else { 0.9 });
            if side == 0 {
                // The deleted topic must leave the disk and the store before the next turn.
                trial.topic.set("undo.ms", "0").await;
                trial.topic.set("remote.storage.enable", "true").await;
                let tiered = trial.produce(&flags).await.report.mib_per_second;
                let ended = Instant::now();
                trial.topic.flush().await;
                table.row(&speed, target).esker(tiered);
                table
                    .row(&format!("The rest of the upload, {durability}, s"), Target::None)
                    .esker(ended.elapsed().as_secs_f64());
            } else {
                let untiered = trial.produce(&flags).await.report.mib_per_second;
                table.row(&speed, target).against("Tiering off", untiered);
            }
            trial.end().await;
        }
    }
}
