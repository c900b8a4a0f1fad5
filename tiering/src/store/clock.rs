//! The store's own time, as its answers show it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A node asks the store something every few seconds, so an older reading means an outage.
const READING_AGE_MAX: Duration = Duration::from_secs(60);

/// The time in the store's last answer, and when that answer arrived. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct StoreClock(Arc<Mutex<Option<(i64, Instant)>>>);

impl StoreClock {
    /// Takes the time from an answer that has just arrived.
    pub fn record(&self, time_ms: i64) {
        *self.0.lock() = Some((time_ms, Instant::now()));
    }

    pub(super) fn time_ms(&self) -> Option<i64> {
        let (time_ms, arrived) = (*self.0.lock())?;
        let age = arrived.elapsed();
        (age < READING_AGE_MAX).then(|| time_ms + age.as_millis() as i64)
    }
}
