//! The timestamps of the records that queues are waiting at.

use esker_types::PartitionId;

use crate::coordinators::Coordinators;

const STAMPS_MAX: usize = 10_000;

/// Returns the timestamp of the first record at or after `offset`.
pub async fn stamp_ms(coordinators: &Coordinators, id: PartitionId, offset: i64) -> Option<i64> {
    let known = coordinators.first_timestamps.lock().get(&(id, offset)).copied();
    let stamp_ms = match known {
        Some(stamp_ms) => stamp_ms,
        None => {
            let stamp_ms = coordinators.partitions.first_timestamp_ms(id, offset).await.ok()??;
            let mut stamps = coordinators.first_timestamps.lock();
            if stamps.len() >= STAMPS_MAX {
                stamps.clear();
            }
            *stamps.entry((id, offset)).or_insert(stamp_ms)
        }
    };
    (stamp_ms >= 0).then_some(stamp_ms)
}
