//! The writer and the readers of a compacted partition.

use bytes::Bytes;
use esker_segment::batch::{Builder, Compression};
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::offsets::EARLIEST_LOCAL;
use super::{Client, producer, retry};
use crate::checker::table::{Rows, TOPIC, Table};
use crate::clock::WallClock;
use crate::faults::Fault;
use crate::rng;
use crate::timeline::now;
use crate::topic::TOMBSTONE_MS;

impl Client {
    fn table(&self) -> MappedMutexGuard<'_, Table> {
        MutexGuard::map(self.cluster.history.lock(), |history| &mut history.table)
    }

    pub async fn write_table(mut self) {
        let producer_id = retry!(self.producer_id());
        self.link = None;
        while self.rest(1).await {
            let base = self.table().acknowledged;
            let codec = rng::pick(&[Compression::None, Compression::Snappy]);
            let mut builder =
                Builder::new().compression(codec).producer(producer_id, 0, base as i32);
            for offset in base..base + rng::in_range(1..=4) as usize {
                let (key, has_value) = (rng::spread(40) as u8, rng::chance(70));
                let value = has_value.then(|| offset.to_string());
                builder.push(
                    WallClock::true_ms(),
                    Some(&[key]),
                    value.as_deref().map(str::as_bytes),
                    &[],
                );
                self.table().written.push((key, has_value));
            }
            let batch = builder.finish();
            assert_eq!(
                retry!(self.append_row(batch.clone())),
                base as i64,
                "a row is out of place"
            );
            let mut table = self.table();
            table.acknowledged = table.written.len();
        }
    }

    async fn append_row(&mut self, batch: Bytes) -> Option<i64> {
        if self.link.is_none() {
            self.dial_leader_of(TOPIC, 0).await?;
        }
        let response = self.call(producer::request(TOPIC, 0, -1, batch)).await?;
        let answer = &response.responses[0].partition_responses[0];
        self.check("a row", answer.error_code).map(|()| answer.base_offset)
    }

    /// Leaves the table's tiering as it was at first.
    pub async fn toggle_tiering(mut self, was_tiered: bool) {
        while self.rest(15).await {
            self.set_tiering(TOPIC, rng::chance(40)).await;
        }
        retry!(self.set_tiering(TOPIC, was_tiered));
    }

    /// Succeeds once the leader serves all of the table from its disk.
    pub async fn is_table_local(&mut self) -> Option<()> {
        self.dial_leader_of(TOPIC, 0).await?;
        (self.list_offset_of(TOPIC, 0, EARLIEST_LOCAL).await?.offset == 0).then_some(())
    }

    pub async fn read_table(mut self) {
        while self.rest(4).await {
            self.scan_table().await;
        }
    }

    /// From the start to the end, and from any replica that will answer.
    pub async fn scan_table(&mut self) {
        let (began, end) = (now(), self.table().acknowledged as i64);
        let (mut rows, mut position) = (Rows::new(), 0);
        while position < end {
            if rng::chance(20) {
                self.dial_any().await;
            }
            let (fetched, _) = retry!(self.fetch_committed(TOPIC, 0, position));
            self.table().fetched(&fetched, &mut rows);
            position = fetched.next;
        }
        // The tombstones' time runs on the leaders' clocks.
        if now() - began < TOMBSTONE_MS && !self.cluster.plan.faults.contains(&Fault::ClockJump) {
            self.table().scanned(&rows, position);
        }
    }
}
