//! How fast a node uploads a backlog, to a store whose connections are each slow.

use std::time::Instant;

use esker_tests::{StoreFault, StoreRequest, eventually};

use super::far_store::FarStore;
use crate::load;
use crate::machine::mib;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic, UNTIERED};
use crate::trial::spend;

/// What four connections to the store can carry.
const FOUR_CONNECTIONS_MIB_PER_SECOND: f64 = 4.0 * 40e6 / (1 << 20) as f64;

fn most_at_once(requests: &[StoreRequest]) -> usize {
    let running_at = |moment: Instant| {
        let is_running =
            |it: &&StoreRequest| it.began <= moment && it.ended.is_none_or(|end| moment < end);
        requests.iter().filter(is_running).count()
    };
    requests.iter().map(|it| running_at(it.began)).max().expect("no fragment was uploaded")
}

pub async fn run(plan: &Plan, table: &mut Table) {
    let size = plan.mib(2048);
    table.note(format!(
        "{size} is written before tiering is turned on, and is then uploaded in fragments of 8 MiB \
         by a node that has uploaded nothing yet. A proxy receives the fragments and drops them."
    ));
    for (case, partitions) in [("One partition", 1), ("256 partitions", plan.count(256))] {
        for _ in plan.rounds() {
            let store = FarStore::start().await;
            store.proxy.set(StoreFault::SwallowRecords);
            let mut servers = Servers::from(store.node().start().await);
            servers.set_tail_uploads(false).await;
            let settings = [UNTIERED, CACHED, "fragment.bytes=8388608"];
            let topic = Topic::create(&servers, "backlog", partitions, &settings).await;
            let written = load::produce(&topic, size).await;
            store.recede(table);

            let began = Instant::now();
            topic.set("remote.storage.enable", "true").await;
            let flushed = eventually("the backlog is in the store", async || {
                topic.client.tier_flush(Some(&topic.name)).await.complete().is_ok()
            });
            let spent = spend(&mut servers, flushed).await;
            let mib_per_second = mib(written.bytes) / began.elapsed().as_secs_f64();

            let mut requests = store.proxy.requests();
            requests.retain(|request| request.moves_fragment("PUT"));
            table
                .row(&format!("{case}: uploaded, MiB/s"), Target::RatioAtLeast(2.0))
                .esker(mib_per_second)
                .against("Four connections", FOUR_CONNECTIONS_MIB_PER_SECOND);
            table
                .row(&format!("{case}: most uploads at once"), Target::None)
                .esker(most_at_once(&requests) as f64);
            table
                .row(&format!("{case}: memory, mapped files aside, MiB"), Target::None)
                .esker(spent.memory_mib);
        }
    }
}
