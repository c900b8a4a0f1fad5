//! From nothing but the bucket to a served record.

use std::time::Instant;

use bytesize::ByteSize;
use esker_client::OffsetQuery;

use super::far_store::FarStore;
use crate::acked_records::AckedRecords;
use crate::load;
use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic};

pub async fn run(plan: &Plan, table: &mut Table) {
    let (partitions, size) = (plan.count(1000), plan.mib(250));
    table.note(format!(
        "{size} in {partitions} partitions. Each round runs `esker restore --take-over` and \
         `esker serve` in a new directory, and reads the last partition's first record."
    ));
    let store = FarStore::start().await;
    let mut lost = Servers::from(store.node().start().await);
    let mut topic = Topic::create(&lost, "wide", partitions, &[CACHED]).await;
    let acked = AckedRecords::open(&topic).await;
    load::produce(&topic, size).await;
    topic.flush().await;
    let records = topic.offsets(OffsetQuery::Latest).await;
    lost.process(0).kill();
    store.recede(table);

    for _ in plan.rounds() {
        time_restore(table, "From fragments", &store, &mut topic, (&acked, records)).await;
    }
}

/// Restores a new node from `store`, and checks that `topic` then has all of its `records`.
pub async fn time_restore(
    table: &mut Table,
    case: &str,
    store: &FarStore,
    topic: &mut Topic,
    (acked, records): (&AckedRecords, i64),
) {
    // Without a journal, ext4 is slow to create files just after many were deleted. So the lost node's
    // directory still exists, and earlier deletions are synced.
    machine::level(ByteSize(0));
    let began = Instant::now();
    let new_node = store.restore().await;
    let restored = began.elapsed();
    let new_node = Servers::from(new_node.start().await);
    (topic.client, topic.bootstrap) = (new_node.client().await, new_node.bootstrap());
    acked.check(topic, &topic.partitions[topic.partitions.len() - 1..]).await;
    table
        .row(&format!("{case}: restore to first record served, s"), Target::Under(10.0))
        .esker(began.elapsed().as_secs_f64());
    table
        .row(&format!("{case}: of that, `esker restore`, s"), Target::None)
        .esker(restored.as_secs_f64());

    assert_eq!(topic.offsets(OffsetQuery::Latest).await, records, "the restored records");
    acked.check(topic, &topic.partitions).await;
}
