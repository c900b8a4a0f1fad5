//! From a bucket whose newest records are in tail objects to a served record.

use std::time::Duration;

use esker_client::OffsetQuery;
use esker_tests::eventually;
use tokio::time::sleep;

use super::NO_FRAGMENTS;
use crate::acked_records::AckedRecords;
use crate::load;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::Table;
use crate::tier::FarStore;
use crate::tier::restore::time_restore;
use crate::topic::{CACHED, Topic};

/// A dry run reads every tail object, which is too costly to do as often as the harness would.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(plan: &Plan, table: &mut Table) {
    let (partitions, size) = (plan.count(1000), plan.mib(250));
    table.note(format!(
        "{size} in {partitions} partitions, none of it in a fragment. With roots, each partition \
         has published one record before. Each turn fills a new bucket, runs `esker restore \
         --take-over` and `esker serve` in a new directory, and reads the last partition's first \
         record."
    ));
    for side in plan.turns(2) {
        // A restored node puts the tails into fragments, so a bucket is good for only one turn.
        let store = FarStore::start().await;
        let mut lost = Servers::from(store.node().start().await);
        let mut topic = Topic::create(&lost, "wide", partitions, &[CACHED, NO_FRAGMENTS]).await;
        let acked = AckedRecords::open(&topic).await;
        if side == 0 {
            topic.flush().await;
            store.proxy.clear();
        }
        load::produce(&topic, size).await;
        let records = topic.offsets(OffsetQuery::Latest).await;
        eventually("the tail objects have every record", async || {
            sleep(POLL_INTERVAL).await;
            store.restorable_records().await == records
        })
        .await;
        lost.process(0).kill();
        let has_fragments = store.proxy.requests().iter().any(|it| it.moves_fragment("PUT"));
        assert!(!has_fragments, "some of the records are in fragments");
        store.recede(table);
        let case = ["With roots", "Without roots"][side];
        time_restore(table, case, &store, &mut topic, (&acked, records)).await;
    }
}
