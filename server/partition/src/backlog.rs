//! The committed batches on this disk, as an uploader needs them.

use std::io;

use bytes::Bytes;
use esker_log::Log;
use esker_types::Offset;

use crate::bounds::Bounds;
use crate::partition::Partition;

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
        let evicted = || io::Error::other(format!("offset {from} is no longer on this disk"));
        let log = self.replica().ok_or_else(evicted)?.log();
        let bounds = self.state.bounds();
        if let Some(block) = bounds.block_at(from) {
            return Ok(vec![block.read(&log, from, size_bytes_max, true)?]);
        }
        if from < log.start().offset.max(bounds.blocks_end()) {
            return Err(evicted());
        }
        let extents = log.read(from..bounds.high_watermark, size_bytes_max as u64, true)?;
        drop(log);
        let verified = extents.into_iter().map(|extent| extent.verified());
        verified.map(|part| part.and_then(|part| part.file.map(part.range))).collect()
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.replica().map_or(0, |replica| backlog_bytes(&replica.log(), &self.state.bounds()))
    }
}
