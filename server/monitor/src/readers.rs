//! Where each consumer group or queue stands in its partitions, from one measurement to the next.

use std::collections::BTreeMap;

use esker_api_types::health::{Kind, Lag};
use esker_coordinator::queues::Extents;
use esker_types::PartitionId;

use crate::trend::Trend;

pub type Readers = BTreeMap<String, Reader>;

#[derive(Clone, Default)]
pub struct Reader {
    /// Without its history and partitions.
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
    pub(crate) sighting: Option<Sighting>,
    /// When a look was last begun, so that those which hang do not keep the rest from their turns.
    pub(crate) tried_ms: i64,
}

/// The first record from an offset on.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub(crate) offset: i64,
    /// `None` if there was only a transaction's marker, or the like.
    pub(crate) stamp_ms: Option<i64>,
    pub(crate) at_ms: i64,
}

impl Track {
    pub(crate) fn needs_look(&self) -> bool {
        self.records > 0
            && self.sighting.is_none_or(|it| it.offset != self.position || it.stamp_ms.is_none())
    }

    /// If it has moved since the last look, it is taken to be as far behind as then.
    pub(crate) fn oldest_ms(&self, now_ms: i64) -> Option<i64> {
        let Sighting { offset, stamp_ms, at_ms } = self.sighting?;
        let until_ms = if offset == self.position { now_ms } else { at_ms };
        stamp_ms.map_or(Some(0), |ms| (ms >= 0).then(|| until_ms.saturating_sub(ms).max(0)))
    }
}

impl Reader {
    /// A partition whose leader has not answered is taken to end where it did.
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
                // One that has read everything may rest on a transaction's marker.
                let lost = Some(start - track.position.clamp(0, start)).filter(|lost| *lost > 1);
                self.lag.lost = self.lag.lost.saturating_add(lost.unwrap_or(0));
                track.records = (track.end - track.position.max(start)).max(0);
            }
            track.sighting = old.and_then(|it| it.sighting).filter(|_| track.records > 0);
            self.lag.records = self.lag.records.saturating_add(track.records);
            if let Some(old) = old {
                track.tried_ms = old.tried_ms;
                arrived = arrived.saturating_add((track.end - old.end).max(0));
                let passed = (track.end - old.end).saturating_add(old.records - track.records);
                // What retention took is not done.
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
