//! `esker load`
//!
//! A load is an idempotent producer whose id is a hash of the file, and each line always goes to the same
//! partition. So a partition's last sequence number says how far an earlier run has come, and the
//! broker refuses whatever two runs both send.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest::{self, SHA256};
use bytes::Buf;
use esker_api_types::{LOAD_IDS_FROM, json_line, partition_of};
use esker_client::{Client, Error, Producer, Record, Setting, Topic};
use esker_segment::batch::{Builder, Compression, HEADER_BYTES};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use crate::bootstrap::Bootstrap;
use crate::lines::read_line;
use crate::output::{count, remark};
use crate::produce::compression;
use crate::progress::{Progress, Unit};
use crate::topic::Shape;

/// Lines with no key and no partition go to one partition at a time, in runs of this many.
const RUN_LINES: u64 = 500;
/// A load that is held up does not make up for more than this.
const PACE_STEP: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// JSON Lines, as `esker dump` writes them
    file: PathBuf,
    /// At most this many records a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Place records by their keys, and not by their "partition"
    #[arg(long)]
    repartition: bool,
    /// Load a file that has been loaded before, as a new copy of this name
    #[arg(long, value_name = "NAME")]
    again: Option<String>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none", value_parser = compression)]
    compression: Compression,
    #[command(flatten, next_help_heading = "If the topic is missing")]
    shape: Shape,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

struct Line {
    number: u64,
    text: String,
    partition: Option<i32>,
    record: Record,
}

/// A pair is an extreme, and its line's number.
#[derive(Default)]
struct Survey {
    records: u64,
    partition_max: Option<(i32, u64)>,
    size_bytes_max: i64,
    newest_ms: (i64, u64),
    oldest_ms: Option<i64>,
    first_keyless: Option<u64>,
    /// Whether any line's place depends on the number of partitions.
    has_unplaced: bool,
    digest: Vec<u8>,
}

fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Line>>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        file.metadata()?.is_file(),
        "{} is not a file; `esker produce --json` reads a pipe",
        path.display()
    );
    let mut input = BufReader::new(file);
    let texts = (1..).map_while(move |number| {
        read_line(&mut input, number == 1).transpose().map(|text| (number, text))
    });
    Ok(texts.filter(|(_, text)| !text.as_ref().is_ok_and(|it| it.trim().is_empty())).map(
        move |(number, text)| {
            let line = text.and_then(|text| {
                let (partition, record) =
                    json_line::parse(&text, Timestamp::now().as_millisecond())?;
                ensure!(partition.is_none_or(|index| index >= 0), "its partition is negative");
                Ok(Line { number, text, partition, record })
            });
            line.with_context(|| format!("{}, line {number}", path.display()))
        },
    ))
}

fn survey(args: &Args) -> Result<Survey> {
    let (mut it, mut digest) = (Survey::default(), digest::Context::new(&SHA256));
    for line in lines(&args.file)? {
        let Line { number, text, partition, record } = line.context("nothing was loaded")?;
        let partition = partition.filter(|_| !args.repartition);
        it.records += 1;
        it.has_unplaced |= partition.is_none();
        it.partition_max = it.partition_max.max(partition.map(|index| (index, number)));
        it.size_bytes_max = it.size_bytes_max.max(plain_bytes(&record));
        it.newest_ms = it.newest_ms.max((record.timestamp_ms, number));
        it.oldest_ms =
            it.oldest_ms.into_iter().chain(Some(record.timestamp_ms).filter(|ms| *ms >= 0)).min();
        it.first_keyless = it.first_keyless.or(record.key.is_none().then_some(number));
        digest.update(text.trim().as_bytes());
    }
    Ok(Survey { digest: digest.finish().as_ref().to_vec(), ..it })
}

/// At least the size of an uncompressed batch that holds it alone.
fn plain_bytes(record: &Record) -> i64 {
    (record.size_bytes() + HEADER_BYTES + 16 + 6 * record.headers.len()) as i64
}

/// Reads the file again, and compresses only the records that need it to fit.
fn check_sizes(args: &Args, passes: impl Fn(i64) -> bool) -> Result<()> {
    for line in lines(&args.file)? {
        let Line { number, record, .. } = line?;
        if passes(plain_bytes(&record)) {
            let mut alone = Builder::new().compression(args.compression);
            record.add_to(&mut alone);
            let size_bytes = alone.finish().len() as i64;
            ensure!(
                !passes(size_bytes),
                "line {number} is too large, at {size_bytes} bytes: raise the topic's max.message.bytes{}",
                if args.compression == Compression::None { ", or try --compression" } else { "" }
            );
        }
    }
    Ok(())
}

