//! What a checkpoint writes, as the aborted transactions of an untiered topic pile up. Kafka appends
//! each abort to an index file, and has no such checkpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use esker_tests::{eventually, files_under};
use futures::future::join_all;

use super::transactions::{PARTITIONS, Producer};
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{Topic, UNTIERED};

const PRODUCERS: usize = 16;
/// Every count of aborts is a multiple of a chunk's, so the checkpoints differ only in their chunks.
const CHUNK_ABORTS: usize = 256;
/// A checkpoint is written 5 seconds after a change.
const QUIET_TIME: Duration = Duration::from_secs(6);

pub async fn run(plan: &Plan, table: &mut Table) {
    let few = plan.count(8) as usize * CHUNK_ABORTS;
    table.note(format!(
        "Each of {} partitions gets {few} aborted transactions, and then ten times as many in all. \
         After each, one transaction commits, and the state files' growth is its checkpoints' cost.",
        PARTITIONS.len()
    ));
    for _ in plan.rounds() {
        let servers = Servers::start(Product::Esker, 1).await;
        let topic = Topic::create(&servers, "aborted", PARTITIONS.len() as i32, &[UNTIERED]).await;
        let starting = (0..PRODUCERS).map(|it| Producer::start(&servers, format!("writer-{it}")));
        let mut producers = join_all(starting).await;
        let few_bytes = abort_and_measure(&servers, &topic, &mut producers, few).await;
        let many_bytes = abort_and_measure(&servers, &topic, &mut producers, 9 * few).await;
        table
            .row("A checkpoint after ten times the aborts, bytes", Target::RatioAtMost(1.2))
            .esker(many_bytes)
            .against("After the first", few_bytes);
    }
}

async fn abort_and_measure(
    servers: &Servers,
    topic: &Topic,
    producers: &mut [Producer],
    aborts: usize,
) -> f64 {
    let aborting = producers.iter_mut().map(async |producer| {
        for _ in 0..aborts / PRODUCERS {
            producer.end_one(&topic.name, false).await;
        }
    });
    join_all(aborting).await;
    tokio::time::sleep(QUIET_TIME).await;

    let id = topic.expect("describe", topic.client.topic(&topic.name).await).id;
    let before = state_files(servers, id);
    producers[0].end_one(&topic.name, true).await;
    let mut written_bytes: Vec<u64> = Vec::new();
    eventually("each partition has written a checkpoint", async || {
        let growth = state_files(servers, id).into_iter().map(|(name, size_bytes)| {
            size_bytes.saturating_sub(before.get(&name).copied().unwrap_or(0))
        });
        written_bytes = growth.filter(|bytes| *bytes > 0).collect();
        written_bytes.len() >= PARTITIONS.len()
    })
    .await;
    written_bytes.iter().sum::<u64>() as f64 / PARTITIONS.len() as f64
}

/// The size of each state file of a topic's partitions.
fn state_files(servers: &Servers, topic_id: u128) -> BTreeMap<String, u64> {
    let prefix = format!("{topic_id:032x}");
    let is_wanted =
        |name: &str| name.replace('-', "").starts_with(&prefix) && name.ends_with(".state");
    let files = files_under(&servers.data_directory(0).join("logs")).into_iter();
    files.filter(|(name, _)| is_wanted(name)).collect()
}
