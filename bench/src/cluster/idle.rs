//! What partitions cost when nothing happens in them.

use std::time::Instant;

use tokio::time::sleep;

use super::NODES;
use crate::acked_records::AckedRecords;
use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Topic;

/// Several topics, because Kafka takes longer to make one of this size than a request may last.
const PARTITIONS_PER_TOPIC: i32 = 100;

pub async fn run(plan: &Plan, table: &mut Table) {
    let (count, rest, window) = (plan.count(30), plan.seconds(15), plan.seconds(5));
    table.note(format!(
        "{} partitions × {NODES} replicas with default settings, and one record in each. After \
         {rest:?} of rest, a round is {window:?}. The figures are the costliest node's.",
        count * PARTITIONS_PER_TOPIC
    ));
    for product in plan.products() {
        let mut servers = Servers::start(product, NODES).await;
        let mut topics = Vec::new();
        for number in 0..count {
            let name = format!("idle-{number}");
            let topic = Topic::create(&servers, &name, PARTITIONS_PER_TOPIC, &[]).await;
            topics.push((AckedRecords::open(&topic).await, topic));
        }
        for (_, topic) in &topics {
            topic.await_in_sync(NODES).await;
        }
        sleep(rest).await;
        for _ in plan.rounds() {
            let (before, began) = (servers.measure(machine::cpu_seconds), Instant::now());
            sleep(window).await;
            let after = servers.measure(machine::cpu_seconds);
            let spent = after.iter().zip(before).map(|(after, before)| after - before);
            let share = 100.0 * spent.fold(0.0, f64::max) / began.elapsed().as_secs_f64();
            let memory = servers.measure(machine::resident_mib).into_iter().fold(0.0, f64::max);
            table.row("CPU per node, % of a core", Target::Under(3.0)).record(product, share);
            table
                .row("Resident memory per node, MiB", Target::Under(550.0))
                .record(product, memory);
        }
        for (acked, topic) in &topics {
            acked.check(topic, &topic.partitions).await;
        }
    }
}
