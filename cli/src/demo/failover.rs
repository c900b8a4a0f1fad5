//! Three nodes: a leader is killed under load, and nothing that was acknowledged is lost.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use esker_client::Producer;
use tokio::time::Instant;

use super::dataset::{Dataset, TOPIC};
use super::nodes::Nodes;
use crate::cluster;
use crate::output::{say, size};
use crate::progress::{Progress, Unit};

/// Records between waits for acknowledgement: few, so that a wait is the stall and little else.
const ROUND_RECORDS: u64 = 512;

pub async fn show(nodes: &mut Nodes, dataset: &Dataset) -> Result<()> {
    say("1. Starting three nodes, with one directory as their object store.\n")?;
    let client = &nodes.start(3).await?;
    let topic = dataset.create_topic(client, &[]).await?;
    ensure!(topic.partition(0)?.replicas.len() == 3, "the topic did not get three replicas");
    say(cluster::describe(&client.cluster_status().await?))?;

    let total = size(dataset.size_bytes());
    say(format_args!(
        "\n2. Writing {total}, and killing a leader with SIGKILL part of the way through."
    ))?;
    let mut producer = Producer::new(client, TOPIC).await?;
    let progress = Progress::start("Writing", Unit::Bytes, Some(dataset.size_bytes()));
    let victim =
        client.topic(TOPIC).await?.partition(0)?.leader.context("there is no leader to kill")?;
    let (mut stall, mut acknowledged_before) = (Duration::ZERO, None);
    for first in (0..dataset.records).step_by(ROUND_RECORDS as usize) {
        let (start, end) = (Instant::now(), dataset.records.min(first + ROUND_RECORDS));
        dataset.write(&mut producer, first..end, &progress).await?;
        producer.dispatch().await?;
        if acknowledged_before.is_none() && end > dataset.records / 3 {
            acknowledged_before = Some(producer.acknowledged());
            nodes.kill(victim).await?;
        }
        producer.flush().await?;
        if acknowledged_before.is_some() {
            stall = stall.max(start.elapsed());
        }
    }
    drop(progress);
    let before = acknowledged_before.unwrap_or_default();
    say(format_args!("   Node {victim} died after {before} records had been acknowledged."))?;
    say(format_args!(
        "   Writes stalled for {stall:.1?}, and went on to {}.\n",
        producer.acknowledged()
    ))?;
    say(cluster::describe(&client.cluster_status().await?))?;

    say("\n3. Reading everything back from the two that are left.")?;
    let ends = dataset.check_ends(client).await?;
    let checked = dataset.check(client, &dataset.offsets_after(0), &ends).await?;
    say(format_args!("   All {checked} records are there, each once and in order."))
}
