//! Loads blocks into the cache before a consumer asks for them.

use std::sync::Arc;

use esker_manifest::Root;
use esker_types::Offset;

use super::objects::Objects;
use crate::fragment::{BLOCK_BYTES, Block};

/// Bounds the work of one pass over tiny fragments.
const FRAGMENTS_AHEAD_MAX: usize = 64;
/// Each request costs money and time, so a wide window is fetched in runs of several blocks. A run
/// is short enough for the window to hold at least this many runs.
const RUNS_MIN: u64 = 16;

/// Starts to load the blocks that hold `ahead_bytes` from `from` on, while the cache has room. A
/// failure is reported by the read that reaches the block.
pub async fn read_ahead(objects: Objects, root: Arc<Root>, from: Offset, ahead_bytes: u64) {
    let mut walk = root.walk(from);
    let mut footers = Vec::new();
    // Only its footer tells how much of the first fragment is left, so this loop may load more
    // footers than are needed.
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
    // Runs are aligned. Otherwise a window that moves by one block would request one block at a
    // time.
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
