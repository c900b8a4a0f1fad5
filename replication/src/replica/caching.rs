//! Bounds what `write.caching` leaves unsynced, by the number of records and by their age.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::core::Core;

/// A checkpoint syncs the log long before this, so a longer limit needs no timer.
const TIMED_DELAY_MAX: Duration = Duration::from_secs(3600);

/// When a replica that caches its writes syncs them all the same.
#[derive(Clone, Copy, Debug)]
pub struct FlushLimits {
    /// An append that makes this many records unsynced is synced before it counts as stored.
    pub records: u64,
    /// The longest that a record waits for its sync to begin.
    pub delay: Duration,
}

impl FlushLimits {
    pub const NONE: FlushLimits = FlushLimits { records: u64::MAX, delay: Duration::MAX };
}

/// What a replica has counted as stored without a sync.
#[derive(Default)]
pub struct Cached {
    records: u64,
    /// When the earliest timer that is running will sync the log.
    sync_at: Option<Instant>,
}

impl Cached {
    /// Counts an append of `records`, and says whether it may go without a sync.
    pub fn admit(&mut self, records: u64, limits: FlushLimits, core: &Arc<Core>) -> bool {
        self.records = self.records.saturating_add(records);
        if self.records >= limits.records || limits.delay.is_zero() {
            return false;
        }
        if limits.delay <= TIMED_DELAY_MAX {
            let due = Instant::now() + limits.delay;
            if self.sync_at.is_none_or(|sync_at| due < sync_at) {
                self.sync_at = Some(due);
                tokio::spawn(sync_later(Arc::downgrade(core), due));
            }
        }
        true
    }

    /// Notes a sync that everything appended later will be acknowledged behind.
    pub fn note_sync(&mut self) {
        self.records = 0;
    }
}

async fn sync_later(core: Weak<Core>, due: Instant) {
    sleep_until(due).await;
    let Some(core) = core.upgrade() else { return };
    let state = &mut *core.state.lock();
    state.cached.sync_at.take_if(|sync_at| *sync_at == due);
    if state.cached.records > 0 {
        state.cached.note_sync();
        // Later appends are reported behind this sync. So a slow disk can't let unsynced records
        // pile up, and a failed sync fails the next append.
        state.log.sync(core.flushes.register(drop));
    }
}
