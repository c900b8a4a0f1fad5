//! Bounds what `write.caching` leaves unsynced, by the number of records and by their age.

use std::time::Duration;

use tokio::time::Instant;

use super::settings::FlushLimits;

/// A checkpoint syncs the log long before this, so a longer limit needs no timer.
const TIMED_DELAY_MAX: Duration = Duration::from_secs(3600);

/// What a replica has counted as stored without a sync.
#[derive(Default)]
pub struct UnsyncedRecords {
    records: u64,
    /// When the earliest timer that is running will sync the log.
    sync_at: Option<Instant>,
}

impl UnsyncedRecords {
    /// Counts an append of `records`, and says whether it may go without a sync.
    pub fn try_defer_sync(
        &mut self,
        records: u64,
        limits: FlushLimits,
        start_timer: impl FnOnce(Instant),
    ) -> bool {
        self.records = self.records.saturating_add(records);
        if self.records >= limits.records || limits.delay.is_zero() {
            return false;
        }
        if limits.delay <= TIMED_DELAY_MAX {
            let due = Instant::now() + limits.delay;
            if self.sync_at.is_none_or(|sync_at| due < sync_at) {
                self.sync_at = Some(due);
                start_timer(due);
            }
        }
        true
    }

    /// Notes that a sync has begun. Later appends are acknowledged only after it has finished.
    pub fn note_sync(&mut self) {
        self.records = 0;
    }

    /// Notes that the timer for `due` has fired. Returns whether any records are still unsynced.
    pub fn on_timer(&mut self, due: Instant) -> bool {
        if self.sync_at == Some(due) {
            self.sync_at = None;
        }
        self.records > 0
    }
}
