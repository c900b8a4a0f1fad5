//! Offset queries. Each answers the same from either tier.

use std::io;

use esker_host::rig::planted;
use esker_log::{Found, Log};
use esker_types::Offset;
use kafka_protocol::ResponseError;

use crate::bounds::Bounds;
use crate::compacted_log;
use crate::partition::Partition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    Latest,
    Earliest,
    LargestTimestamp,
    EarliestLocal,
    LatestTiered,
    /// The first record stamped at this time or later.
    Time(i64),
}

impl Partition {
    /// `None` means that there is no such record, and never that the answer is unknown.
    /// With `only_stable`, the log ends where the oldest open transaction begins.
    pub async fn find(
        &self,
        query: OffsetQuery,
        only_stable: bool,
    ) -> Result<Option<Found>, ResponseError> {
        self.confirm().await?;
        let bounds = self.state.bounds();
        let is_shown =
            |found: &Found| !only_stable || found.offset < self.state.bounds().last_stable;
        let offset = match query {
            OffsetQuery::Latest if only_stable => bounds.last_stable,
            OffsetQuery::Latest => bounds.high_watermark,
            OffsetQuery::Earliest => bounds.log_start,
            OffsetQuery::EarliestLocal => self.local_start(),
            OffsetQuery::LatestTiered if bounds.root.end_offset() <= bounds.log_start => {
                return Ok(None);
            }
            OffsetQuery::LatestTiered => bounds.root.end_offset() + -1,
            OffsetQuery::LargestTimestamp => return Ok(self.search(None).await?.filter(is_shown)),
            OffsetQuery::Time(timestamp_ms) => {
                return Ok(self.search(Some(timestamp_ms)).await?.filter(is_shown));
            }
        };
        let leader_epoch = self.state.epochs(|epochs| epochs.at(offset)).unwrap_or(-1);
        Ok(Some(Found { offset, timestamp_ms: -1, leader_epoch }))
    }

    /// Finds the first record from `time_ms` on, or with `None` the one with the largest timestamp.
    async fn search(&self, time_ms: Option<i64>) -> Result<Option<Found>, ResponseError> {
        self.resources.time_searches.run(Box::pin(self.search_both_tiers(time_ms))).await
    }

    async fn search_both_tiers(
        &self,
        time_ms: Option<i64>,
    ) -> Result<Option<Found>, ResponseError> {
        // The disk comes first, so that what it evicts meanwhile is in the root that is asked next.
        let (floor, local_start, local) = {
            let log = self.replica().map(|replica| replica.log());
            let bounds = self.state.bounds();
            let searched = log.map_or(Ok((bounds.high_watermark, None)), |log| {
                search_log(&log, &bounds, time_ms)
            });
            let (start, found) = searched.map_err(|damage| self.report_read_error(damage))?;
            (bounds.log_start, start, found)
        };
        if local_start <= floor || planted("seek-only-on-disk") {
            return Ok(local);
        }
        let id = self.id;
        let remote = self.ask_bucket(|reader, root| async move {
            // An entry that the disk covers whole, and has answered for, needs no request.
            let mut evicted =
                root.entries().iter().filter(|entry| entry.base_offset() < local_start);
            let wanted_ms = time_ms.or(local.map(|local| local.timestamp_ms)).unwrap_or(i64::MIN);
            match time_ms {
                _ if evicted.all(|entry| entry.largest_timestamp_ms < wanted_ms) => Ok(None),
                Some(time_ms) => reader.find_time(id, root, time_ms, floor).await,
                None => reader.largest_timestamp(id, root, floor).await,
            }
        });
        let remote = remote.await?.map(|(offset, timestamp_ms, leader_epoch)| Found {
            offset,
            timestamp_ms,
            leader_epoch,
        });
        Ok(best([remote, local], time_ms))
    }

    /// The last epoch up to `epoch`, and the offset after it.
    pub async fn end_of_epoch(&self, epoch: i32) -> Result<Option<(i32, Offset)>, ResponseError> {
        self.confirm().await?;
        let end = self.state.bounds().high_watermark;
        Ok(self.state.epochs(|epochs| epochs.end_of(epoch, end)))
    }
}

/// The first offset that the log serves, and what a search finds from there on.
fn search_log(
    log: &Log,
    bounds: &Bounds,
    time_ms: Option<i64>,
) -> io::Result<(Offset, Option<Found>)> {
    let start = log.start().offset.max(bounds.compacted_end).max(bounds.log_start);
    let (blocks, floor) = (bounds.blocks(), bounds.backlog_start().max(bounds.log_start));
    let offsets = start..bounds.high_watermark;
    let found = match time_ms {
        Some(ms) => {
            [compacted_log::find_time(blocks, log, ms, floor)?, log.find_time(ms, offsets)?]
        }
        None => {
            [compacted_log::largest_timestamp(blocks, log, floor)?, log.largest_timestamp(offsets)?]
        }
    };
    Ok((if blocks.is_empty() { start } else { floor }, best(found, time_ms)))
}

/// The earliest of the records, or without `time_ms` the earliest with the largest timestamp.
fn best(found: [Option<Found>; 2], time_ms: Option<i64>) -> Option<Found> {
    let rank = |found: &Found| (time_ms.map_or(!found.timestamp_ms, |_| 0), found.offset);
    found.into_iter().flatten().min_by_key(rank)
}
