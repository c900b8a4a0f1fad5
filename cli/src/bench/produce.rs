//! Sends one prepared batch over and over.

use std::cell::{Cell, RefCell};
use std::num::{NonZeroU16, NonZeroU64};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use esker_client::{Client, Connection, Consumer};
use esker_segment::batch::Compression;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryFutureExt};
use kafka_protocol::messages::ApiVersionsRequest;
use tokio::time::sleep_until;

use super::follow::TailReader;
use super::schedule::Schedule;
use super::tally::{Report, Tally};
use super::values::Values;
use crate::position::{Position, distance};
use crate::produce::compression;
use crate::topic::Shape;

const SIZE: ByteSize = ByteSize::mib(512);
const BATCH_SIZE_MAX: ByteSize = ByteSize::mib(64);

#[derive(clap::Args)]
pub struct Load {
    /// The size of each record's value
    #[arg(long, value_name = "SIZE", default_value = "1KiB")]
    record_size: ByteSize,
    /// The total size of the values in a batch; a batch has at least one record
    #[arg(long, value_name = "SIZE", default_value = "256KiB")]
    batch_size: ByteSize,
    /// What the values hold
    #[arg(long, value_name = "KIND", default_value = "random")]
    values: Values,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none", value_parser = compression)]
    compression: Compression,
    /// Connections to each leader
    #[arg(long, value_name = "N", default_value = "4")]
    connections: NonZeroU16,
    /// Unanswered batches on each connection
    #[arg(long, value_name = "N", default_value = "4")]
    in_flight: NonZeroU16,
    /// 0, 1 or all
    #[arg(long, default_value = "all", value_parser = acks, allow_negative_numbers = true)]
    acks: i16,
    /// Stop after this much [default: 512MiB, unless there is a --duration]
    #[arg(long, value_name = "SIZE")]
    size: Option<ByteSize>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Records a second, with latency counted from when each batch was due [default: flat out]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU64>,
    /// Also consume, and measure each batch's end-to-end latency
    #[arg(long)]
    end_to_end: bool,
    #[command(flatten)]
    pub shape: Shape,
}

fn acks(text: &str) -> Result<i16, &'static str> {
    match text {
        "0" => Ok(0),
        "1" => Ok(1),
        "all" | "-1" => Ok(-1),
        _ => Err("give 0, 1 or all"),
    }
}

struct Run<'a> {
    topic: &'a str,
    load: &'a Load,
    batch: Bytes,
    batch_records: u64,
    schedule: Schedule,
    /// Counts batches, which go to the partitions in turn.
    turn: Cell<usize>,
    tally: RefCell<Tally>,
    tail_reader: Option<TailReader>,
}

/// One client, with its connection to each partition's leader.
struct Writer {
    client: Client,
    leaders: Vec<Option<Connection>>,
}

