//! A partition's part in repairing its log: what the bucket has, and what nobody needs any more.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_segment::batch::Batches;
use esker_segment::{Damage, Entry, FileExtent, Payload};
use tokio::time::timeout;

use crate::partition::Partition;

/// A read that takes longer goes on, and the next try finds its result.
const STORE_WAIT: Duration = Duration::from_secs(3);

impl Partition {
    /// Writes the bucket's copy of the first batches of `damaged` over them, if it has one.
    pub async fn repair_from_bucket(&self, damaged: &FileExtent) -> io::Result<bool> {
        let (start, root) = (damaged.start(), self.state.bounds().root);
        let is_uploaded = start.offset < damaged.end().offset.min(root.end_offset());
        let Some(archive) = self.resources.archive.as_ref().filter(|_| is_uploaded) else {
            return Ok(false);
        };
        let size_bytes = damaged.size_bytes() as usize;
        let read = archive.reader.read(self.id, root, start.offset, size_bytes, true);
        let Ok(Ok(runs)) = timeout(STORE_WAIT, read).await else { return Ok(false) };

        let (mut entries, mut next) = (Vec::new(), start.offset);
        for run in &runs {
            for (header, batch) in Batches(run).map_while(Result::ok) {
                // A batch from which compaction has removed records is not an exact copy.
                if header.base_offset == next
                    && header.next_offset() - next == i64::from(header.record_count)
                {
                    next = header.next_offset();
                    let payload = Payload::Batch(run.slice_ref(batch));
                    entries.push(Entry { term: start.term, payload });
                }
            }
        }
        damaged.repair(&entries).map(|()| !entries.is_empty())
    }

    /// Whether `span` has damaged records that are not expired, uploaded or compacted away.
    pub fn needs(&self, span: &FileExtent, Damage { offsets, .. }: &Damage) -> bool {
        let (bounds, indexes) = (self.state.bounds(), span.start().index..span.end().index);
        let replaced = bounds.recoverable_start..bounds.root.end_offset().max(bounds.blocks_end());
        // Once the first record is repaired, the rest may turn out to be intact.
        let has_needed_batch = !replaced.contains(&offsets.start)
            && offsets.start.max(replaced.start).max(replaced.end) < offsets.end;
        has_needed_batch || bounds.blocks().iter().any(|block| indexes.contains(&block.index))
    }

    /// Evicts the segment that holds entry `index`, once all its records are safe to evict.
    pub async fn evict_segment_of(&self, index: u64) -> io::Result<()> {
        let Some(replica) = self.replica() else { return Ok(()) };
        let holder = replica.log().summaries().find(|segment| index < segment.end.index);
        let bounds = self.state.bounds();
        let (safe_end, needed_index) = (self.safe_end(&bounds), bounds.needed_index());
        match holder.filter(|it| it.end.offset <= safe_end && it.end.index <= needed_index) {
            Some(segment) => replica.evict(segment.end).await,
            None => Ok(()),
        }
    }

    /// A log with a hole in it can be neither uploaded nor copied, so it takes no more records.
    pub fn is_halted(&self) -> bool {
        self.is_halted.load(Relaxed)
    }

    pub fn set_halted(&self, is_halted: bool) {
        self.is_halted.store(is_halted, Relaxed);
    }
}
