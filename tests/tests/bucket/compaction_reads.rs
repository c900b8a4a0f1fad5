//! What compaction reads, when a topic has far more keys than a pass holds in memory.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use bytes::Bytes;
use esker_segment::batch::{Batches, Builder, Compression, INFLATED_BYTES_MAX, Records};
use esker_tests::{Esker, assert_has, eventually, files_under, http};
use fastrand::Rng;

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log};
use crate::store::connect;

const TOPIC: &str = "table";

/// A node with one compacted topic. Each record's value is its offset.
struct Table {
    node: Esker,
    log: Log,
    key_count: u32,
    last_offsets: BTreeMap<u32, u64>,
    end: u64,
    random: Rng,
}

impl Table {
    async fn start(is_tiered: &str, key_count: u32) -> Table {
        Table::start_on(Esker::new(), is_tiered, key_count).await
    }

    async fn start_on(node: Esker, is_tiered: &str, key_count: u32) -> Table {
        let node = node.flag("--max-compaction-keys", "50").start().await;
        let settings = [
            ("cleanup.policy", "compact"),
            ("fragment.ms", "100"),
            ("remote.storage.enable", is_tiered),
        ];
        let log = Log::create(&connect(&node).await, TOPIC, &settings).await;
        let random = Rng::with_seed(1);
        Table { node, log, key_count, last_offsets: BTreeMap::new(), end: 0, random }
    }

    /// Writes one batch that is just large enough to make a pass due, at the default ratio. The
    /// first batch has every key. Returns the batch's size once it has been compacted.
    async fn write_and_await_pass(&mut self) -> u64 {
        let mut builder = Builder::new();
        for number in 0..self.key_count + self.key_count / 10 {
            let is_new = self.end < u64::from(self.key_count);
            let key = if is_new { number } else { self.random.u32(..self.key_count) };
            let (name, value) = (format!("k{key}"), format!("{:032}", self.end));
            builder.push(LONG_AGO_MS, Some(name.as_bytes()), Some(value.as_bytes()), &[]);
            self.last_offsets.insert(key, self.end);
            self.end += 1;
        }
        let batch = builder.finish();
        let size_bytes = batch.len() as u64;
        self.log.produce(batch).await.unwrap();

        let mut expected = Vec::from_iter(self.last_offsets.values().copied());
        expected.sort();
        let node = &self.node;
        eventually("only the last record of each key is left", async || {
            let printed = node.run(&["consume", TOPIC]).await;
            Vec::from_iter(printed.lines().map(|line| line.parse::<u64>().unwrap())) == expected
        })
        .await;
        size_bytes
    }

    async fn read_bytes(&self) -> u64 {
        self.metric("esker_compaction_read_bytes_total ").await
    }

    async fn metric(&self, series: &str) -> u64 {
        let page = http::get(&self.node.http_address(), "/metrics").await.unwrap().body;
        page.lines().find_map(|line| line.strip_prefix(series)).unwrap().parse().unwrap()
    }
}

async fn reads_at_most_four_times_what_is_written(is_tiered: &str, key_count: u32) {
    let mut table = Table::start(is_tiered, key_count).await;
    table.write_and_await_pass().await;
    let (read_before, mut written_bytes) = (table.read_bytes().await, 0_u64);
    for _ in 0..2 {
        written_bytes += table.write_and_await_pass().await;
    }
    let ratio = (table.read_bytes().await - read_before) as f64 / written_bytes as f64;
    assert!((2.0..=4.0).contains(&ratio), "{key_count} keys: {ratio} read for each byte written");

    // The next pass has no keys from the last one.
    table.node.kill();
    table.node.restart().await;
    table.write_and_await_pass().await;

    let files = table.node.data_directory().join("compaction");
    assert!(!files_under(&files).is_empty());
    table.log.set("retention.ms", "-1").await;
    table.log.set("cleanup.policy", "delete").await;
    eventually("the keys have left the disk", async || files_under(&files).is_empty()).await;
    table.node.assert_quiet();
}

#[tokio::test]
async fn the_reads_in_the_bucket_do_not_grow_with_the_keys() {
    for key_count in [100, 5000] {
        reads_at_most_four_times_what_is_written("true", key_count).await;
    }
}

#[tokio::test]
async fn the_reads_inside_the_log_do_not_grow_with_the_keys() {
    for key_count in [100, 5000] {
        reads_at_most_four_times_what_is_written("false", key_count).await;
    }
}

