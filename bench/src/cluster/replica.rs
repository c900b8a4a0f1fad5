//! How much of a tiered partition a new replica copies, while its peers have all of it on disk.

use esker_tests::eventually;

use super::NODES;
use crate::acked_records::AckedRecords;
use crate::load;
use crate::machine::{self, mib};
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic};

pub async fn run(plan: &Plan, table: &mut Table) {
    let (size, fragment) = (plan.mib(2048), plan.mib(64));
    table.note(format!(
        "{size} in fragments of {fragment}, and not flushed. A follower comes back with an empty \
         disk. All that crosses loopback until it is in sync counts as copied. Tail objects are \
         off, because their uploads would cross loopback too."
    ));
    let mut servers = Servers::start(Product::Esker, NODES).await;
    servers.set_tail_uploads(false).await;
    let settings = [CACHED, &format!("fragment.bytes={}", fragment.0)];
    let topic = Topic::create(&servers, "long", 1, &settings).await;
    let written = load::produce(&topic, size).await;
    eventually("every whole fragment is published", async || {
        let status = topic.tier_status().await;
        status.pending_bytes < fragment.0 && status.published_end == status.tiered_end
    })
    .await;
    let mut acked = AckedRecords::open(&topic).await;

    for _ in plan.rounds() {
        topic.await_in_sync(NODES).await;
        let leader = topic.describe().await[0].leader;
        let follower = (0..NODES).rfind(|&node| leader != Some(node as i32 + 1)).unwrap();
        servers.process(follower).kill();
        servers.wipe(follower).await;
        topic.await_in_sync(NODES - 1).await;
        let tail_bytes = topic.tier_status().await.pending_bytes;

        let before = machine::loopback_bytes();
        servers.restart(follower).await;
        topic.await_in_sync(NODES).await;
        let copied_bytes = machine::loopback_bytes() - before;
        assert!(
            copied_bytes >= tail_bytes,
            "the replica is in sync after {copied_bytes} bytes, but {tail_bytes} are not tiered"
        );

        let share = 100.0 * copied_bytes as f64 / written.bytes as f64;
        table.row("Copied by a new replica, % of the partition", Target::Under(2.0)).esker(share);
        table
            .row("Copied by a new replica, MiB", Target::None)
            .esker(mib(copied_bytes))
            .against("Not yet tiered", mib(tail_bytes));
        acked.write(&topic, &topic.partitions).await;
    }
    acked.check(&topic, &topic.partitions).await;
    load::read_back(&topic, written.records).await;
}
