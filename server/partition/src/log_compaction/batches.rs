//! Reads a log's committed batches in order, for a compaction pass.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::check_mapped;
use esker_segment::batch::{Batches, Header};
use esker_types::Offset;

use crate::partition::Partition;

/// Enough for a whole block, so that none is read twice.
const READ_BYTES: usize = 2 << 20;

pub struct BatchReader {
    partition: Arc<Partition>,
    /// The offsets that are left to read.
    offsets: Range<Offset>,
    read: VecDeque<(Header, Bytes)>,
}

impl BatchReader {
    pub fn new(partition: &Arc<Partition>, offsets: Range<Offset>) -> BatchReader {
        BatchReader { partition: partition.clone(), offsets, read: VecDeque::new() }
    }

    /// The next batch that has an offset in the range. Batches that expire meanwhile are skipped.
    pub async fn next(&mut self) -> io::Result<Option<(Header, Bytes)>> {
        while self.read.is_empty() {
            let log_start = || self.partition.state.bounds().log_start;
            let from = self.offsets.start.max(log_start());
            if from >= self.offsets.end {
                return Ok(None);
            }
            let partition = self.partition.clone();
            match esker_host::spawn_blocking(move || read(&partition, from)).await? {
                Err(_) if log_start() > from => {}
                read => self.read = read?,
            }
            self.offsets.start = self.read.back().map_or(from, |(last, _)| last.next_offset());
        }
        Ok(self.read.pop_front().filter(|(header, _)| header.base_offset < self.offsets.end))
    }
}

/// Copies of one batch or more.
fn read(partition: &Partition, from: Offset) -> io::Result<VecDeque<(Header, Bytes)>> {
    let mut batches = VecDeque::new();
    for mapped in partition.map(from, READ_BYTES)? {
        let run = Bytes::copy_from_slice(&mapped);
        check_mapped(&mapped)?;
        partition.resources.compaction.count_read(run.len() as u64);
        for batch in Batches(&run) {
            let (header, batch) = batch.map_err(io::Error::other)?;
            batches.push_back((header, run.slice_ref(batch)));
        }
    }
    if batches.is_empty() {
        return Err(io::Error::other(format!("the log has no batch at offset {from}")));
    }
    Ok(batches)
}
