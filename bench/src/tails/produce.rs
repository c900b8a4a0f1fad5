//! What tail objects cost a synced producer.

use esker_tests::{Esker, Minio};

use super::store_counters::{self, PUT_BYTES};
use crate::acked_records::AckedRecords;
use crate::load::{self, Load};
use crate::machine;
use crate::node::requests;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Topic;

pub async fn run(plan: &Plan, table: &mut Table) {
    // Two tail objects are due in this time.
    let (duration, flags) = (plan.seconds(6), requests::flags(64, "1KiB"));
    table.note(format!(
        "`{flags}` for {duration:?}, to a synced and tiered topic. Each turn has a new node and \
         bucket. MinIO keeps its objects in memory and runs at the lowest priority, so the uploaded \
         share shows whether it kept up."
    ));
    for (case, partitions) in [("1 partition", 1), ("100 partitions", 100)] {
        for side in plan.turns(2) {
            let minio = Minio::start_in_memory().await;
            let node = Esker::new().on(&minio).start().await;
            let (address, servers) = (node.http_address(), Servers::from(node));
            servers.set_tail_uploads(side == 0).await;
            let topic = Topic::create(&servers, "live", partitions, &[]).await;
            AckedRecords::open(&topic).await;
            // A partition's tail is uploaded only once the partition has a root.
            topic.flush().await;
            machine::yield_cores(minio.process.id());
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
