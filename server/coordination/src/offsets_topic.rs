//! Serves a shard as a partition of `__consumer_offsets`. Only the shard's leader answers, and it
//! reads the replicated state, which holds nothing that a failover could undo.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use esker_coordinator::OFFSETS_TOPIC;
use esker_coordinator::offsets_topic::{OffsetsPartition, Record};
use esker_metadata::catalog::SHARDS;
use esker_partition::{EPOCH_LEAP, OffsetQuery, check_epoch};
use esker_segment::batch::{Builder, HEADER_BYTES, stamp};
use esker_types::{Offset, Term};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::coordinators::Coordinators;
use crate::shard::Shard;

/// Commits wait while a read holds the shard's state, so one read takes no more than this.
const READ_BYTES_MAX: usize = 256 << 10;
/// The most that a record takes in a batch, besides its key and its value.
const RECORD_OVERHEAD_BYTES_MAX: usize = 32;

/// The fetches that wait for a shard's next record.
#[derive(Default)]
pub(crate) struct WaitingFetches(Mutex<Vec<Weak<Notify>>>);

impl WaitingFetches {
    pub fn wake(&self) {
        self.0.lock().retain(|watcher| watcher.upgrade().inspect(|it| it.notify_one()).is_some());
    }

    fn add(&self, watcher: &Arc<Notify>) {
        let mut watchers = self.0.lock();
        // Pruning only a full list keeps the cost of a call constant on average.
        if watchers.len() == watchers.capacity() {
            watchers.retain(|watcher| watcher.strong_count() > 0);
            let survivors = watchers.len();
            watchers.reserve(survivors);
        }
        watchers.push(Arc::downgrade(watcher));
    }
}

impl Coordinators {
    /// The leader epoch of a partition whose shard is in `term`. A restore starts a shard's terms
    /// again, and clients ignore an epoch that is lower than one that they have seen.
    pub fn offsets_topic_epoch(&self, term: Term) -> i32 {
        let restores = u64::from(self.cluster.membership.owner.generation.saturating_sub(1));
        (restores * EPOCH_LEAP + term.0).try_into().unwrap_or(i32::MAX)
    }

    /// The partition, if this node leads it. `client_epoch` is negative if the client knows none.
    pub fn offsets_partition(
        &self,
        index: i32,
        client_epoch: i32,
    ) -> Result<OffsetsLeader, ResponseError> {
        let index = u16::try_from(index).ok().filter(|index| *index < SHARDS);
        let shard = self.shard(index.ok_or(ResponseError::UnknownTopicOrPartition)?);
        let shard = shard.filter(|shard| shard.check.allows_serving());
        let shard = shard.ok_or(ResponseError::NotLeaderOrFollower)?;
        let term = shard.replica.leading().ok_or(ResponseError::NotLeaderOrFollower)?;
        let epoch = self.offsets_topic_epoch(term);
        check_epoch(Term(epoch as u64), client_epoch)?;
        Ok(OffsetsLeader { shard, epoch })
    }

    pub(crate) fn warn_if_offsets_topic_is_hidden(&self) {
        if self.cluster.catalog().topics.by_name(OFFSETS_TOPIC).is_some() {
            tracing::warn!(
                "lag tools can't see this cluster's groups, because an ordinary topic is named \
                 {OFFSETS_TOPIC}: delete that topic once its records are not needed"
            );
        }
    }
}

pub struct OffsetsLeader {
    shard: Arc<Shard>,
    epoch: i32,
}

impl OffsetsLeader {
    /// Has `watcher` notified of new records and of a change of leader, for as long as it lives.
    pub fn watch(&self, watcher: &Arc<Notify>) {
        self.shard.waiting_fetches.add(watcher);
    }

