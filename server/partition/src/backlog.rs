//! The committed batches on this disk, as an uploader needs them.

use std::io;

use bytes::Bytes;
use esker_log::Log;
use esker_types::Offset;

use crate::partition::Partition;
use crate::state::Bounds;

/// The size of the committed batches that are not in the bucket. If the log is unreadable, all of
/// its batches count.
pub fn backlog_bytes(log: &Log, bounds: &Bounds) -> u64 {
    let backlog = log.size_bytes(bounds.root.end_offset()..bounds.high_watermark);
    backlog.unwrap_or_else(|_| log.summaries().map(|segment| segment.batch_bytes).sum())
}

impl Partition {
    /// Runs of committed batches on this disk, checked and mapped, from the one that holds `from`.
    pub fn map(&self, from: Offset, size_bytes_max: usize) -> io::Result<Vec<Bytes>> {
        let log =
            self.replica().map(|replica| replica.log()).filter(|log| from >= log.start().offset);
        let log = log
            .ok_or_else(|| io::Error::other(format!("offset {from} is no longer on this disk")))?;
        let extents =
            log.read(from..self.state.bounds().high_watermark, size_bytes_max as u64, true)?;
        drop(log);
        let verified = extents.into_iter().map(|extent| extent.verified());
        verified.map(|part| part.and_then(|part| part.file.map(part.range))).collect()
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.replica().map_or(0, |replica| backlog_bytes(&replica.log(), &self.state.bounds()))
    }
}
