//! One node: a month of records moves to the object store, is replayed from a date, and is deleted and
//! recovered.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use esker_client::{Client, Member, Producer, Survey};
use jiff::{ToSpan, Zoned};
use tokio::time::{Instant, sleep};

use super::dataset::{Dataset, PARTITIONS, TOPIC};
use super::nodes::Nodes;
use crate::output::{say, size};
use crate::position::Position;
use crate::progress::{Progress, Unit};
use crate::tier;
use crate::undo::deleted_table;

const GROUP: &str = "replay";
const EVICTION_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Small pieces, so that even a short demo has several.
const SETTINGS: &[(&str, &str)] =
    &[("local.retention.ms", "1"), ("segment.bytes", "16777216"), ("fragment.bytes", "16777216")];

pub async fn show(nodes: &mut Nodes, dataset: &Dataset) -> Result<()> {
    say("1. Starting a node, with a directory as its object store.")?;
    let client = &nodes.start(1).await?;
    dataset.create_topic(client, SETTINGS).await?;

    say(format_args!("\n2. Writing {}, stamped over the past month.", size(dataset.size_bytes())))?;
    let start = Instant::now();
    let mut producer = Producer::new(client, TOPIC).await?;
    let progress = Progress::start("Writing", Unit::Bytes, Some(dataset.size_bytes()));
    dataset.write(&mut producer, 0..dataset.records, &progress).await?;
    producer.flush().await?;
    drop(progress);
    say(format_args!(
        "   {} records were acknowledged in {:.1?}.\n",
        producer.acknowledged(),
        start.elapsed()
    ))?;
    say(tier::status_table(&client.tier_status(Some(TOPIC)).await.complete()?))?;

    say("\n3. The topic keeps nothing on disk once it is uploaded, so the history leaves.\n")?;
    tier::wait("Uploading", client.tier_flush(Some(TOPIC))).await?;
    say(tier::status_table(&await_eviction(client).await?))?;

    let midnight = Zoned::now().checked_sub(20.days())?.start_of_day()?;
    say(format_args!(
        "\n4. Replaying from {} through the consumer group {GROUP:?}.",
        midnight.date()
    ))?;
    let sought = Position::Time(midnight.timestamp()).resolve(client, TOPIC, &PARTITIONS).await?;
    let earlier = dataset.records_before(midnight.timestamp().as_millisecond());
    ensure!(sought == dataset.offsets_after(earlier), "the date led to the wrong records");
    client.commit(GROUP, TOPIC, &sought).await?;
    let mut member = Member::join(client, GROUP, TOPIC).await?;
    let from = member.committed().await?;
    ensure!(from == sought, "the group did not start where it was put");
    let (ends, start) = (dataset.check_ends(client).await?, Instant::now());
    let replayed = dataset.check(client, &from, &ends).await?;
    say(format_args!(
        "   {replayed} records came from the object store in {:.1?}.",
        start.elapsed()
    ))?;
    ensure!(member.commit(&ends).await?, "the group could not save its position");
    member.leave().await?;

    say("\n5. Reading the records before that date too.")?;
    let checked = replayed + dataset.check(client, &dataset.offsets_after(0), &from).await?;
    say(format_args!("   All {checked} records are as they were written."))?;
    show_undo(client, dataset).await
}

async fn show_undo(client: &Client, dataset: &Dataset) -> Result<()> {
    say("\n6. Deleting the topic by mistake.\n")?;
    client.delete_topic(TOPIC).await?;
    let deleted = client.deleted_topics().await?;
    say(deleted_table(&deleted))?;

    say(format_args!("\n7. Bringing it back, as `esker topic recover {TOPIC}` does."))?;
    let start = Instant::now();
    client.recover_topic(deleted.last().context("the topic was not kept")?, TOPIC).await?;
    say(format_args!("   That took {:.1?}.", start.elapsed()))?;
    let ends = dataset.check_ends(client).await?;
    let checked = dataset.check(client, &dataset.offsets_after(0), &ends).await?;
    let member = Member::join(client, GROUP, TOPIC).await?;
    ensure!(member.committed().await? == ends, "the group has lost its position");
    member.leave().await?;
    say(format_args!("   All {checked} records are back, and {GROUP:?} is where it stopped."))
}

async fn await_eviction(client: &Client) -> Result<Survey> {
    let _progress = Progress::start("Freeing the disk", Unit::None, None);
    let deadline = Instant::now() + EVICTION_TIMEOUT;
    loop {
        let survey = client.tier_status(Some(TOPIC)).await.complete()?;
        if survey.rows.values().all(|row| row.local_start >= row.high_watermark) {
            return Ok(survey);
        }
        ensure!(
            Instant::now() < deadline,
            "the history is still on disk after {EVICTION_TIMEOUT:?}"
        );
        sleep(POLL_INTERVAL).await;
    }
}