#[tokio::test]
async fn compaction_goes_on_if_the_disk_takes_no_keys() {
    for is_tiered in ["true", "false"] {
        let mut table = Table::start(is_tiered, 200).await;
        fs::write(table.node.data_directory().join("compaction"), "not a directory").unwrap();
        table.log.set("min.cleanable.dirty.ratio", "0").await;
        for _ in 0..2 {
            table.write_and_await_pass().await;
        }
        assert_has(&table.node.log(), "can't keep its keys on the disk");
        table.node.assert_no_crash();
    }
}

#[tokio::test]
async fn the_kept_keys_leave_the_disk_at_a_purge() {
    for (is_tiered, deletes_topic) in [("true", false), ("false", false), ("false", true)] {
        let mut table = Table::start(is_tiered, 200).await;
        table.write_and_await_pass().await;
        let files = table.node.data_directory().join("compaction");
        assert!(!files_under(&files).is_empty());
        if deletes_topic {
            table.log.client.delete_topic(TOPIC).await.unwrap();
        } else {
            // Only a topic that deletes can be truncated.
            table.log.set("retention.ms", "-1").await;
            table.log.set("cleanup.policy", "compact,delete").await;
            assert_eq!(table.log.client.truncate(TOPIC, 0, 100).await, Ok(100));
            table.node.run(&["topic", "purge", TOPIC]).await;
        }
        eventually("the keys have left the disk", async || files_under(&files).is_empty()).await;
        table.node.assert_no_crash();
    }
}

#[tokio::test]
async fn the_kept_keys_leave_the_disk_before_it_is_full() {
    let mut table = Table::start_on(Esker::new().flag("--disk-limit", "2MiB"), "false", 5000).await;
    table.write_and_await_pass().await;
    let files = table.node.data_directory().join("compaction");
    let key_bytes = || files_under(&files).iter().map(|(_, size)| size).sum::<u64>();
    assert!(key_bytes() > 20_000, "the keys take {} bytes", key_bytes());

    // Each write takes a third of the room, and is measured before the next.
    let settings = [FOREVER, ("remote.storage.enable", "false")];
    let mut other = Log::create(&table.log.client, "other", &settings).await;
    while key_bytes() > 0 {
        let room_bytes = table.metric("esker_disk_room_bytes ").await;
        assert!(room_bytes > 3000, "the keys have stayed with {room_bytes} bytes of room");
        let entry = Entry::random(&mut table.random, LONG_AGO_MS, room_bytes as usize / 3);
        other.append(Compression::None, vec![entry]).await;
        tokio::time::sleep(Duration::from_millis(1200)).await;
    }
    assert!(!table.node.log().contains("the disk is full"));
}

/// It takes over 64 MiB of records, since a pass may write that much whatever the room.
#[tokio::test]
async fn a_pass_that_just_fits_on_the_disk_is_not_kept_out_by_its_own_keys() {
    // The keys take 3.6 MB on the disk. The second record replaces the first.
    let batch = |number: u32| {
        let mut builder = Builder::new();
        for offset in number * 1000..(number + 1) * 1000 {
            let key = format!("{:040}", offset.max(1));
            builder.push(LONG_AGO_MS, Some(key.as_bytes()), Some(&[b'v'; 500][..]), &[]);
        }
        builder.finish()
    };
    let batches: Vec<Bytes> = (0..140).map(batch).collect();
    let limit_kib = 2 * batches.iter().map(Bytes::len).sum::<usize>() / 1024 + 1500;
    let node = Esker::new().flag("--disk-limit", &format!("{limit_kib}KiB"));
    let mut node = node.flag("--max-compaction-keys", "10000").start().await;
    let settings = [FOREVER, ("fragment.ms", "100"), ("remote.storage.enable", "false")];
    let log = Log::create(&connect(&node).await, TOPIC, &settings).await;
    for batch in batches {
        log.produce(batch).await.unwrap();
    }
    log.set("cleanup.policy", "compact").await;
    eventually("the first record is removed", async || {
        assert!(!node.log().contains("it needs room"), "{}", node.log());
        let fetched = log.fetch(0).await.unwrap();
        let (_, batch) = Batches(&fetched).next().unwrap().unwrap();
        let records = Records::open(batch, INFLATED_BYTES_MAX).unwrap();
        records.iter().next().unwrap().unwrap().offset.0 == 1
    })
    .await;
    node.assert_no_crash();
}
