//! Reading ahead. Kafka's fetches name no consumer, so one is known by where it left off.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_manifest::Root;
use esker_segment::{Offset, PartitionId};
use tokio::time::Instant;

use super::cache::IDLE_MAX;
use super::objects::Objects;
use super::window::Window;
use crate::fragment::{BLOCK_BYTES, Block};

/// A consumer beyond this many is served without reading ahead.
const CURSORS_MAX: usize = 4096;
/// Bounds the work of one pass over tiny fragments.
const FRAGMENTS_AHEAD_MAX: usize = 64;
/// A store charges for each request, in money and in time. So a wide window is fetched in runs of
/// blocks, as long as it holds this many of them.
const RUNS_MIN: u64 = 16;

struct Cursor {
    /// Its last read. A fetch may drop part of that, and ask for it again.
    from: Offset,
    window: Window,
}

/// The consumers that are replaying, by partition and next offset.
#[derive(Default)]
pub struct Cursors {
    by_next: BTreeMap<(PartitionId, Offset), Cursor>,
    pruned_at: Option<Instant>,
}

impl Cursors {
    /// Notes a read of `from..next`, and says how far beyond it to go. All share `budget_bytes`.
    pub fn served(
        &mut self,
        partition: PartitionId,
        (from, next): (Offset, Offset),
        size_bytes: u64,
        budget_bytes: u64,
    ) -> u64 {
        let now = Instant::now();
        if self.pruned_at.is_none_or(|pruned_at| now - pruned_at > IDLE_MAX / 10) {
            self.by_next.retain(|_, cursor| cursor.window.idle(now) < IDLE_MAX / 2);
            self.pruned_at = Some(now);
        }
        let mut later = self.by_next.range((partition, from)..=(partition, Offset(i64::MAX)));
        let known = later.next().filter(|(_, cursor)| cursor.from <= from).map(|(key, _)| *key);
        let known = known.and_then(|key| Some((key.1, self.by_next.remove(&key)?.window)));
        let (reached, mut window) = known.unwrap_or((from, Window::new(now)));
        if self.by_next.len() >= CURSORS_MAX {
            return 0;
        }
        // Asking for the same records again is no progress.
        window.served(if next > reached { size_bytes } else { 0 }, now);
        self.by_next.insert((partition, next), Cursor { from, window });
        // One read is a seek, or a consumer so slow that the cache would let its blocks go unread.
        if known.is_none() {
            return 0;
        }
        // Whole blocks are fetched, and part of one for everybody would push out unread ones.
        let share_bytes = budget_bytes / self.by_next.len() as u64 / BLOCK_BYTES * BLOCK_BYTES;
        window.ahead_bytes(now).min(share_bytes)
    }
}

/// Sends for the blocks that hold `ahead_bytes` from `from` on, while there is room. A failure is
/// left for the read that gets there to report.
pub async fn read_ahead(objects: Objects, root: Arc<Root>, from: Offset, ahead_bytes: u64) {
    let mut walk = root.walk(from);
    let mut footers = Vec::new();
    // How much of the first fragment is left is in its footer, so these may be more than needed.
    let mut beyond_bytes = 0;
    while beyond_bytes < ahead_bytes && footers.len() < FRAGMENTS_AHEAD_MAX {
        let Ok(Some(entry)) = objects.next_fragment(&mut walk).await else { break };
        let Some(footer) = objects.prefetch_footer(entry) else { break };
        footers.push(footer);
        if entry.base_offset() >= from {
            beyond_bytes = beyond_bytes.saturating_add(entry.size_bytes);
        }
    }
    let run_bytes = 1 << (ahead_bytes / RUNS_MIN).max(1).ilog2();
    let run_bytes = if run_bytes > BLOCK_BYTES { run_bytes } else { 1 };
    // Runs are aligned, or a window that moves by a block would send for one at a time.
    let is_one_run =
        |left: &Block, right: &Block| left.position / run_bytes == right.position / run_bytes;
    let mut left_bytes = ahead_bytes;
    for footer in footers {
        let Some(fragment) = footer.await else { return };
        for run in fragment.footer.blocks_from(from).chunk_by(is_one_run) {
            if left_bytes < run_bytes || !objects.prefetch_blocks(&fragment, run) {
                return;
            }
            left_bytes = left_bytes.saturating_sub(run.iter().map(|block| block.size_bytes).sum());
        }
    }
}
