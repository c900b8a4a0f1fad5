//! `esker produce`

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use esker_api_types::json_line;
use esker_client::{Producer, Record};
use esker_segment::batch::Compression;
use jiff::Timestamp;
use tokio::sync::mpsc;

use crate::bootstrap::Bootstrap;
use crate::lines::read_lines;
use crate::output::{count, remark};
use crate::progress::{Progress, Unit};

/// No record waits longer than this for its batch to fill.
const LINGER: Duration = Duration::from_millis(20);
const CHUNKS_QUEUED_MAX: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// Read JSON Lines, with a value and any of key, headers, timestamp and partition
    #[arg(long)]
    json: bool,
    /// Write every record to this partition
    #[arg(long, value_name = "N")]
    partition: Option<i32>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none", value_parser = compression)]
    compression: Compression,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

pub fn compression(name: &str) -> Result<Compression> {
    let mut codecs = Compression::ALL.into_iter();
    let named = codecs.find(|codec| format!("{codec:?}").eq_ignore_ascii_case(name));
    named.context("give none, gzip, snappy, lz4 or zstd")
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.bootstrap.connect().await?;
    let mut producer =
        Producer::new(&client, &args.topic).await?.with_compression(args.compression);
    if let Some(partition) = args.partition {
        producer.topic().partition(partition)?;
    }
    let typed = io::stdin().is_terminal();
    if typed {
        remark("Each line becomes a record. End with Ctrl-D.");
    }
    let progress = (!typed).then(|| Progress::start("Writing", Unit::Bytes, None));
    let copied = copy(&args, &mut producer, progress).await;
    // The lines before a bad one are written whole, so that the rest can be sent again from there.
    let flushed = producer.flush().await;
    let written = count(producer.acknowledged(), "record");
    flushed
        .map_err(Into::into)
        .and(copied)
        .with_context(|| format!("stopped after writing {written}"))?;
    if io::stderr().is_terminal() {
        remark(format_args!("Wrote {written} to {}.", args.topic));
    }
    Ok(())
}

async fn copy(args: &Args, producer: &mut Producer, progress: Option<Progress>) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(CHUNKS_QUEUED_MAX);
    std::thread::spawn(move || {
        read_lines(io::stdin().lock(), |lines| sender.blocking_send(lines).is_ok())
    });
    let mut linger = tokio::time::interval(LINGER);
    linger.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut number = 0_u64;
    loop {
        let lines = tokio::select! {
            chunk = chunks.recv() => match chunk {
                Some(lines) => lines,
                None => return Ok(()),
            },
            _ = linger.tick() => {
                producer.dispatch().await?;
                continue;
            }
        };
        let now_ms = Timestamp::now().as_millisecond();
        for line in lines {
            number += 1;
            let place = || format!("line {number}");
            let line = line.with_context(place)?;
            progress.iter().for_each(|progress| progress.advance(line.len() as u64));
            let (partition, record) = match args.json {
                true if line.trim().is_empty() => continue,
                true => json_line::parse(&line, now_ms).with_context(place)?,
                false => {
                    let value = Some(Bytes::from(line));
                    (None, Record { timestamp_ms: now_ms, value, ..Record::default() })
                }
            };
            producer.send(args.partition.or(partition), &record).await.with_context(place)?;
        }
    }
}
