//! The committed batches on this disk, as an uploader needs them.

use std::io;
use std::ops::Deref;

use bytes::Bytes;
use esker_log::Log;
use esker_types::Offset;

use crate::bounds::Bounds;
use crate::partition::Partition;
use crate::state::PartitionState;

/// The size of the committed batches that are not in the bucket. If the log is unreadable, all of
/// its batches count.
pub fn backlog_bytes(log: &Log, bounds: &Bounds) -> u64 {
    let backlog = bounds.bytes_from(log, bounds.root.end_offset());
    backlog.unwrap_or_else(|_| log.summaries().map(|segment| segment.batch_bytes).sum())
}

impl Partition {
    /// Runs of committed batches on this disk, checked, from the one that holds `from`. They are
    /// mapped from their segments, or copied from a compacted block.
    pub fn map(&self, from: Offset, size_bytes_max: usize) -> io::Result<Vec<Bytes>> {
        let log = self.replica().ok_or_else(|| evicted(from))?.log();
        map_or_report(log, &self.state, from, size_bytes_max)
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.replica().map_or(0, |replica| backlog_bytes(&replica.log(), &self.state.bounds()))
    }
}

fn evicted(offset: Offset) -> io::Error {
    io::Error::other(format!("offset {offset} is no longer on this disk"))
}

/// Housekeeping starts the repair of any damage that a read has met. A failure brings the partition
/// into its next round, since an idle one would wait up to a minute for its turn.
fn map_or_report(
    log: impl Deref<Target = Log>,
    state: &PartitionState,
    from: Offset,
    size_bytes_max: usize,
) -> io::Result<Vec<Bytes>> {
    map_runs(log, &state.bounds(), from, size_bytes_max).inspect_err(|_| state.note_activity())
}

/// Releases `log` before it checks the batches.
fn map_runs(
    log: impl Deref<Target = Log>,
    bounds: &Bounds,
    from: Offset,
    size_bytes_max: usize,
) -> io::Result<Vec<Bytes>> {
    if let Some(block) = bounds.block_at(from) {
        return Ok(vec![block.read(&log, from, size_bytes_max, true)?]);
    }
    if from < log.start().offset.max(bounds.blocks_end()) {
        return Err(evicted(from));
    }
    let extents = log.read(from..bounds.high_watermark, size_bytes_max as u64, true)?;
    drop(log);
    let verified = extents.into_iter().map(|extent| extent.verified());
    verified.map(|part| part.and_then(|part| part.file.map(part.range))).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use esker_host::disk::MemoryDisk;
    use esker_host::{Random, SystemClock};
    use esker_log::Journal;
    use esker_replication::StateMachine;
    use esker_segment::batch::Builder;
    use esker_segment::{Entry, Payload};
    use esker_types::{PartitionId, Term};

    use super::*;
    use crate::activity::{ActiveLists, Loop};

    #[test]
    fn a_read_that_meets_damage_brings_an_idle_partition_into_the_next_round() {
        let (disk, root) = (Arc::new(MemoryDisk::default()), Path::new("/data"));
        let journal = Journal::open(disk.clone(), Arc::new(SystemClock), Random::seeded(1), root);
        let mut log = Log::open(journal.unwrap(), Path::new("log")).unwrap();
        let (mut batch, value) = (Builder::new(), vec![7_u8; 100_000]);
        batch.push(42, None, Some(value.as_slice()), &[]);
        let entry = Entry { term: Term(0), payload: Payload::Batch(batch.finish()) };
        log.append(&[entry], u64::MAX).unwrap();

        let state = PartitionState::new(Arc::new(SystemClock), 1);
        state.advance(log.end());
        let lists = Arc::new(ActiveLists::default());
        state.activity.attach(PartitionId { topic: Default::default(), index: 0 }, &lists);
        let is_in_next_round = || {
            let taken = lists.take(Loop::Housekeeping);
            state.activity.clear(Loop::Housekeeping);
            !taken.is_empty()
        };
        assert!(is_in_next_round());
        assert_eq!(map_or_report(&log, &state, Offset(0), 1 << 20).unwrap().len(), 1);
        assert!(!is_in_next_round());

        let mut paths = disk.files().into_iter().map(|(path, _)| path);
        let segment = paths.find(|path| path.extension().is_some_and(|it| it == "segment"));
        disk.flip_bit(&segment.unwrap(), 8 * 50_000);
        assert!(map_or_report(&log, &state, Offset(0), 1 << 20).is_err());
        assert!(log.has_found_damage());
        assert!(is_in_next_round());
    }
}