/// Mending a line makes another file of it, so none may be refused once the load has begun.
fn check_fit(args: &Args, survey: &Survey, settings: &BTreeMap<String, Setting>) -> Result<()> {
    let value = |name| settings.get(name).and_then(|it| it.value.as_deref()).unwrap_or_default();
    let passes = |name, figure: i64| value(name).parse().is_ok_and(|limit: i64| figure > limit);
    let is_too_large = |size_bytes| passes("max.message.bytes", size_bytes);
    if is_too_large(survey.size_bytes_max) {
        check_sizes(args, is_too_large)?;
    }
    let (newest_ms, newest) = survey.newest_ms;
    ensure!(
        !passes("message.timestamp.after.max.ms", newest_ms - Timestamp::now().as_millisecond()),
        "line {newest} is stamped further ahead than the topic's message.timestamp.after.max.ms"
    );
    let keyless = survey.first_keyless.filter(|_| value("cleanup.policy").contains("compact"));
    keyless.map_or(Ok(()), |number| {
        Err(anyhow!("line {number} has no key, and the topic is compacted"))
    })
}

/// Makes it if need be. Retention counts from the records' own timestamps.
async fn target(client: &Client, args: &Args, survey: &Survey) -> Result<Topic> {
    let (name, mut new) = (&args.topic, args.shape.new_topic()?);
    let (topic, is_ours) = match client.topic(name).await {
        Err(Error::UnknownTopic(_)) => {
            new.partitions =
                new.partitions.or(survey.partition_max.map(|(index, _)| index.saturating_add(1)));
            (client.create_topic(name, &new).await?, true)
        }
        found => (found?, false),
    };
    if let Some((index, number)) = survey.partition_max {
        let fix =
            || format!("nothing was loaded, as line {number} does not fit without --repartition");
        topic.partition(index).with_context(fix)?;
    }
    // A user who may not see them goes without the checks.
    let mut settings = client.settings(name).await.unwrap_or_default();
    check_fit(args, survey, &settings).context("nothing was loaded")?;
    let (retention, now_ms) = (settings.remove("retention.ms"), Timestamp::now().as_millisecond());
    let is_short = |ms: i64| ms >= 0 && survey.oldest_ms.is_some_and(|oldest| oldest < now_ms - ms);
    match retention.filter(|it| it.value.iter().flat_map(|ms| ms.parse()).any(is_short)) {
        Some(setting) if is_ours && !setting.overridden => {
            client
                .alter_settings(name, &[("retention.ms".to_owned(), Some("-1".to_owned()))])
                .await?;
            remark(format_args!(
                "{name} keeps its records for ever, as some are older than the default retention."
            ));
        }
        Some(_) => remark(format_args!(
            "Some records are older than the retention of {name}, and will soon be deleted."
        )),
        None => {}
    }
    Ok(topic)
}

pub async fn run(args: Args) -> Result<()> {
    let (mut survey, client) = (survey(&args)?, args.bootstrap.connect().await?);
    let topic = target(&client, &args, &survey).await?;
    let width = topic.partitions.len();
    let placing = survey.has_unplaced.then_some((width, args.repartition));
    survey.digest.extend(format!("{placing:?} {:?}", args.again).as_bytes());
    let id =
        LOAD_IDS_FROM | (digest::digest(&SHA256, &survey.digest).as_ref().get_u64() >> 3) as i64;
    let mut producer =
        Producer::resume(&client, topic, id).await?.with_compression(args.compression);
    let (mut skips, before) = (producer.acknowledged_by_partition(), producer.acknowledged());
    let (progress, mut due) =
        (Progress::start("Loading", Unit::Things, Some(survey.records)), Instant::now());
    for (line, place) in lines(&args.file)?.zip(0..) {
        let Line { number, partition, record, .. } = line?;
        let keyed = || record.key.as_ref().map(|key| partition_of(key, width));
        let index = partition
            .filter(|_| !args.repartition)
            .map(|it| it as usize)
            .or_else(keyed)
            .unwrap_or((place / RUN_LINES) as usize % width);
        progress.advance(1);
        if let Some(skip @ 1..) = skips.get_mut(index) {
            *skip -= 1;
            continue;
        }
        producer
            .send(Some(index as i32), &record)
            .await
            .with_context(|| format!("stopped near line {number}; run it again to go on"))?;
        if let Some(rate) = args.rate {
            due = due.max(Instant::now() - PACE_STEP) + Duration::from_secs(1) / rate.get();
            if due > Instant::now() + PACE_STEP {
                producer.dispatch().await?;
                sleep_until(due).await;
            }
        }
    }
    producer.flush().await.context("stopped near the end; run it again to go on")?;
    drop(progress);
    let earlier = if before > 0 {
        format!(" An earlier run had loaded {before}; `--again NAME` would repeat them.")
    } else {
        String::new()
    };
    remark(format_args!(
        "Loaded {} into {}.{earlier}",
        count(producer.acknowledged() - before, "record"),
        args.topic
    ));
    Ok(())
}
