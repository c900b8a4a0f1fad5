//! Tracks the consumers that are replaying. Kafka's fetches name no consumer, so a consumer is
//! recognised by the offset at which its last read ended.

use std::collections::BTreeMap;

use esker_types::{Offset, PartitionId};
use tokio::time::Instant;

use super::cache::IDLE_MAX;
use super::window::Window;
use crate::fragment::BLOCK_BYTES;

/// A consumer beyond this many is served without reading ahead.
const CURSORS_MAX: usize = 4096;

struct Cursor {
    /// Where the consumer's last read began. A fetch may drop part of that read, and ask for it
    /// again.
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
    /// Records a read of `from..next`, and returns how many bytes to prefetch after it. All
    /// consumers share `budget_bytes`.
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
        // A read that continues no recent read is a seek, or comes from a consumer so slow that
        // prefetched blocks would be evicted unread.
        if known.is_none() {
            return 0;
        }
        // Each share is rounded down to whole blocks. Only whole blocks are fetched, so rounding up
        // would evict unread blocks.
        let share_bytes = budget_bytes / self.by_next.len() as u64 / BLOCK_BYTES * BLOCK_BYTES;
        window.ahead_bytes(now).min(share_bytes)
    }
}
