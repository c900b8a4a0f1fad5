//! What compaction reads for each byte that producers write.

use std::time::{Duration, Instant};

use esker_client::{Consumer, Offsets};
use esker_segment::batch::Builder;
use esker_tests::Esker;

use crate::machine::now_ms;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::tails::store_counters;
use crate::topic::{CACHED, Topic, UNTIERED};
use crate::trial::spend;

const READ_BYTES: &str = "esker_compaction_read_bytes_total";
const LAG: &str = "min.compaction.lag.ms";
const BATCH_RECORDS: u64 = 10_000;
const VALUE_BYTES: usize = 48;
const ACKS_ALL: i16 = -1;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const PASS_TIME_MAX: Duration = Duration::from_secs(1800);

pub async fn run(plan: &Plan, table: &mut Table, millions: u32) {
    let key_count = plan.count(millions * 1_000_000) as u64;
    table.note(format!(
        "{key_count} keys of 16 bytes in one partition, with values of {VALUE_BYTES} bytes and \
         `{CACHED}`. Every key is written, and then replaced. `{LAG}` holds each pass back until \
         its records are written. The second pass is the costliest that the default \
         `min.cleanable.dirty.ratio` allows: half of the partition is new."
    ));
    for is_tiered in plan.rounds().flat_map(|_| [true, false]) {
        let node = Esker::new().start().await;
        let address = node.http_address();
        let mut servers = Servers::from(node);
        servers.set_tail_uploads(false).await;
        let storage = if is_tiered { "undo.ms=0" } else { UNTIERED };
        let settings = ["cleanup.policy=compact", "fragment.ms=1000", CACHED, storage];
        let topic = Topic::create(&servers, "table", 1, &settings).await;
        let place = if is_tiered { "in the bucket" } else { "inside the log" };

        // The second values are a byte longer, so that they are surely half of the partition.
        for (keys, value_bytes) in [("new", VALUE_BYTES), ("replaced", VALUE_BYTES + 1)] {
            let read_before = store_counters::read(&address, READ_BYTES).await;
            topic.set(LAG, "86400000").await;
            let (first_offset, written_bytes) = write(&topic, key_count, value_bytes).await;
            if is_tiered {
                topic.flush().await;
            }
            topic.set(LAG, "0").await;
            let began = Instant::now();
            let pass = spend(&mut servers, await_removal(&topic, first_offset)).await;
            let seconds = began.elapsed().as_secs_f64();
            let read_bytes = store_counters::read(&address, READ_BYTES).await - read_before;

            let name = |measure: &str| format!("Keys {keys}, {place}: {measure}");
            let ratio = read_bytes / written_bytes as f64;
            table.row(&name("bytes read for each one written"), Target::AtMost(4.0)).esker(ratio);
            table.row(&name("anonymous memory, MiB"), Target::None).esker(pass.memory_mib);
            table.row(&name("the pass, s"), Target::None).esker(seconds);
        }
    }
}

/// Writes every key, and then the first key again, so that a pass removes the first record. Returns
/// that record's offset, and the size of all the batches.
async fn write(topic: &Topic, key_count: u64, value_bytes: usize) -> (i64, u64) {
    let Topic { name, client, .. } = topic;
    let value = vec![b'v'; value_bytes];
    let (mut first_offset, mut written_bytes) = (i64::MAX, 0);
    for start in (0..=key_count).step_by(BATCH_RECORDS as usize) {
        let (mut builder, timestamp_ms) = (Builder::new(), now_ms());
        for number in start..(start + BATCH_RECORDS).min(key_count + 1) {
            // An odd factor scatters the keys, and makes no two of them equal.
            let key = format!("{:016x}", (number % key_count).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            builder.push(timestamp_ms, Some(key.as_bytes()), Some(&value[..]), &[]);
        }
        let batch = builder.finish();
        written_bytes += batch.len() as u64;
        let attempt = || async {
            let leader = client.leader(name, 0).await?;
            leader.produce(name, 0, ACKS_ALL, batch.clone()).await?.await
        };
        first_offset = first_offset.min(topic.expect("write to", client.retry(attempt).await));
    }
    (first_offset, written_bytes)
}

/// Waits until the record at `offset` has gone, and the next has not. The disk serves the new records
/// as they were until their pass has ended.
async fn await_removal(topic: &Topic, offset: i64) {
    let began = Instant::now();
    let mut consumer = Consumer::new(&topic.client, &topic.name, Offsets::from([(0, offset)]));
    loop {
        assert!(began.elapsed() < PASS_TIME_MAX, "{} was never compacted", topic.name);
        let Some(fetched) = topic.expect("read", consumer.poll().await).pop() else { continue };
        let records = topic.expect("decode", fetched.records());
        let Some(&(first, _)) = records.first() else { continue };
        if first > offset {
            assert_eq!(first, offset + 1, "compaction has lost a record");
            return;
        }
        consumer.seek(0, offset);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
