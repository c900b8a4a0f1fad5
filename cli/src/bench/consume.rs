//! Reads a whole topic, and checks every batch's CRC, offsets and count.

use std::cell::RefCell;
use std::num::NonZeroU16;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use esker_client::{Client, Consumer, Fetched, Offsets};
use futures::future::try_join_all;
use tokio::time::Instant;

use super::tally::{Report, Tally};
use crate::position::{Position, distance};

#[derive(clap::Args)]
pub struct Readers {
    /// How many times the topic is read, side by side
    #[arg(long, value_name = "N", default_value = "1")]
    groups: NonZeroU16,
    /// The readers in each group, which share out the partitions
    #[arg(long, value_name = "N", default_value = "4")]
    readers: NonZeroU16,
    /// How much one fetch takes from each partition
    #[arg(long, value_name = "SIZE", default_value = "1MiB")]
    fetch_size: ByteSize,
    /// The first record to read
    #[arg(long, value_name = "POS", default_value = "earliest")]
    from: Position,
}

const FETCH_SIZE_MAX: ByteSize = ByteSize::mib(64);

pub async fn run(client: &Client, topic: &str, args: &Readers) -> Result<Report> {
    ensure!(args.fetch_size <= FETCH_SIZE_MAX, "lower --fetch-size to {FETCH_SIZE_MAX} or less");
    let partitions = client.topic(topic).await?.indexes();
    let starts = args.from.resolve(client, topic, &partitions).await?;
    let ends = Position::Latest.resolve(client, topic, &partitions).await?;
    ensure!(
        distance(&starts, &ends) > 0,
        "{topic} has nothing to read; fill it with `esker bench produce`"
    );

    let readers = usize::from(args.readers.get());
    let tally = RefCell::new(Tally::start("Reading", None));
    let reading = (0..readers * usize::from(args.groups.get())).map(|reader| {
        let share = starts.clone().into_iter().skip(reader % readers).step_by(readers);
        let share = share.filter(|(partition, start)| *start < ends[partition]).collect();
        let consumer =
            Consumer::new(client, topic, share).with_fetch_bytes(args.fetch_size.0 as i32);
        read(consumer, &ends, &tally)
    });
    try_join_all(reading).await?;
    Ok(tally.into_inner().finish("Read and checked"))
}

async fn read(mut consumer: Consumer, ends: &Offsets, tally: &RefCell<Tally>) -> Result<()> {
    while !consumer.positions().is_empty() {
        let asked = Instant::now();
        for fetched in consumer.poll().await? {
            let (partition, end) = (fetched.partition, ends[&fetched.partition]);
            check(&fetched).with_context(|| format!("partition {partition} has a gap"))?;
            let records = fetched.next.min(end).abs_diff(fetched.from);
            tally.borrow_mut().answered(partition, asked, fetched.bytes.len() as u64, records);
            if fetched.next >= end {
                consumer.unassign(partition);
            }
        }
    }
    Ok(())
}

/// Every offset must be there, once. The consumer has checked the CRCs.
pub fn check(fetched: &Fetched) -> Result<()> {
    let mut expected = None;
    for (header, _) in fetched.batches() {
        let (base, next) = (header.base_offset.0, header.next_offset().0);
        let follows =
            expected.map_or((base..next).contains(&fetched.from), |offset| offset == base);
        ensure!(follows, "offset {base} came in place of {}", expected.unwrap_or(fetched.from));
        let records = i64::from(header.record_count);
        ensure!(records == next - base, "offsets {base}..{next} have {records} records");
        expected = Some(next);
    }
    Ok(())
}

#[test]
fn a_missing_or_repeated_batch_is_caught() {
    let fetched = |from, bases: &[i64]| {
        let batches = bases.iter().flat_map(|base| {
            let mut batch = esker_segment::batch::Builder::new();
            (0..2).for_each(|_| batch.push(0, None, None, &[]));
            [&base.to_be_bytes(), &batch.finish()[8..]].concat()
        });
        Fetched { partition: 0, from, next: 0, bytes: batches.collect(), ..Fetched::default() }
    };
    assert!(check(&fetched(1, &[0, 2, 4])).is_ok());
    assert!(check(&fetched(0, &[0, 4])).is_err());
    assert!(check(&fetched(0, &[0, 0])).is_err());
    assert!(check(&fetched(0, &[2])).is_err());
}
