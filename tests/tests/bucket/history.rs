//! Writes lines of text to a [`Log`], moves them to the bucket, and reads them back.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use esker_api_types::operator::TierRow;
use esker_client::{Client, Consumer, Error, Offsets, check};
use esker_segment::batch::{Builder, Compression};
use esker_tests::eventually;

use crate::log::{EARLIEST_LOCAL, Entry, LATEST_TIERED, Log, batch, fetch_request};
use crate::store::Store;

pub const EAGER_UPLOADS: (&str, &str) = ("fragment.ms", "100");
const RECORDS_PER_BATCH: i64 = 32;

/// Recent, so that the default retentions keep everything.
static ORIGIN_MS: LazyLock<i64> =
    LazyLock::new(|| jiff::Timestamp::now().as_millisecond() - 3_600_000);

impl Log {
    /// The next `count` records. Each is 1 KiB of text, stamped 10 ms after the one before.
    pub fn next_entries(&self, count: i64) -> Vec<Entry> {
        let entry = |offset| Entry {
            timestamp_ms: *ORIGIN_MS + offset * 10,
            value: format!("{:.<1024}", format!("{} {offset}", self.topic)).into_bytes(),
        };
        (self.end()..self.end() + count).map(entry).collect()
    }

    pub async fn write(&mut self, count: i64) {
        let end = self.end() + count;
        while self.end() < end {
            let entries = self.next_entries(RECORDS_PER_BATCH.min(end - self.end()));
            self.append(Compression::None, entries).await;
        }
    }

    /// Sends one batch, once.
    pub async fn try_write(&mut self, count: i64) -> Result<(), Error> {
        let entries = self.next_entries(count);
        let leader = self.client.leader(&self.topic, 0).await?;
        let reply = leader.produce(&self.topic, 0, -1, batch(Builder::new(), &entries)).await?;
        assert_eq!(reply.await?, self.end(), "the offset of a batch of {}", self.topic);
        self.entries.extend(entries);
        Ok(())
    }

    pub async fn flush(&self) {
        self.client.tier_flush(Some(&self.topic)).await.complete().unwrap();
    }

    /// Writes and uploads `count` records. They make one fragment, unless a setting ends it sooner.
    pub async fn publish(&mut self, count: i64) {
        self.write(count).await;
        self.flush().await;
    }

    /// Waits for the background uploads, without asking for a flush.
    pub async fn await_uploads(&self) {
        self.await_offset(LATEST_TIERED, self.end() - 1).await;
    }

    /// Waits until a tail object has the last record, and returns the object's key.
    pub async fn await_tail(&self, store: &Store) -> String {
        store.await_tail_holding(&format!("{} {}.", self.topic, self.end() - 1)).await
    }

    /// Evicts every record so far, so that only the bucket has them. Later records stay on disk.
    pub async fn evict(&self) {
        // A search for expired batches that lost a race with the eviction would read the first
        // fragment into the cache, and tests expect to find it only in the store.
        if !self.client.settings(&self.topic).await.unwrap()["retention.ms"].overridden {
            self.set("retention.ms", "-1").await;
        }
        self.flush().await;
        self.set("local.retention.ms", "1").await;
        self.await_offset(EARLIEST_LOCAL, self.end()).await;
        self.set("local.retention.ms", "-1").await;
    }

    pub async fn status(&self) -> TierRow {
        let status = self.client.tier_status(Some(&self.topic)).await.complete().unwrap();
        status.rows.into_values().next().expect("the status has a row for the partition")
    }

    /// A copy of this log that expects the same records, but reads and writes through `client`.
    pub fn through(&self, client: &Client) -> Log {
        let client = client.with_own_connections();
        Log { client, topic: self.topic.clone(), entries: self.entries.clone() }
    }

    /// What `consume` and `replay` print.
    pub fn lines(&self, offsets: Range<usize>) -> String {
        let line = |entry: &Entry| format!("{}\n", String::from_utf8_lossy(&entry.value));
        self.entries[offsets].iter().map(line).collect()
    }

    /// One fetch, with no retry.
    pub async fn try_fetch(&self, offset: i64) -> Result<Bytes, Error> {
        let request = fetch_request(&self.topic, 0, offset).with_max_wait_ms(200);
        let response = self.client.leader(&self.topic, 0).await?.call(&request).await?;
        let answer = &response.responses[0].partitions[0];
        check(answer.error_code, None)?;
        assert_eq!(answer.high_watermark, self.end(), "the high watermark of {}", self.topic);
        Ok(answer.records.clone().unwrap_or_default())
    }

    /// Reads `offsets` as a consumer does, retries included. Every record that arrives must have
    /// the expected offset and value.
    pub async fn assert_reads(&self, offsets: Range<i64>) {
        let (client, mut next) = (self.client.with_own_connections(), offsets.start);
        let mut consumer = Consumer::new(&client, &self.topic, Offsets::from([(0, next)]));
        eventually(&format!("{offsets:?} of {} is read", self.topic), async || {
            let fetched = consumer.poll().await.unwrap_or_else(|error| {
                panic!("offset {next} of {} cannot be read: {error}", self.topic)
            });
            for (offset, record) in fetched.iter().flat_map(|each| each.records().unwrap()) {
                assert_eq!(offset, next, "a reader of {} skipped or repeated", self.topic);
                let is_right = record.value.as_deref() == Some(&self.entries[next as usize].value);
                assert!(is_right, "{} has a wrong value at {next}", self.topic);
                next += 1;
            }
            next >= offsets.end
        })
        .await;
    }
}

/// Compares long lines, and shows only their beginnings.
#[track_caller]
pub fn assert_same_lines(printed: &str, expected: &str) {
    let heads = |text: &str| -> Vec<_> {
        text.lines().map(|line| line.trim_end_matches('.').to_owned()).collect()
    };
    assert_eq!(heads(printed), heads(expected));
    assert!(printed == expected, "the lines differ in their padding");
}
