//! The compacted front of a log whose topic is not tiered.
//!
//! A compaction pass appends the batches that it keeps to the partition's own Raft log, in blocks
//! that take no offsets. It then commits the list of those blocks, which from then on stand for all
//! the records below its end. So the blocks are replicated, repaired and moved as any entry is, and
//! the segments before them are evicted as uploaded segments are.

use std::io;

use bytes::Bytes;
use esker_log::{Found, Log};
use esker_manifest::Span;
use esker_replication::Replica;
use esker_segment::batch::{self, Batches, Header};
use esker_tiering::Compacted;
use esker_types::Offset;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CompactedLog {
    /// The log's own batches below this are never read again.
    pub end: Offset,
    /// In order of offset, and of index. Each begins where the one before ends.
    pub blocks: Vec<Block>,
    /// The Raft index after the last block that the pass wrote.
    pub end_index: u64,
    pub progress: Compacted,
    /// The bucket had older records during the pass, so the tombstones' time has not begun.
    pub waits_for_bucket: bool,
}

/// One Raft entry that holds whole batches, end to end.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Block {
    pub index: u64,
    pub base_offset: Offset,
    /// The block's last batch ends here.
    pub next_offset: Offset,
    pub size_bytes: u64,
    pub largest_timestamp_ms: i64,
}

impl From<&Block> for Span {
    fn from(block: &Block) -> Span {
        let Block { base_offset, next_offset, size_bytes, largest_timestamp_ms, .. } = *block;
        Span { base_offset, next_offset, size_bytes, largest_timestamp_ms }
    }
}

impl Block {
    /// The batches that end after `from`.
    fn batches(&self, log: &Log, from: Offset) -> io::Result<Vec<(Header, Bytes)>> {
        let bytes = Replica::data(log, self.index)?;
        let batches =
            Batches(&bytes).map(|it| it.map(|(header, it)| (header, bytes.slice_ref(it))));
        let mut batches = batches.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
        batches.retain(|(header, _)| header.next_offset() > from);
        Ok(batches)
    }

    /// Whole batches, from the first that ends after `from`, that fit in `size_bytes_max`. With
    /// `at_least_one`, the first need not fit.
    pub fn read(
        &self,
        log: &Log,
        from: Offset,
        size_bytes_max: usize,
        at_least_one: bool,
    ) -> io::Result<Bytes> {
        let mut run = Vec::new();
        for (_, batch) in self.batches(log, from)? {
            if run.len() + batch.len() > size_bytes_max && !(at_least_one && run.is_empty()) {
                break;
            }
            run.extend_from_slice(&batch);
        }
        Ok(run.into())
    }

    /// The base offset and largest timestamp of the first batch that ends after `floor`, and has a
    /// record stamped `timestamp_ms` or later.
    pub fn find_batch(
        &self,
        log: &Log,
        timestamp_ms: i64,
        floor: Offset,
    ) -> io::Result<Option<(Offset, i64)>> {
        let mut headers = self.batches(log, floor)?.into_iter().map(|(header, _)| header);
        let found = headers.find(|header| header.max_timestamp_ms >= timestamp_ms);
        Ok(found.map(|header| (header.base_offset, header.max_timestamp_ms)))
    }
}

/// The first record from `floor` on that is stamped `timestamp_ms` or later.
pub fn find_time(
    blocks: &[Block],
    log: &Log,
    timestamp_ms: i64,
    floor: Offset,
) -> io::Result<Option<Found>> {
    for block in blocks.iter().filter(|block| block.largest_timestamp_ms >= timestamp_ms) {
        for (header, batch) in block.batches(log, floor)? {
            if header.max_timestamp_ms >= timestamp_ms
                && let Some((offset, timestamp_ms)) =
                    batch::first_at_or_after(&batch, timestamp_ms, floor)
                        .map_err(io::Error::other)?
            {
                return Ok(Some(Found { offset, timestamp_ms, leader_epoch: header.leader_epoch }));
            }
        }
    }
    Ok(None)
}

/// The first record from `floor` on that has the largest timestamp. Only the first block may begin
/// below `floor`.
pub fn largest_timestamp(blocks: &[Block], log: &Log, floor: Offset) -> io::Result<Option<Found>> {
    let Some((first, rest)) = blocks.split_first() else { return Ok(None) };
    let mut largest_ms = rest.iter().map(|block| block.largest_timestamp_ms).max();
    for (_, batch) in first.batches(log, floor)? {
        let found = batch::largest_timestamp(&batch, floor).map_err(io::Error::other)?;
        largest_ms = largest_ms.max(found.map(|(_, timestamp_ms)| timestamp_ms));
    }
    largest_ms.map_or(Ok(None), |largest_ms| find_time(blocks, log, largest_ms, floor))
}
