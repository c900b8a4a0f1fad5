//! From a bucket whose records are all in tail objects to a served record.

use std::time::{Duration, Instant};

use esker_client::OffsetQuery;
use esker_tests::eventually;
use tokio::time::sleep;

use super::NO_FRAGMENTS;
use crate::acked_records::AckedRecords;
use crate::load;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::tier::FarStore;
use crate::topic::{CACHED, Topic};

/// A dry run reads every tail object, which is too costly to do as often as the harness would.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(plan: &Plan, table: &mut Table) {
    let (partitions, size) = (plan.count(1000), plan.mib(250));
    table.note(format!(
        "{size} in {partitions} partitions, none of it in a fragment. Each round fills a new \
         bucket, runs `esker restore --take-over` and `esker serve` in a new directory, and reads \
         the last partition's first record."
    ));
    for _ in plan.rounds() {
        // A restored node puts the tails into fragments, so a bucket is good for only one round.
        let store = FarStore::start().await;
        let lost = Servers::from(store.node().start().await);
        let mut topic = Topic::create(&lost, "wide", partitions, &[CACHED, NO_FRAGMENTS]).await;
        let acked = AckedRecords::open(&topic).await;
        load::produce(&topic, size).await;
        let records = topic.offsets(OffsetQuery::Latest).await;
        eventually("the tail objects have every record", async || {
            sleep(POLL_INTERVAL).await;
            store.restorable_records().await == records
        })
        .await;
        drop(lost);
        let has_fragments = store.proxy.requests().iter().any(|it| it.moves_fragment("PUT"));
        assert!(!has_fragments, "some of the records are in fragments");
        store.recede(table);

        let began = Instant::now();
        let new_node = store.restore().await;
        let restored = began.elapsed();
        let new_node = Servers::from(new_node.start().await);
        (topic.client, topic.bootstrap) = (new_node.client().await, new_node.bootstrap());
        acked.check(&topic, &[partitions - 1]).await;
        table
            .row("Restore from tails to first record served, s", Target::Under(10.0))
            .esker(began.elapsed().as_secs_f64());
        table.row("Of that, `esker restore`, s", Target::None).esker(restored.as_secs_f64());

        assert_eq!(topic.offsets(OffsetQuery::Latest).await, records, "the restored records");
        acked.check(&topic, &topic.partitions).await;
    }
}
