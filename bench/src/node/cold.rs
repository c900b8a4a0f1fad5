//! A producer's latency beside a consumer whose records are not in the page cache.

use crate::load::{self, Load};
use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Durability::Cached;
use crate::topic::Topic;
use crate::trial::{self, PARTITIONS};

const FLAGS: &str = "--rate 2000 --record-size 100 --batch-size 0";

pub async fn run(plan: &Plan, table: &mut Table) {
    let (duration, size) = (plan.seconds(2), plan.mib(2048));
    table.note(format!(
        "`{FLAGS}` for {duration:?} to one cached partition, while a consumer at the lowest \
         priority reads {size} of another topic that was dropped from the page cache."
    ));
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, 1).await;
        if product.needs_warming() {
            let flags = format!("--record-size 100 --batch-size 0 --duration {}s", plan.count(10));
            trial::produce(&mut servers, PARTITIONS, Cached, plan.mib(64), &flags).await;
        }
        sides.push(servers);
    }
    for (turn, side) in plan.turns(sides.len()).enumerate() {
        let (servers, product) = (&sides[side], sides[side].product());
        let settings = Cached.settings(product);
        let old = Topic::create(servers, &format!("old-{turn}"), PARTITIONS, settings).await;
        let live = Topic::create(servers, &format!("live-{turn}"), 1, settings).await;
        let written = load::produce(&old, size).await;
        machine::drop_from_page_cache(&servers.data_directory(0));

        let quiet = Load::produce_for(&live, duration, FLAGS).finish().await.flawless();
        let reading = Load::start("consume", &old, "").yielding_cores();
        let beside = Load::produce_for(&live, duration, FLAGS).finish().await.flawless();
        let read = reading.finish().await;
        assert!(read.records >= written.records, "the consumer got {} records", read.records);
        for (measure, value) in [
            ("Produce p99 beside a cold consumer, ms", beside.latency_ms.p99),
            ("Produce p99 without it, ms", quiet.latency_ms.p99),
            ("The cold consumer, MiB/s", read.mib_per_second),
        ] {
            table.row(measure, Target::None).record(product, value);
        }
        load::read_back(&live, quiet.records + beside.records).await;
        old.delete(servers, written.bytes).await;
    }
}
