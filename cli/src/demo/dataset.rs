//! The demo's records. Each follows from its number, and its number from its place, so a record
//! that is lost, repeated, moved or damaged cannot pass.

use std::ops::Range;

use anyhow::{Result, ensure};
use esker_client::{Client, Consumer, NewTopic, Offsets, Producer, Record, Topic};
use jiff::Timestamp;

use crate::position::{Position, distance};
use crate::progress::{Progress, Unit};

pub const TOPIC: &str = "events";
pub const RECORD_BYTES: u64 = 1024;
pub const PARTITIONS: [i32; 3] = [0, 1, 2];
const WIDTH: u64 = PARTITIONS.len() as u64;
const MONTH_MS: i64 = 30 * 24 * 60 * 60 * 1000;

pub struct Dataset {
    pub records: u64,
    start_ms: i64,
}

impl Dataset {
    pub fn new(size_bytes: u64) -> Dataset {
        let records = size_bytes.div_ceil(RECORD_BYTES);
        Dataset { records, start_ms: Timestamp::now().as_millisecond() - MONTH_MS }
    }

    pub fn size_bytes(&self) -> u64 {
        self.records.saturating_mul(RECORD_BYTES)
    }

    /// The topic keeps everything for ever, and has these settings besides.
    pub async fn create_topic(&self, client: &Client, settings: &[(&str, &str)]) -> Result<Topic> {
        let settings = settings.iter().chain(&[("retention.ms", "-1")]);
        let settings = settings.map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        let new = NewTopic { partitions: Some(WIDTH as i32), replicas: None, settings };
        Ok(client.create_topic(TOPIC, &new).await?)
    }

    pub async fn write(
        &self,
        producer: &mut Producer,
        numbers: Range<u64>,
        progress: &Progress,
    ) -> Result<()> {
        for number in numbers {
            producer.send(Some((number % WIDTH) as i32), &self.record(number)).await?;
            progress.advance(RECORD_BYTES);
        }
        Ok(())
    }

    /// Where each partition stands once this many records are written.
    pub fn offsets_after(&self, records: u64) -> Offsets {
        let offset = |partition| records.saturating_sub(partition as u64).div_ceil(WIDTH) as i64;
        PARTITIONS.map(|partition| (partition, offset(partition))).into()
    }

    /// How many records are stamped before `time_ms`.
    pub fn records_before(&self, time_ms: i64) -> u64 {
        (0..self.records).take_while(|&number| self.timestamp_ms(number) < time_ms).count() as u64
    }

    /// Where the partitions end, which must be where the last records were written.
    pub async fn check_ends(&self, client: &Client) -> Result<Offsets> {
        let ends = Position::Latest.resolve(client, TOPIC, &PARTITIONS).await?;
        let written = self.offsets_after(self.records);
        ensure!(ends == written, "the partitions end at {ends:?}, and not at {written:?}");
        Ok(ends)
    }

    /// Reads and checks the records between two places, and says how many there were.
    pub async fn check(&self, client: &Client, from: &Offsets, until: &Offsets) -> Result<u64> {
        let total_bytes = distance(from, until) * RECORD_BYTES;
        let progress = Progress::start("Reading", Unit::Bytes, Some(total_bytes));
        let mut unread = from.clone();
        unread.retain(|partition, offset| *offset < until[partition]);
        let mut consumer = Consumer::new(client, TOPIC, unread);
        let mut checked = 0;
        while !consumer.positions().is_empty() {
            for fetched in consumer.poll().await? {
                let (partition, end) = (fetched.partition, until[&fetched.partition]);
                let mut records = fetched.records()?.into_iter();
                for offset in fetched.from..fetched.next.min(end) {
                    let written = self.record(offset as u64 * WIDTH + partition as u64);
                    ensure!(
                        records.next() == Some((offset, written)),
                        "offset {offset} of partition {partition} is not the record that was written"
                    );
                    checked += 1;
                }
                progress.set(checked * RECORD_BYTES);
                if fetched.next >= end {
                    consumer.unassign(partition);
                }
            }
        }
        Ok(checked)
    }

    fn record(&self, number: u64) -> Record {
        let word = fastrand::Rng::with_seed(number).u64(..).to_be_bytes();
        let value = word.repeat(RECORD_BYTES as usize / word.len());
        Record {
            timestamp_ms: self.timestamp_ms(number),
            key: Some(number.to_string().into()),
            value: Some(value.into()),
            headers: Vec::new(),
        }
    }

    fn timestamp_ms(&self, number: u64) -> i64 {
        self.start_ms
            + (i128::from(MONTH_MS) * i128::from(number) / i128::from(self.records)) as i64
    }
}

#[test]
fn records_are_dealt_to_the_partitions_in_turn() {
    let dataset = Dataset::new(10 * RECORD_BYTES);
    assert_eq!(dataset.offsets_after(0), [(0, 0), (1, 0), (2, 0)].into());
    assert_eq!(dataset.offsets_after(7), [(0, 3), (1, 2), (2, 2)].into());
    assert_eq!(dataset.records_before(dataset.start_ms + MONTH_MS / 2), 5);
}
