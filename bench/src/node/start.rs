//! A node that starts with nothing: how soon it takes a record, and how small it then is.

use std::time::Instant;

use crate::acked_records::AckedRecords;
use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Topic;

pub async fn run(plan: &Plan, table: &mut Table) {
    let rest = plan.seconds(2);
    table.note(format!(
        "The time includes making the topic, but not formatting Kafka's directory. Memory includes \
         mapped files, and is read {rest:?} later."
    ));
    // A first start brings each program's files into the page cache.
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start(product, 1).await;
        servers.process(0).kill();
        sides.push(servers);
    }
    for side in plan.turns(sides.len()) {
        let (product, servers) = (sides[side].product(), &mut sides[side]);
        servers.wipe(0).await;
        machine::level(plan.mib(256));

        let began = Instant::now();
        servers.launch(0).await;
        let topic = Topic::create(servers, "first", 1, &[]).await;
        let acked = AckedRecords::open(&topic).await;
        table
            .row("Start to serving, empty, ms", Target::RatioAtMost(0.1))
            .record(product, began.elapsed().as_secs_f64() * 1000.0);

        acked.check(&topic, &topic.partitions).await;
        tokio::time::sleep(rest).await;
        table
            .row("Idle resident memory, MiB", Target::Under(40.0))
            .record(product, servers.measure(machine::resident_mib)[0]);
        servers.process(0).kill();
    }
}
