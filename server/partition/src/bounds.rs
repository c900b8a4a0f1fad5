//! Where a partition's committed records are, at one moment.

use std::io;
use std::sync::Arc;

use esker_host::rig::planted;
use esker_log::Log;
use esker_manifest::{Root, Span};
use esker_types::Offset;

use crate::compacted_log::{Block, CompactedLog};

#[derive(Clone, Debug)]
pub struct Bounds {
    /// The records from here to the log start can't be read, but are kept for undo.
    pub recoverable_start: Offset,
    pub log_start: Offset,
    /// A segment that starts below this leaves the disk as soon as it can.
    pub purged_end: Offset,
    /// Records below this are read only from fragments or compacted blocks. The log's own batches
    /// may still have a value that compaction has removed along with its tombstone.
    pub compacted_end: Offset,
    /// The offset of the last commit marker that names its transaction.
    pub last_commit_marker: Option<Offset>,
    /// No transaction is open below this.
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub root: Arc<Root>,
    pub(crate) compacted_log: Option<Arc<CompactedLog>>,
    /// The size of the batches that this process has applied.
    pub applied_bytes: u64,
}

impl Bounds {
    /// The records before this are gone for good, or in the bucket.
    pub(crate) fn backlog_start(&self) -> Offset {
        self.recoverable_start.max(self.root.end_offset())
    }

    /// The offset up to which the log has been compacted into blocks.
    pub(crate) fn blocks_end(&self) -> Offset {
        self.compacted_log.as_ref().map_or(Offset(0), |log| log.end)
    }

    /// The compacted blocks that end after `offset`.
    pub(crate) fn blocks_from(&self, offset: Offset) -> &[Block] {
        let blocks = self.compacted_log.as_ref().map_or(&[][..], |log| &log.blocks);
        &blocks[blocks.partition_point(|block| block.next_offset <= offset)..]
    }

    pub(crate) fn blocks(&self) -> &[Block] {
        self.blocks_from(self.backlog_start())
    }

    /// The block to read `offset` from. Once the bucket has an offset, it is read from there, since
    /// compaction goes on there.
    pub(crate) fn block_at(&self, offset: Offset) -> Option<&Block> {
        self.blocks_from(offset).first().filter(|_| offset >= self.backlog_start())
    }

    /// If all blocks have expired or been uploaded, the Raft index after the last of them.
    pub(crate) fn unused_blocks_end_index(&self) -> u64 {
        self.compacted_log
            .as_ref()
            .filter(|_| self.blocks().is_empty())
            .map_or(0, |it| it.end_index)
    }

    /// The Raft index of the first block that is still read. No entry from there on may be evicted.
    pub(crate) fn needed_index(&self) -> u64 {
        let first = self.blocks().first().filter(|_| !planted("compacted-blocks-evicted"));
        first.map_or(u64::MAX, |block| block.index)
    }

    /// The size of the committed batches in `log`, from the batch or block that holds `offset`.
    pub(crate) fn bytes_from(&self, log: &Log, offset: Offset) -> io::Result<u64> {
        let blocks = self.blocks_from(offset).iter().map(|block| block.size_bytes);
        let batch_bytes = log.size_bytes(offset.max(self.blocks_end())..self.high_watermark)?;
        Ok(blocks.sum::<u64>() + batch_bytes)
    }

    /// The compacted blocks, and then the segments of `log` that reach beyond them.
    pub(crate) fn local_spans(&self, log: &Log) -> Vec<Span> {
        let blocks_end = self.blocks_end();
        let segments = log.summaries().filter(|it| it.end.offset > blocks_end).map(|segment| {
            let rest = blocks_end..segment.end.offset;
            let rest_bytes = (segment.start.offset < blocks_end).then(|| log.size_bytes(rest).ok());
            Span {
                base_offset: segment.start.offset.max(blocks_end),
                next_offset: segment.end.offset,
                size_bytes: rest_bytes.flatten().unwrap_or(segment.batch_bytes),
                largest_timestamp_ms: segment.largest_timestamp_ms,
            }
        });
        self.blocks().iter().map(Span::from).chain(segments).collect()
    }
}
