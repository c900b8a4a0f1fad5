//! From the death of a leader to the next acknowledged write.

use std::time::Instant;

use super::NODES;
use crate::acked_records::AckedRecords;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Topic;

pub async fn run(plan: &Plan, table: &mut Table) {
    table.note(
        "Default topics. The node that leads the most partitions gets SIGKILL just after a write, \
         and the time ends when the last of them has acknowledged another."
            .into(),
    );
    for product in plan.products() {
        fail_over(plan, table, product, 1).await;
        if product == Product::Esker {
            fail_over(plan, table, product, plan.count(1000)).await;
        }
    }
}

async fn fail_over(plan: &Plan, table: &mut Table, product: Product, partitions: i32) {
    let mut servers = Servers::start(product, NODES).await;
    let topic = Topic::create(&servers, "failing", partitions, &[]).await;
    let mut acked = AckedRecords::open(&topic).await;
    for round in plan.rounds() {
        topic.await_in_sync(NODES).await;
        acked.write(&topic, &topic.partitions).await;
        let described = topic.describe().await;
        let led_by = |node: usize| {
            let led = described.iter().filter(|it| it.leader == Some(node as i32 + 1));
            led.map(|partition| partition.index).collect::<Vec<_>>()
        };
        let victim = (0..NODES).max_by_key(|&node| led_by(node).len()).unwrap();
        let orphans = led_by(victim);
        assert!(!orphans.is_empty(), "no partition has a leader just after a write");

        let began = Instant::now();
        servers.process(victim).kill();
        acked.write(&topic, &orphans).await;
        let measure = format!("Leader killed to next write, {partitions} partition(s), s");
        table.row(&measure, Target::Under(3.0)).record(product, began.elapsed().as_secs_f64());

        acked.check(&topic, &topic.partitions).await;
        if round + 1 < plan.rounds().end {
            servers.restart(victim).await;
        }
    }
}
