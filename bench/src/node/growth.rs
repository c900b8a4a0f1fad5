//! Whether memory grows with the data.

use std::time::Duration;

use crate::load::Load;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic};
use crate::trial::PARTITIONS;
use crate::{load, machine};

const REST: Duration = Duration::from_secs(1);

pub async fn run(plan: &Plan, table: &mut Table) {
    let size = plan.mib(256);
    table.note(format!(
        "1× is {size}, in {PARTITIONS} partitions with `{CACHED}`. Memory is read {REST:?} after \
         the data has been written, tiered to the default store and read back."
    ));
    // openraft's fixed rings take a replica's first few thousand entries to become resident.
    for batch_size in plan.rounds().flat_map(|_| ["256KiB", "16KiB"]) {
        let mut servers = Servers::start(Product::Esker, 1).await;
        let topic = Topic::create(&servers, "growing", PARTITIONS, &[CACHED]).await;
        let mut records = 0;
        let mut add = async |times: u64| {
            let flags = format!("--size {} --batch-size {batch_size}", size.0 * times);
            records += Load::start("produce", &topic, &flags).finish().await.flawless().records;
            topic.flush().await;
            load::read_back(&topic, records).await;
            tokio::time::sleep(REST).await;
            servers.measure(machine::anonymous_mib)[0]
        };
        let (once, tenfold) = (add(1).await, add(9).await);
        table
            .row(
                &format!("Anonymous memory after 10× the data, {batch_size} batches, MiB"),
                Target::RatioAtMost(1.2),
            )
            .esker(tenfold)
            .against("After 1×", once);
    }
}
