//! What tail objects cost a synced producer.

use esker_tests::StoreFault;

use super::store_counters::{self, PUT_BYTES};
use crate::acked_records::AckedRecords;
use crate::load::{self, Load};
use crate::machine;
use crate::node::requests;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::tier::FarStore;
use crate::topic::Topic;

pub async fn run(plan: &Plan, table: &mut Table) {
    // Three tail objects are due in this time.
    let (duration, flags) = (plan.seconds(9), requests::flags(64, "1KiB"));
    table.note(format!(
        "`{flags}` for {duration:?}, to a synced and tiered topic. Each turn has a new node and \
         bucket. To set the store's own work aside, a proxy at the lowest priority receives the \
         fragments and tail objects, and drops them. The uploaded share shows whether it kept up."
    ));
    for (case, partitions) in [("1 partition", 1), ("100 partitions", 100)] {
        for side in plan.turns(2) {
            let store = FarStore::start().await;
            let node = store.node().start().await;
            let (address, servers) = (node.http_address(), Servers::from(node));
            servers.set_tail_uploads(side == 0).await;
            let topic = Topic::create(&servers, "live", partitions, &[]).await;
            AckedRecords::open(&topic).await;
            topic.flush().await;
            store.proxy.set(StoreFault::SwallowRecords);
            machine::yield_cores(std::process::id());
            machine::level(plan.mib(256));

            let report = Load::produce_for(&topic, duration, &flags).finish().await.flawless();
            let uploaded = store_counters::read(&address, PUT_BYTES).await / report.bytes as f64;
            for (measure, target, value) in [
                ("requests a second", Target::RatioAtLeast(0.95), report.records_per_second),
                ("p99, ms", Target::RatioAtMost(1.05), report.latency_ms.p99),
                ("uploaded meanwhile, % of the bytes written", Target::None, 100.0 * uploaded),
            ] {
                table.row(&format!("{case}: {measure}"), target).side(side, "Tails off", value);
            }
            load::read_back(&topic, report.records).await;
        }
    }
}