    /// The high watermark, and batches of the records from `offset` on. With `at_least_one`, the
    /// first record may pass the limit.
    pub async fn read(
        &self,
        offset: Offset,
        limit_bytes: usize,
        at_least_one: bool,
    ) -> Result<(Offset, Bytes), ResponseError> {
        if offset > self.view(|partition| partition.end()) {
            // A later leader may have served that offset.
            self.confirm().await?;
        }
        let (end, records) = self.view(|partition| {
            let records = partition.records_from(offset);
            (partition.end(), take_fitting(records, limit_bytes, at_least_one))
        });
        if offset < Offset(0) || offset > end {
            return Err(ResponseError::OffsetOutOfRange);
        }
        Ok((end, encode_batches(&records)))
    }

    /// Answers ListOffsets with an offset, a timestamp and a leader epoch.
    pub async fn find(
        &self,
        query: OffsetQuery,
    ) -> Result<Option<(Offset, i64, i32)>, ResponseError> {
        self.confirm().await?;
        Ok(self.view(|partition| {
            let (offset, timestamp_ms) = match query {
                OffsetQuery::Latest => return Some((partition.end(), -1, self.epoch)),
                OffsetQuery::LatestTiered => return None,
                OffsetQuery::Earliest | OffsetQuery::EarliestLocal => (Offset(0), -1),
                OffsetQuery::Time(time_ms) => partition.timestamps().find(|it| it.1 >= time_ms)?,
                OffsetQuery::LargestTimestamp => {
                    partition.timestamps().min_by_key(|it| Reverse(it.1))?
                }
            };
            Some((offset, timestamp_ms, partition.epoch_at(offset).unwrap_or(self.epoch)))
        }))
    }

    pub async fn end_of_epoch(&self, epoch: i32) -> Result<Option<(i32, Offset)>, ResponseError> {
        self.confirm().await?;
        Ok(self.view(|partition| partition.end_of_epoch(epoch, self.epoch)))
    }

    fn view<T>(&self, read: impl FnOnce(OffsetsPartition) -> T) -> T {
        self.shard.with_state(|state| read(OffsetsPartition(state)))
    }

    async fn confirm(&self) -> Result<(), ResponseError> {
        self.shard.replica.confirm().await.or(Err(ResponseError::NotLeaderOrFollower))
    }
}

/// A batch has consecutive offsets of one epoch.
fn share_a_batch(earlier: &Record, later: &Record) -> bool {
    earlier.offset + 1 == later.offset && earlier.leader_epoch == later.leader_epoch
}

fn take_fitting(
    records: impl Iterator<Item = Record>,
    limit_bytes: usize,
    at_least_one: bool,
) -> Vec<Record> {
    let (mut taken, mut size_bytes) = (Vec::new(), 0);
    for record in records {
        if !taken.last().is_some_and(|last| share_a_batch(last, &record)) {
            size_bytes += HEADER_BYTES;
        }
        let value_bytes = record.value.as_ref().map_or(0, Vec::len);
        size_bytes += RECORD_OVERHEAD_BYTES_MAX + record.key.len() + value_bytes;
        let room_bytes =
            if taken.is_empty() { limit_bytes } else { limit_bytes.min(READ_BYTES_MAX) };
        if size_bytes > room_bytes && !(at_least_one && taken.is_empty()) {
            break;
        }
        taken.push(record);
    }
    taken
}

fn encode_batches(records: &[Record]) -> Bytes {
    let mut batches = Vec::new();
    for run in records.chunk_by(share_a_batch) {
        let mut builder = Builder::new();
        for record in run {
            builder.push(record.timestamp_ms, Some(&record.key), record.value.as_deref(), &[]);
        }
        let batch = builder.finish();
        let front = stamp(run[0].offset, batch.len(), run[0].leader_epoch);
        batches.extend_from_slice(&front);
        batches.extend_from_slice(&batch[front.len()..]);
    }
    batches.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_record_need_only_fit_the_clients_limit() {
        let count = |limit_bytes| {
            let records = (0..2).map(|offset| Record {
                offset: Offset(offset),
                timestamp_ms: 0,
                leader_epoch: 0,
                key: Vec::new(),
                value: Some(vec![0; READ_BYTES_MAX]),
            });
            take_fitting(records, limit_bytes, false).len()
        };
        assert_eq!([READ_BYTES_MAX, 4 * READ_BYTES_MAX].map(count), [0, 1]);
    }
}