pub async fn run(client: &Client, topic: &str, load: &Load) -> Result<Report> {
    let largest = load.batch_size.max(load.record_size);
    ensure!(largest <= BATCH_SIZE_MAX, "a batch holds at most {BATCH_SIZE_MAX}; lower its size");
    ensure!(!load.end_to_end || load.acks != 0, "--end-to-end needs --acks 1 or all");
    let batch_records = (load.batch_size.0 / load.record_size.0.max(1)).max(1);
    let prepare = |count| load.values.batch(count, load.record_size.0 as usize, load.compression);
    let partitions = client.topic(topic).await?.indexes();

    // Followers can be slow to start on a new partition, and that is not what is being measured.
    let first = &prepare(1);
    try_join_all(partitions.iter().map(|&partition| {
        client.retry(move || async move {
            let leader = client.leader(topic, partition).await?;
            leader.produce(topic, partition, -1, first.clone()).await?.await
        })
    }))
    .await?;
    let mut writers = Vec::new();
    for _ in 0..load.connections.get() {
        let (client, mut leaders) = (client.with_own_connections(), Vec::new());
        for &partition in &partitions {
            leaders.push(Some(client.retry(|| client.leader(topic, partition)).await?));
        }
        writers.push(Writer { client, leaders });
    }
    let before = Position::Latest.resolve(client, topic, &partitions).await?;

    let mut consumer = load.end_to_end.then(|| Consumer::new(client, topic, before.clone()));
    if let Some(consumer) = &mut consumer {
        // It connects before the clock starts.
        consumer.poll().await?;
    }

    let batch = prepare(batch_records);
    let size = load.size.or(load.duration.is_none().then_some(SIZE));
    let batches = size.map(|size| size.0.div_ceil(batch_records * load.record_size.0.max(1)));
    let interval =
        load.rate.map(|rate| Duration::from_secs_f64(batch_records as f64 / rate.get() as f64));
    let total_bytes = batches.map(|batches| batches.saturating_mul(batch.len() as u64));
    let run = Run {
        topic,
        load,
        batch,
        batch_records,
        turn: Cell::new(0),
        tally: Tally::start("Writing", total_bytes).into(),
        tail_reader: load.end_to_end.then(TailReader::default),
        schedule: Schedule::start(batches.unwrap_or(u64::MAX), load.duration, interval),
    };
    let writing = try_join_all(writers.iter_mut().map(|writer| writer.write(&run))).map_ok(drop);
    let end_to_end_ms = match run.tail_reader.as_ref().zip(consumer) {
        Some((tail_reader, consumer)) => Some(tail_reader.follow(consumer, writing).await?),
        None => writing.await.map(|()| None)?,
    };
    let mut report = run.tally.into_inner().finish("Wrote");
    report.end_to_end_ms = end_to_end_ms;

    // Without acks=all, a record is acknowledged before it is visible, and may be lost.
    if load.acks == -1 {
        let stored =
            distance(&before, &Position::Latest.resolve(client, topic, &partitions).await?);
        let acknowledged = report.records;
        ensure!(
            stored >= acknowledged,
            "{acknowledged} records were acknowledged, but {stored} stored"
        );
    }
    Ok(report)
}

impl Writer {
    /// A batch that fails is counted as an error, and not sent again.
    async fn write(&mut self, run: &Run<'_>) -> Result<()> {
        let mut replies = FuturesUnordered::new();
        let mut retries = self.client.retries();
        let mut more = true;
        loop {
            let has_room = replies.len() < usize::from(run.load.in_flight.get());
            let (partition, due, answer) = tokio::select! {
                biased;
                Some(answered) = replies.next() => answered,
                due = run.schedule.next(), if more && has_room => {
                    let Some(due) = due else {
                        more = false;
                        continue;
                    };
                    let partition = run.turn.replace(run.turn.get() + 1) % self.leaders.len();
                    match self.send(run, partition).await {
                        Ok(reply) => {
                            replies.push(reply.map(move |answer| (partition, due, answer)));
                            continue;
                        }
                        Err(error) => (partition, due, Err(error)),
                    }
                }
                else => break,
            };
            match answer {
                Ok(offset) => {
                    retries.succeeded();
                    let (partition, bytes) = (partition as i32, run.batch.len() as u64);
                    run.tally.borrow_mut().answered(partition, due, bytes, run.batch_records);
                    run.tail_reader.iter().for_each(|it| it.acknowledged((partition, offset), due));
                }
                Err(error) => {
                    run.tally.borrow_mut().failed(&error);
                    self.leaders[partition] = None;
                    sleep_until(self.client.failed(&mut retries, error)?).await;
                }
            }
        }
        if run.load.acks == 0 {
            // Nothing has said that the batches arrived, but an answer to a later request does.
            for leader in self.leaders.iter().flatten() {
                leader.call_at(0, &ApiVersionsRequest::default()).await?;
            }
        }
        Ok(())
    }

    async fn send(
        &mut self,
        run: &Run<'_>,
        partition: usize,
    ) -> esker_client::Result<esker_client::Reply<i64>> {
        let leader = match &mut self.leaders[partition] {
            Some(leader) => leader,
            none => none.insert(self.client.leader(run.topic, partition as i32).await?),
        };
        leader.produce(run.topic, partition as i32, run.load.acks, run.batch.clone()).await
    }
}
