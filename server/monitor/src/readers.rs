//! Where each consumer group or queue stands in its partitions, from one measurement to the next.

use std::collections::BTreeMap;

use esker_api_types::health::{Kind, Lag};
use esker_coordinator::queues::Extents;
use esker_types::PartitionId;

use crate::trend::Trend;

pub type Readers = BTreeMap<String, Reader>;

#[derive(Clone, Default)]
pub struct Reader {
    /// The reader's lag, without its history and partitions.
    pub lag: Lag,
    pub(crate) tracks: BTreeMap<PartitionId, Track>,
    pub(crate) trend: Trend,
}

/// A reader in one partition.
#[derive(Clone, Copy, Default)]
pub struct Track {
    pub(crate) position: i64,
    pub(crate) end: i64,
    pub(crate) records: i64,
    pub(crate) lookup: Option<TimestampLookup>,
    /// When the last lookup began. This keeps lookups that hang from starving the other partitions.
    pub(crate) tried_ms: i64,
}

/// The timestamp of the first record at or after an offset, and when it was looked up.
#[derive(Clone, Copy)]
pub struct TimestampLookup {
    pub(crate) offset: i64,
    /// `None` if there was only a transaction's marker, or the like.
    pub(crate) stamp_ms: Option<i64>,
    pub(crate) at_ms: i64,
}

impl Track {
    pub(crate) fn needs_lookup(&self) -> bool {
        self.records > 0
            && self.lookup.is_none_or(|it| it.offset != self.position || it.stamp_ms.is_none())
    }

    /// Returns the age of the oldest unread record. A reader that has moved since the last lookup
    /// is assumed to be as far behind as it was then.
    pub(crate) fn oldest_ms(&self, now_ms: i64) -> Option<i64> {
        let TimestampLookup { offset, stamp_ms, at_ms } = self.lookup?;
        let until_ms = if offset == self.position { now_ms } else { at_ms };
        stamp_ms.map_or(Some(0), |ms| (ms >= 0).then(|| until_ms.saturating_sub(ms).max(0)))
    }
}

impl Reader {
    /// Updates the figures from `extents`. If a partition's leader has not answered, its previous
    /// end is used.
    pub(crate) fn advance(&mut self, before: &Reader, extents: &Extents, now_ms: i64) {
        let (mut arrived, mut done) = (0_i64, 0_i64);
        for (id, track) in &mut self.tracks {
            let (old, extent) = (before.tracks.get(id), extents.get(id));
            track.end = extent
                .map(|it| it.stable)
                .or(old.map(|it| it.end))
                .unwrap_or(track.position)
                .max(0);
            let start = extent.map_or(0, |it| it.start);
            if self.lag.kind == Kind::Group {
                // A group that has read everything may have its position at a transaction's marker,
                // which is no loss.
                let lost = Some(start - track.position.clamp(0, start)).filter(|lost| *lost > 1);
                self.lag.lost = self.lag.lost.saturating_add(lost.unwrap_or(0));
                track.records = (track.end - track.position.max(start)).max(0);
            }
            track.lookup = old.and_then(|it| it.lookup).filter(|_| track.records > 0);
            self.lag.records = self.lag.records.saturating_add(track.records);
            if let Some(old) = old {
                track.tried_ms = old.tried_ms;
                arrived = arrived.saturating_add((track.end - old.end).max(0));
                let passed = (track.end - old.end).saturating_add(old.records - track.records);
                // Records that retention deleted do not count as done.
                let is_still = self.lag.kind == Kind::Group && track.position == old.position;
                done = done.saturating_add(if is_still { 0 } else { passed.max(0) });
            }
        }
        if self.lag.kind == Kind::Queue {
            done = (done - (self.lag.lost - before.lag.lost).max(0)).max(0);
        }
        self.trend = before.trend.clone();
        self.trend.add(now_ms, self.lag.records, arrived, done);
    }
}
